"""Decodes on the GPU with the copy of the pack named on the command line, and prints JSON."""

import hashlib
import importlib.util
import json
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import halo_support


def main(root: Path) -> None:
    halo_support.use_comfyui()
    spec = importlib.util.spec_from_file_location("comfy_halo", root / "__init__.py")
    sys.modules["comfy_halo"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["comfy_halo"])
    from comfy_halo.kernels_native.runtime import disk_cache, loader
    from comfy_halo.patches import patch_vae, records

    def cached_kernels():
        return sum(b"\x7fELF" in entry.read_bytes() for entry in disk_cache.directory().glob("*"))

    def decode(frames, height, width):
        shape = (1, 16, frames, height, width)
        latent = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        start = time.perf_counter()
        picture = vae.decode(latent)
        return picture, time.perf_counter() - start

    with torch.inference_mode():
        vae = patch_vae(halo_support.seeded_vae("wan21"))
        picture, first = decode(9, 90, 160)
        record = records.latest()
        warm = min(decode(9, 90, 160)[1] for _ in range(5))
        compiled = cached_kernels()
        decode(3, 33, 58)
    report = {
        "route": loader.route(0),
        "backend": record["backend"],
        "ran_stock": record["ran_stock"],
        "picture": hashlib.sha256(picture.contiguous().numpy()).hexdigest(),
        "first_seconds": first,
        "warm_seconds": warm,
        "kernels_compiled": compiled,
        "kernels_compiled_for_a_new_size": cached_kernels() - compiled,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
