"""What Halo does not cover runs ComfyUI's own code, bit for bit, and the record says why."""

import pytest
import torch
from halo_support import latent_for, seeded_vae, synthetic_clip

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae.wrapper import decode_stream


def _assert_stock(vae, operation, x, reason):
    results = []
    for each in (vae, patch_vae(vae)):
        torch.manual_seed(0)
        results.append(getattr(each, operation)(x))
    assert torch.equal(*results)
    assert records.latest()["ran_stock"] and reason in records.latest()["fallbacks"][0]


@pytest.mark.parametrize(
    ("family", "operation", "reason"),
    [
        ("mochi", "encode", "attends across time"),
        ("ltx091", "decode", "noise"),
    ],
)
def test_a_half_that_is_not_covered(narrow, family, operation, reason):
    vae = narrow(family)
    x = latent_for(vae, 1, 2, 2) if operation == "decode" else synthetic_clip(1, 32, 32)
    _assert_stock(vae, operation, x, reason)
    summary = patch_vae(vae).halo.summary
    assert f"ComfyUI's own {operation} runs" in summary and reason in summary


def test_a_length_at_which_cogvideox_pairs_its_first_frame(narrow):
    vae = narrow("cogvideox")
    _assert_stock(vae, "decode", latent_for(vae, 2, 2, 2), "2n + 1")
    _assert_stock(vae, "encode", synthetic_clip(8, 16, 16), "4n + 1")


def test_a_parameter_that_no_reader_knows_declines_only_its_network():
    vae = seeded_vae("sd", dim=32, dtype=torch.float32, device="cpu")
    vae.first_stage_model.decoder.mid.block_1.mix_factor = torch.nn.Parameter(torch.ones(1))
    _assert_stock(vae, "decode", latent_for(vae, 1, 2, 2), "mix_factor")
    patch_vae(vae).encode(synthetic_clip(1, 16, 16))
    assert not records.latest()["ran_stock"]


@pytest.mark.usefixtures("as_comfyuis_own")
def test_a_comfyui_that_computes_something_else_under_the_same_names(monkeypatch):
    from comfy.ldm.wan.vae2_2 import DupUp3D

    forward = DupUp3D.forward
    monkeypatch.setattr(DupUp3D, "forward", lambda *arguments: -forward(*arguments))
    vae = seeded_vae("wan22", dim=8, dtype=torch.float32, device="cpu")
    _assert_stock(vae, "decode", latent_for(vae, 2, 2, 2), "differs from ComfyUI's")


@pytest.mark.usefixtures("as_comfyuis_own")
def test_a_variant_that_refuses_the_test_clip(monkeypatch):
    """MiniMax H3 has image VAEs with the video one's encoder, which take nothing but one frame."""
    vae = seeded_vae("minimax", dim=32, dtype=torch.float32, device="cpu")

    def refuse(model, clip, *later):
        raise ValueError("single pictures only")

    monkeypatch.setattr(type(vae.first_stage_model), "encode_temporal", refuse)
    _assert_stock(vae, "encode", synthetic_clip(1, 32, 32), "single pictures only")


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("flux2", (1, 32, 4, 4), r"takes \[batch, 128, height, width\]"),
        ("wan22", (1, 16, 2, 4, 4), r"takes \[batch, 48, frames, height, width\]"),
        ("ltx", (1, 128, 1, 1, 4), "too small"),
    ],
)
def test_a_latent_that_stock_cannot_decode_either(narrow, family, shape, message):
    with pytest.raises(ValueError, match=message):
        patch_vae(narrow(family)).decode(torch.zeros(shape))


@pytest.mark.parametrize("family", ["wan22", "flux2", "ltx091"])
def test_a_stream_has_stocks_frames_whoever_decodes(narrow, family):
    vae, frames = narrow(family), []
    latent = latent_for(vae, 2, 2, 2, batch=1 if family == "ltx091" else 2)
    torch.manual_seed(0)
    decode_stream(patch_vae(vae), latent, lambda block: frames.append(block.clone()))
    torch.manual_seed(0)
    expected = vae.decode(latent).flatten(0, -4)
    torch.testing.assert_close(torch.cat(frames), expected, rtol=0, atol=2e-4)
