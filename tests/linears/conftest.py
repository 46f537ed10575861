import pytest
import torch


@pytest.fixture(
    params=[
        "torch",
        pytest.param("wgmma", marks=pytest.mark.gpu),
        pytest.param("mma", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch):
    """Forces each back end in turn. The reference runs on the CPU."""
    from comfy_halo.kernels_native._linear_backend import select

    monkeypatch.setenv("HALO_BACKEND", request.param)
    torch.manual_seed(0)
    if request.param == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if request.param != "torch":
        chosen = select(torch.device("cuda", 0), False)
        assert chosen.name == request.param, chosen.reason
    return request.param


@pytest.fixture
def device(backend):
    return torch.device("cpu") if backend == "torch" else torch.device("cuda", 0)
