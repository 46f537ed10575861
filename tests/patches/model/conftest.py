import importlib

import pytest
import torch

_HOMES = ("modules.attention", "wan.model", "minimax.model", "qwen_image.model", "flux.math")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Inference, with the attention that ComfyUI takes by default on NVIDIA cards, at any size."""
    from comfy.ldm.modules.attention import attention_pytorch

    from comfy_halo.patches.model import attention

    for home in [importlib.import_module(f"comfy.ldm.{name}") for name in _HOMES]:
        for name in vars(home).keys() & {"optimized_attention", "optimized_attention_masked"}:
            monkeypatch.setattr(home, name, attention_pytorch)
    monkeypatch.setattr(attention, "_SMALL", 0)
    with torch.inference_mode():
        yield
