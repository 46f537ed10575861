"""What the tests, the benchmarks and the demo share.

Put the folder above this one on `sys.path` and import `halo_support`. ComfyUI is imported only by
the functions that need it.
"""

from .host import ROOT, comfyui_path, load_pack, use_comfyui, use_comfyui_on_demand
from .pictures import latent_for, result_psnr, seeded_latent, synthetic_clip, worst_frame_psnr
from .weights import FAMILIES, seeded_state_dict, seeded_vae

__all__ = [
    "FAMILIES",
    "ROOT",
    "comfyui_path",
    "latent_for",
    "load_pack",
    "result_psnr",
    "seeded_latent",
    "seeded_state_dict",
    "seeded_vae",
    "synthetic_clip",
    "use_comfyui",
    "use_comfyui_on_demand",
    "worst_frame_psnr",
]
