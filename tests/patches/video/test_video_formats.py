"""Halo Decode to Video's formats for editing, its edits, and the sound that a latent carries."""

import contextlib
import json
import types
from fractions import Fraction

import av
import folder_paths
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comfy.nested_tensor import NestedTensor
from comfy_api.latest import InputImpl, Types
from halo_support import latent_for, seeded_vae, synthetic_clip, worst_frame_psnr
from halo_support.disk import room_for
from halo_support.video import large_workflow, luma, read_frames
from PIL import Image

from comfy_halo.nodes import HaloDecodeToVideo
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.video import audio_for, check_rate, edit, formats, pixels
from comfy_halo.patches.video.formats import CODECS, MASTER_CODECS, SEQUENCES

CLIP = synthetic_clip(40, 48, 80)
RGBA = torch.cat([CLIP, CLIP[..., :1].flip(1)], -1)
TONE = {"waveform": (torch.arange(96000) / 20).sin().expand(1, 2, -1) / 2, "sample_rate": 48000}


class Pictures:
    """A VAE that decodes any latent to the given frames."""

    def __init__(self, clip):
        self.decode = lambda latent: clip[None]
        self.throw_exception_if_invalid = lambda: None
        self.spacial_compression_decode = lambda: 8
        self.upscale_ratio = (lambda length: 4 * length - 3, 8, 8)
        self.latent = torch.zeros(1, 16, 1, clip.shape[1] // 8, clip.shape[2] // 8)


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Runs the node, and gives the first clip's VIDEO, its last frames and the warnings."""
    hidden = types.SimpleNamespace(prompt=None, extra_pnginfo={"workflow": large_workflow()})
    monkeypatch.setattr(HaloDecodeToVideo, "hidden", hidden, raising=False)
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))

    @torch.inference_mode()
    def run(vae, latent=None, **inputs):
        samples = {"samples": vae.latent if latent is None else latent}
        output = HaloDecodeToVideo.execute(samples, vae, filename_prefix="a", **inputs)
        return output[0][0], output[1][0], output.ui.as_dict()["warnings"]

    return run


def video_of(images):
    return InputImpl.VideoFromComponents(Types.VideoComponents(images, Fraction(16)))


def stored(frame):
    """The values of planar RGB as they lie. FFmpeg's own conversion rounds them, by way of YUV."""
    kind, scale = {"16le": ("<u2", 65535), "f16le": ("<f2", 1), "f32le": ("<f4", 1)}[
        frame.format.name.partition("p")[2]
    ]
    planes = [np.frombuffer(plane, kind).reshape(frame.height, -1) for plane in frame.planes]
    values = np.stack([planes[index] for index in (2, 0, 1, 3)[: len(planes)]], -1)
    return torch.from_numpy(values[:, : frame.width].astype(np.float32)) / scale


def lossless(video):
    with av.open(video.get_stream_source()) as container:
        return torch.stack([stored(frame) for frame in container.decode(video=0)])


@pytest.mark.parametrize("clip", [CLIP, RGBA], ids=["rgb", "alpha"])
@pytest.mark.parametrize("codec", MASTER_CODECS)
def test_a_master_keeps_picture_alpha_sound_and_workflow(save, tmp_path, codec, clip):
    video, _, warnings = save(Pictures(clip), codec=codec, audio=TONE, fps=24)
    parts, (path,) = video.get_components(), tmp_path.iterdir()
    name = "a_00001_.mp4" if codec == "ffv1" else "a_00001_.mov"
    assert (path.name, warnings, video.get_frame_count()) == (name, [], 40)
    assert video.get_frame_rate() == 24
    least = {"ffv1": 70, "prores_4444": 38}.get(codec, 30)
    assert worst_frame_psnr(read_frames(path), CLIP) > least
    if codec == "ffv1":
        torch.testing.assert_close(lossless(video), clip, rtol=0, atol=0.51 / 65535)
    if clip is RGBA and codec != "prores_422_hq":
        torch.testing.assert_close(parts.alpha, clip[..., 3:], rtol=0, atol=0.005)
    else:
        assert parts.alpha is None
    heard = parts.audio["waveform"]
    torch.testing.assert_close(heard, TONE["waveform"][..., :80000], rtol=0, atol=1e-6)
    assert json.loads(parts.metadata["workflow"]) == large_workflow()
    with av.open(str(path)) as container:
        context = container.streams.video[0].codec_context
        assert (context.color_primaries, context.color_trc) == (1, 13)
        assert next(container.decode(video=0)).colorspace == (codec != "ffv1")


