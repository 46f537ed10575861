import pytest
import torch

from comfy_halo.kernels_native.dispatch.linear_backend import select_linear


@pytest.fixture
def select_on_gpu():
    """How `backend` checks that these tests get the one that it forces."""
    return lambda: select_linear(torch.device("cuda", 0), is_fp8=False)
