"""Runs an int8 and an fp8 linear with the pack named on the command line, and prints JSON."""

import importlib.util
import json
import sys
from pathlib import Path

import torch


def main(root: Path, device: torch.device) -> None:
    spec = importlib.util.spec_from_file_location("comfy_halo", root / "__init__.py")
    sys.modules["comfy_halo"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["comfy_halo"])
    from comfy_halo.kernels_native import fp8_linear, int8_linear
    from comfy_halo.kernels_native.catalog.variants import QUANTIZE_KERNELS
    from comfy_halo.kernels_native.dispatch import select
    from comfy_halo.kernels_native.linear import FP8_LINEAR, INT8_LINEAR
    from comfy_halo.kernels_native.runtime import loader

    torch.manual_seed(0)
    # Small integers, which are exact in fp8.
    x, weight = (torch.randint(-8, 9, (rows, 512), device=device).half() for rows in (300, 256))
    scale = torch.full((1,), 1 / 64, device=device)
    exact = x.double() @ weight.double().T / 64
    report = {}
    for kind, linear, dtype in (
        ("int8", int8_linear, torch.int8),
        ("fp8", fp8_linear, torch.float8_e4m3fn),
    ):
        out = linear(x, weight.to(dtype), scale)
        backend = select(device).select(FP8_LINEAR if kind == "fp8" else INT8_LINEAR)
        quantizer = loader.choices(0)[QUANTIZE_KERNELS[kind == "fp8", True]]
        report[kind] = {
            "error": float((out - exact).abs().max() / exact.abs().max()),
            "backend": backend.kernels.tier,
            "reason": backend.reason,
            "quantizer": f"{quantizer.route} for {quantizer.architecture}",
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), torch.device(sys.argv[2]))
