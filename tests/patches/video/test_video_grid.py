"""From a clip to a latent to a file: the VAE's grid costs no frame, and its padding never shows."""

import types
from fractions import Fraction

import comfy.sd
import folder_paths
import pytest
import torch
from comfy_api.latest import InputImpl, Types
from halo_support import FAMILIES, synthetic_clip
from halo_support.video import read_frames

from comfy_halo.nodes import HaloDecodeToVideo, HaloEncodeFromVideo
from comfy_halo.patches import patch_vae
from comfy_halo.patches.video import footage_of
from comfy_halo.patches.video.grid import padded_length


def video_of(images):
    return InputImpl.VideoFromComponents(Types.VideoComponents(images, Fraction(16)))


@torch.inference_mode()
def encode(clip, vae, **inputs):
    output = HaloEncodeFromVideo.execute(video_of(clip), vae, **inputs)
    return output[0], output[3], output.ui["warnings"]


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Gives the first clip's frames as they went to the encoder, and the warnings."""
    hidden = types.SimpleNamespace(prompt=None, extra_pnginfo=None)
    monkeypatch.setattr(HaloDecodeToVideo, "hidden", hidden, raising=False)
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))

    @torch.inference_mode()
    def run(latent, vae, **inputs):
        output = HaloDecodeToVideo.execute(latent, vae, last_frames=99, **inputs)
        frames = output[1][0]
        assert read_frames(output[0][0].get_stream_source()).shape[:3] == frames.shape[:3]
        return frames, output.ui.as_dict()["warnings"]

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_back_as_many_frames_as_it_was_given(small, save, family):
    vae = small(family)
    side = 2 * vae.spacial_compression_encode()
    for length in (1, 4):
        latent, _, warnings = encode(synthetic_clip(length, side, side), vae)
        frames, more = save(latent, vae, fps=24)
        assert frames.shape[:3] == (length, side, side) and not more
        assert all("cannot stream" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("family", "lengths"), [("wan21", (9, 13)), ("minimax", (22, 39)), ("cogvideox", (9, 17))]
)
def test_a_length_on_the_grid_is_not_padded(small, family, lengths):
    first, second = lengths
    padded = [padded_length(small(family), n) for n in (first - 1, first, first + 1, second)]
    assert padded == [first, first, second, second]


@pytest.mark.parametrize("known_by", ["latent", "source", "both"])
def test_trims_count_from_the_true_ends(small, machine, save, known_by):
    stock, clip = small("wan21"), synthetic_clip(6, 16, 16)
    latent, source, _ = encode(clip, vae := patch_vae(stock))
    if known_by == "source":
        latent = {"samples": latent["samples"]}
    inputs = {} if known_by == "latent" else {"source": source, "color_correction": "none"}
    frames, warnings = save(latent, vae, trim_start=1, trim_end=2, **inputs)
    expected = stock.decode(stock.encode(clip[[0, 1, 2, 3, 4, 5, 5, 5, 5]]))[0, 1:4]
    torch.testing.assert_close(frames, expected, rtol=0, atol=2e-3)
    assert not warnings


def test_the_length_passes_through_a_sampler_and_a_latent_upscale(small, save, monkeypatch):
    import nodes

    monkeypatch.setattr(comfy.sample, "fix_empty_latent_channels", lambda _, latent, *__: latent)
    monkeypatch.setattr(comfy.sample, "sample", lambda model, noise, *_, **__: noise)
    monkeypatch.setattr(nodes.latent_preview, "prepare_callback", lambda *_: None)
    latent, _, _ = encode(synthetic_clip(4, 16, 16), vae := small("wan21"))
    (latent,) = nodes.KSampler().sample(None, 0, 1, 1, "euler", "simple", [], [], latent)
    (latent,) = nodes.LatentUpscaleBy().upscale(latent, "bilinear", 2)
    assert save(latent, vae)[0].shape == (4, 32, 32, 3)


@pytest.mark.parametrize(("axis", "length"), [(0, 5), (2, 13)], ids=["batched", "joined"])
def test_a_latent_that_holds_other_clips_too_loses_no_frame(small, save, axis, length):
    latent, _, _ = encode(synthetic_clip(2, 16, 16), vae := small("wan21"))
    frames, (warning,) = save(latent | {"samples": torch.cat([latent["samples"]] * 2, axis)}, vae)
    assert len(frames) == length and "3 frame(s) that padded it are not removed" in warning


@torch.inference_mode()
def test_seedvr2s_border_is_cut_off_without_a_source(small, save):
    latent, _, _ = encode(synthetic_clip(2, 18, 22), vae := small("seedvr2"))
    frames, _ = save(latent, vae)
    assert torch.equal(frames, vae.decode(latent["samples"])[0, :2, :18, :22])


@pytest.fixture
def lossless():
    """ComfyUI's pixel-space VAE, made to crop as others do."""
    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)})
    vae.downscale_ratio = 16
    return vae


def test_a_vae_for_stills_in_five_dimensions_makes_one_clip(save, lossless):
    clip, decode = synthetic_clip(3, 16, 16), lossless.decode
    latent = {"samples": lossless.encode(clip)[:, :, None]}
    lossless.latent_dim, lossless.not_video = 3, True
    lossless.decode = lambda samples: decode(samples[:, :, 0])[:, None]
    torch.testing.assert_close(save(latent, lossless)[0], clip)


@pytest.mark.parametrize("given", ["source", "the video itself"])
def test_the_source_is_cropped_as_the_vae_crops(save, lossless, given):
    clip = torch.rand(2, 43, 54, 4, generator=torch.Generator().manual_seed(0))
    latent, source, warnings = encode(clip, lossless)
    if given != "source":
        source = footage_of(video_of(clip), pytest.fail)
    frames, more = save(latent, lossless, source=source, color_correction="wavelet")
    torch.testing.assert_close(frames, clip[:, 5:37, 3:51], rtol=0, atol=1e-4)
    assert not warnings and not more


def test_a_size_that_cannot_be_met_is_announced(lossless):
    clip = synthetic_clip(1, 32, 48)
    assert not encode(clip, lossless, height=64)[2]
    _, source, (warning,) = encode(clip, lossless, height=40)
    assert source.get_dimensions() == (48, 32)
    assert "cannot take 60x40, so the frames were cropped to 48x32" in warning
    with pytest.raises(ValueError, match="are 12x8, and this VAE needs sides of at least 16"):
        encode(clip, lossless, height=8)
    lossless.downscale_ratio = 1
    assert "crops it to 44x30" in encode(clip, lossless, width=45)[2][0]
