import sys

import pytest
import torch


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Inference, with the attention that ComfyUI takes by default on NVIDIA cards, at any size."""
    import comfy.model_management
    import comfy.sd
    from comfy.ldm.modules.attention import attention_pytorch

    from comfy_halo.patches.model import attention

    for home in [module for name, module in sys.modules.items() if name.startswith("comfy.ldm.")]:
        for name in vars(home).keys() & {"optimized_attention", "optimized_attention_masked"}:
            monkeypatch.setattr(home, name, attention_pytorch)
    monkeypatch.setattr(attention, "_SMALL", 0)
    with torch.inference_mode():
        yield
    comfy.model_management.unload_all_models()


@pytest.fixture
def on_cpu(as_on_a_gpu, monkeypatch):
    """For what does not depend on the kernels."""
    if torch.cuda.is_available():
        pytest.skip("ComfyUI would sample on the GPU")
    monkeypatch.setenv("HALO_BACKEND", "torch")


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few tokens take the paths of a long clip."""
    from comfy_halo.engine.blocks import lower, tiles

    monkeypatch.setattr(lower, "TILE", 10)
    monkeypatch.setattr(tiles, "_GATED_ROWS", 24)
