"""The small diffusion models cover the ComfyUI under test, and their tests can see an error."""

import pytest
import torch
from halo_support.zoo import LEFT_OUT, MODELS


def test_every_model_has_a_row_or_a_reason():
    import comfy.supported_models

    kinds = {kind.__name__ for kind in comfy.supported_models.models}
    assert kinds - set(LEFT_OUT) == {model.kind for model in MODELS.values()}


@pytest.mark.parametrize(
    ("name", "layer"),
    [("wan", "blocks.1.ffn.2"), ("ltx23", "transformer_blocks.1.audio_ff.net.2")],
)
@torch.inference_mode()
def test_a_sample_repeats_and_depends_on_the_last_block(name, layer):
    model = MODELS[name]
    want = model.sample(model.load(), steps=1)
    assert torch.equal(model.sample(model.load(), steps=1), want)

    state = model.state()
    state[f"{layer}.weight"] *= 2
    changed = model.sample(model.load(state=state), steps=1)
    assert (changed - want).norm() > 0.01 * want.norm()