@pytest.mark.parametrize("clip", [CLIP[:5], RGBA[:5]], ids=["rgb", "alpha"])
@pytest.mark.parametrize("codec", SEQUENCES)
def test_a_sequence_has_16_bits_and_a_preview(save, tmp_path, codec, clip):
    video, _, warnings = save(Pictures(clip), codec=codec, audio=TONE)
    files, read = sorted((tmp_path / "a_00001_").iterdir()), []
    assert [file.name for file in files] == [f"00000{n}.{codec[:3]}" for n in range(1, 6)]
    for file in files:
        with av.open(str(file)) as container:
            frame = next(container.decode(video=0))
            is_png = codec == "png_sequence"
            read.append(torch.tensor(frame.to_ndarray() / 1).float() if is_png else stored(frame))
    if codec == "png_sequence":
        torch.testing.assert_close(torch.stack(read) / 65535, clip, rtol=0, atol=1e-5)
        with Image.open(files[0]) as image:
            assert "srgb" in image.info
            workflow = image.info["workflow"]
    else:
        # FFmpeg reads only the first 8 KiB of an attribute.
        attribute = files[0].read_bytes().partition(b"workflow\0string\0")[2]
        workflow = attribute[4 : 4 + int.from_bytes(attribute[:4], "little")]
        light = torch.where(clip > 0.04045, ((clip + 0.055) / 1.055) ** 2.4, clip / 12.92)
        light[..., 3:] = clip[..., 3:]
        torch.testing.assert_close(torch.stack(read), light, rtol=1e-3, atol=1e-6)
    assert json.loads(workflow) == large_workflow()
    assert video.get_frame_count() == 5 and video.get_components().audio and not warnings
    assert save(Pictures(clip), codec=codec)[0].get_stream_source().endswith("a_00002_.mp4")


@pytest.mark.parametrize("fault", ["cancel", "full disk"])
@pytest.mark.parametrize("codec", MASTER_CODECS | SEQUENCES)
def test_every_format_leaves_a_playable_part(save, tmp_path, monkeypatch, codec, fault):
    take, shown, disk = edit.Editor.take, [], contextlib.ExitStack()

    def failing(editor, frames):
        if editor._seen == 36 and fault == "cancel":
            raise KeyboardInterrupt
        if editor._seen == 36:
            size = max(path.stat().st_size for path in tmp_path.glob("*.partial.*"))
            disk.enter_context(room_for(999 if codec in SEQUENCES else size))
        take(editor, frames)

    monkeypatch.setattr(edit.Editor, "take", failing)
    monkeypatch.setattr(records, "publish_output", shown.append)
    with disk, pytest.raises(KeyboardInterrupt if fault == "cancel" else OSError):
        save(Pictures(CLIP), codec=codec, audio=TONE, fps=8)
    partial = [path.name for path in tmp_path.glob("*.partial.*")]
    assert [file["filename"] for output in shown for file in output["images"]] == partial
    files = sorted(tmp_path.glob("a_00001_/*" if codec in SEQUENCES else "a_00001_.partial.*"))
    kept = torch.cat([read_frames(file) for file in files])
    assert len(kept) == 36 if fault == "cancel" else 8 <= len(kept) < 40
    assert codec == "exr_sequence" or worst_frame_psnr(kept, CLIP[: len(kept)]) > 30


