"""Decodes with a pip-installed pack, and prints what it saw as JSON."""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import halo_support


def main() -> None:
    halo_support.use_comfyui()
    import comfy_halo
    from comfy_halo.kernels_native.catalog import sources
    from comfy_halo.kernels_native.catalog.variants import VARIANTS
    from comfy_halo.kernels_native.runtime import prebuilt
    from comfy_halo.patches import patch_vae, records

    with torch.inference_mode():
        vae = halo_support.seeded_vae("wan21", dim=32, dtype=torch.float32, device="cpu")
        latent = torch.randn(1, 16, 2, 4, 4, generator=torch.Generator().manual_seed(0))
        error = (patch_vae(vae).decode(latent) - vae.decode(latent)).abs().max().item()

    # Taking a digest reads every header that NVRTC would need.
    digests = {name: sources.digest(variant.source()) for name, variant in VARIANTS.items()}
    try:
        built = prebuilt.library()
        fresh = {name: digest == digests[name] for name, (digest, _) in built.kernels.items()}
        module = {"architectures": built.architectures, "fresh": fresh}
    except prebuilt.BuiltModuleError:
        module = None
    report = {
        "file": comfy_halo.__file__,
        "error": error,
        "ran_stock": records.latest()["ran_stock"],
        "module": module,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
