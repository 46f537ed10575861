import pytest
import torch

from comfy_halo.kernels_native.dispatch.selection import select


@pytest.fixture
def select_on_gpu():
    """How `backend` checks that these tests get the one that it forces."""
    return lambda: select(torch.device("cuda", 0), torch.float16)
