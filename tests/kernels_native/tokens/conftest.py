import pytest
import torch

from comfy_halo.kernels_native.log import warn_once
from comfy_halo.kernels_native.tokens import select_tokens


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def ops(backend, device, dtype, caplog):
    """A test that expects a fallback's warning clears the log."""
    warn_once.cache_clear()
    chosen = select_tokens(device, dtype, (torch.int8,))
    assert chosen.name == backend, chosen.reason
    yield chosen
    assert not [record for record in caplog.get_records("call") if "on torch" in record.message]


@pytest.fixture
def poisoned(device, dtype):
    """Makes a matrix of NaN, and a view inside it with a margin on every side."""

    def make(tokens, channels):
        whole = torch.full((tokens + 2, channels + 16), torch.nan, dtype=dtype, device=device)
        return whole, whole[1:-1, 8:-8]

    return make