PIXEL_FORMATS = {codec.format_for(n) for codec in CODECS.values() for n in (3, 4)} | {"p010le"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", sorted(name for name in PIXEL_FORMATS if "f32" not in name))
def test_conversion_is_undone_by_ffmpeg(name, device):
    colours = torch.rand(3, 4, 4, generator=torch.Generator().manual_seed(0))
    colours[0, :2] = torch.tensor([[0.0], [1.0]])
    picture = colours.repeat_interleave(16, 0).repeat_interleave(16, 1)
    frame = pixels.video_frame(picture.to(device), name)
    back = torch.from_numpy(frame.to_ndarray(format="gbrapf32le", dst_colorspace="ITU601"))
    kept = slice(len(frame.format.components))
    tolerance = 0.012 if name == "yuv420p" else 0.006
    torch.testing.assert_close(back[8::16, 8::16, kept], colours[..., kept], rtol=0, atol=tolerance)


@pytest.mark.parametrize("codec", ["h264", "h265", "vp9"])
def test_nvenc_falls_back_to_the_cpu_with_a_notice(save, codec):
    small = CLIP[:3, :16, :16]  # under any card's least size
    video, _, (warning,) = save(Pictures(small), codec=codec, encoder="nvenc", quality=100)
    assert "NVENC" in warning and "the CPU encoded" in warning
    assert worst_frame_psnr(luma(read_frames(video.get_stream_source())), luma(small)) > 35


def test_an_encoder_that_opens_is_used_for_nvenc(save, monkeypatch):
    stand_in = formats.Codec("libx264", "yuv420p", (40, 8), nvenc="mpeg4")
    monkeypatch.setitem(CODECS, "h264", stand_in)
    monkeypatch.setattr(formats, "_NVENC_OPTIONS", {})
    video, _, warnings = save(Pictures(CLIP), encoder="nvenc")
    with av.open(video.get_stream_source()) as container:
        assert (container.streams.video[0].codec_context.name, warnings) == ("mpeg4", [])


def test_trimming_cuts_picture_and_sound_alike(save, tmp_path):
    inputs = {"codec": "ffv1", "audio": TONE, "trim_start": 5, "trim_end": 6}
    video, last, _ = save(Pictures(CLIP), last_frames=7, **inputs)
    parts = video.get_components()
    torch.testing.assert_close(lossless(video), CLIP[5:34], rtol=0, atol=2e-5)
    assert torch.equal(last, CLIP[27:34])
    sound = F.pad(TONE["waveform"], (0, 6000))[..., 15000:]
    torch.testing.assert_close(parts.audio["waveform"], sound, rtol=0, atol=1e-6)
    assert torch.equal(save(Pictures(CLIP), last_frames=99, **inputs)[1], CLIP[5:34])
    with pytest.raises(ValueError, match="leaves none of the clip's 11"):
        save(Pictures(CLIP[:11]), **inputs)
    assert len(list(tmp_path.iterdir())) == 2


def test_more_last_frames_than_ram_holds_are_refused_at_once(save, tmp_path, machine):
    machine.ram, clip = 1 << 20, CLIP[:1].expand(999, -1, -1, -1)
    with pytest.raises(MemoryError, match="Lower last_frames"):
        save(Pictures(clip), last_frames=999)
    assert not list(tmp_path.iterdir())


def test_slow_motion_keeps_its_rate(save):
    assert save(Pictures(CLIP), fps=240.25)[0].get_frame_rate() == 240.25
    with pytest.raises(ValueError, match="to 240 for av1"):
        save(Pictures(CLIP), fps=240.25, codec="av1")


def post_processed(decoded, original, method):
    from comfy_extras.nodes_seedvr import SeedVR2PostProcessing

    return SeedVR2PostProcessing.execute(decoded, original, method)[0]


@pytest.mark.parametrize("size", [(41, 71), (60, 100)], ids=["padded", "larger"])
@pytest.mark.parametrize("method", edit.COLOR_CORRECTIONS)
def test_a_source_is_matched_as_in_cores_post_processing(save, method, size):
    original = synthetic_clip(7, *size, seed=1)
    original = torch.cat([original, original[..., 1:2]], -1)
    expected = post_processed(CLIP[:9], original, method)[2:]
    if size > CLIP.shape[1:3]:  # core resizes the colours, but takes a corner of the alpha
        alpha = F.interpolate(original[2:, None, ..., 3], (48, 80), mode="bicubic", antialias=True)
        expected[..., 3] = alpha[:, 0].clamp(0, 1)
    source = video_of(original)
    inputs = {"source": source, "color_correction": method, "trim_start": 2, "last_frames": 9}
    video, last, warnings = save(Pictures(CLIP[:9]), codec="ffv1", **inputs)
    # lab sorts pixels, so a last bit can swap two of them.
    assert worst_frame_psnr(last, expected) > 70 and not warnings
    assert worst_frame_psnr(lossless(video), expected) > 70


def test_a_source_that_does_not_fit_is_named(save):
    with pytest.raises(ValueError, match="source is 40x24, and the frames are 80x48"):
        save(Pictures(CLIP), source=video_of(CLIP[:, ::2, ::2]))
    (warning,) = save(Pictures(CLIP), source=video_of(CLIP[:9]), color_correction="none")[2]
    assert "source has 9 frames and the latent 40" in warning


def test_the_decodes_own_warnings_reach_the_node(save, small, machine):
    vae = patch_vae(small("wan21"))
    machine.area = 2 * 10
    (warning,) = save(vae, latent_for(vae, 1, 2, 14))[2]
    assert "were blended" in warning


def joint(model, frames=13, steps=101):
    shapes = {"ltx": ((128, frames), (8, steps, 16)), "h3": ((24, frames), (32, 2, steps))}[model]
    return {"samples": NestedTensor((torch.zeros(1, *shapes[0], 2, 2), torch.ones(1, *shapes[1])))}


@pytest.mark.parametrize("model", ["ltx", "h3"])
def test_a_latents_own_sound_is_decoded_or_missed(model):
    from comfy_extras.nodes_audio import VAEDecodeAudio
    from comfy_extras.nodes_lt_audio import LTXVAudioVAEDecode

    samples, warnings = joint(model), []
    vae = types.SimpleNamespace(
        decode=lambda latent: TONE["waveform"].mT * latent.mean(),
        audio_sample_rate=32000,
        first_stage_model=types.SimpleNamespace(output_sample_rate=24000),
    )
    cores = (
        LTXVAudioVAEDecode.execute(samples, vae)
        if model == "ltx"
        else VAEDecodeAudio.execute(vae, samples)
    )
    audio = audio_for(samples, None, vae, pytest.fail)
    assert torch.equal(audio["waveform"], cores[0]["waveform"])
    assert audio["sample_rate"] == cores[0]["sample_rate"]
    assert audio_for(samples, TONE, None, pytest.fail) is TONE
    assert audio_for(samples, None, None, warnings.append) is None
    assert audio_for(samples, None, object(), warnings.append) is None
    assert "was dropped" in warnings[0] and "could not decode" in warnings[1]


@pytest.mark.parametrize(
    ("model", "steps", "own"), [("ltx", 101, 24), ("ltx", 49, 50), ("h3", 9, 24)]
)
def test_a_rate_that_is_not_the_models_is_noticed(model, steps, own):
    check_rate(joint(model, steps=steps), own, pytest.fail)
    warnings = []
    check_rate(joint(model, steps=steps), 16, warnings.append)
    assert any(f" {rate}" in warnings[0] for rate in (own, own - 1))


def test_sound_as_long_as_the_unpadded_clip_fits_its_rate():
    warnings = []
    check_rate(joint("ltx", steps=94), 24, warnings.append, 90)
    assert not warnings
    check_rate(joint("ltx", steps=94), 24, warnings.append)
    assert len(warnings) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "budget"), [("lab", 0), ("lab", 0.6), ("wavelet", 0), ("adain", 0)]
)
def test_frames_are_matched_and_converted_on_the_gpu(save, method, budget):
    with torch.inference_mode():
        vae = patch_vae(seeded_vae("wan21", drawn_on="cuda"), vram_budget_gb=budget)
        latent, original = latent_for(vae, 3, 60, 104), synthetic_clip(8, 474, 826)
        decoded = vae.decode(latent)[0]
        expected = post_processed(decoded, original, method)
        frame = decoded[0].cuda()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        edit._matched(frame, original[0], method)
        used = (torch.cuda.max_memory_allocated() - held) / (480 * 832)
        assert used <= edit.COLOR_CORRECTIONS[method] + pixels.WORKSPACE_PER_PIXEL
    inputs = {"source": video_of(original), "color_correction": method, "codec": "ffv1"}
    video, last, warnings = save(vae, latent, **inputs)
    assert not warnings and not records.latest()["fallbacks"]
    assert worst_frame_psnr(read_frames(video.get_stream_source()), expected) > 45
    assert worst_frame_psnr(last, expected[-1:]) > 45
