import functools

import pytest
import torch
from halo_support import seeded_vae

# GroupNorm has 32 groups, and a space-to-depth step divides a width by four.
_NARROWEST = {"wan21": 8, "wan22": 8, "hunyuan15": 16}


@pytest.fixture(autouse=True)
def _inference_mode():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="session")
def narrow():
    """Gives a family's stock fp32 VAE on the CPU: the real classes, narrowed and seeded."""

    @functools.cache
    def build(family):
        dim = 16 if family.startswith("ltx") else _NARROWEST.get(family, 32)
        vae = seeded_vae(family, dim=dim, dtype=torch.float32, device="cpu")
        if family == "minimax":
            vae.first_stage_model.tile_size, vae.first_stage_model.tile_overlap_min = 48, 16
        return vae

    return build
