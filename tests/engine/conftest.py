import functools

import pytest
import torch
from halo_support import seeded_vae

NARROW = {"wan21": 16, "seedvr2": 32}


@pytest.fixture(autouse=True)
def _inference_mode():
    with torch.inference_mode():
        yield


@functools.cache
def _narrow_vae(family):
    return seeded_vae(family, dim=NARROW[family], dtype=torch.float32, device="cpu")


@pytest.fixture(params=NARROW)
def vae(request):
    """A stock fp32 VAE on the CPU: the real architecture, narrowed, with seeded weights."""
    return _narrow_vae(request.param)
