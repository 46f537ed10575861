"""Frames into an encode and out of a decode, without the whole clip in RAM."""

import threading
import weakref

import pytest
import torch
from halo_support import latent_for, result_psnr, seeded_vae, synthetic_clip

from comfy_halo.engine.execute import feed
from comfy_halo.engine.plan.plan import draft
from comfy_halo.engine.plan.tiling import Tiling
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.memory import ram, vram
from comfy_halo.patches.vae import call, decode_stream, encode_stream, ladder


class Camera:
    """Counts how often it was started, and how many of its frames were alive at once."""

    def __init__(self, clip, fails_at=None):
        self.clip, self.fails_at, self.starts, self.most, self.warnings = clip, fails_at, 0, 0, []

    def frames(self):
        self.starts += 1
        alive = []
        for index, frame in enumerate(self.clip):
            if index == self.fails_at:
                raise ValueError("the file ends early")
            frame = frame.clone()
            alive = [*(each for each in alive if each()), weakref.ref(frame.untyped_storage())]
            self.most = max(self.most, len(alive))
            yield frame

    def encode(self, vae):
        return encode_stream(vae, self.clip.shape, self.frames, self.warnings.append)


@pytest.fixture
def bands(monkeypatch):
    def fit(problem, budget):
        return draft(problem, Tiling(4, 2, 2)).finish(None)

    monkeypatch.setattr(vram, "fit", fit)
    monkeypatch.setattr(ladder, "fit", fit)


@pytest.mark.parametrize("family", ["wan21", "seedvr2", "ltx"])
def test_a_fed_encode_equals_stocks(small, machine, family):
    vae, camera = small(family), Camera(synthetic_clip(11, 64 + 3 * (family != "seedvr2"), 64))
    latent = camera.encode(patch_vae(vae))
    torch.testing.assert_close(latent, vae.encode(camera.clip), rtol=0, atol=2e-3)
    assert (camera.starts, camera.warnings) == (1, [])


def test_bands_keep_a_window_whose_ram_is_counted(small, machine, bands, monkeypatch):
    vae, camera, needs = small("wan21"), Camera(synthetic_clip(61, 48, 16)), []
    monkeypatch.setattr(ram, "shortfall", lambda need: needs.append(need) or 0)
    patch_vae(vae).encode(camera.clip)
    latent = camera.encode(patch_vae(vae))
    assert "bands" in records.latest()["plan"] and camera.starts == 1 and camera.most < 25
    torch.testing.assert_close(latent, vae.encode(camera.clip), rtol=0, atol=2e-3)
    assert needs[-1].resident - needs[0].resident >= camera.most * camera.clip[0].nbytes


def test_each_tile_reads_the_clip_again(small, machine):
    vae, camera = patch_vae(small("wan21")), Camera(synthetic_clip(5, 16, 160))
    machine.area = 16 * 100
    latent = camera.encode(vae)
    assert camera.starts == records.latest()["tiles"] > 1
    assert torch.equal(latent, vae.encode(camera.clip))
    assert len(camera.warnings) == 1 and "were blended" in camera.warnings[0]


def test_a_retry_reads_the_clip_again(small, machine, monkeypatch):
    vae, camera, fetch = small("wan21"), Camera(synthetic_clip(13, 16, 16)), feed.Window.__getitem__

    def running_out(window, index):
        if camera.starts == 1 and index[1].start:
            raise torch.OutOfMemoryError("out of memory")
        return fetch(window, index)

    monkeypatch.setattr(feed.Window, "__getitem__", running_out)
    monkeypatch.setattr(call.ladder, "after_running_out", lambda problem, plan, room: room)
    latent = camera.encode(patch_vae(vae))
    torch.testing.assert_close(latent, vae.encode(camera.clip), rtol=0, atol=2e-3)
    assert camera.starts == 2 and not records.latest()["ran_stock"]


@pytest.mark.parametrize("patched", [False, True])
def test_stock_gets_the_whole_clip_and_says_so(small, machine, monkeypatch, patched):
    monkeypatch.delenv("HALO_BACKEND")
    vae, camera = small("wan21"), Camera(synthetic_clip(5, 16, 16))
    assert torch.equal(camera.encode(patch_vae(vae) if patched else vae), vae.encode(camera.clip))
    assert "whole clip is held in RAM" in camera.warnings[0]
    assert len(camera.warnings) == 1 + patched
    machine.ram, camera.clip = 1 << 20, torch.zeros(1, 1, 1, 3).expand(999, 64, 64, 3)
    with pytest.raises(MemoryError, match="whole clip takes"):
        camera.encode(patch_vae(vae) if patched else vae)


def test_a_network_that_rearranges_its_input_gets_the_whole_clip(small, machine):
    vae, camera = small("minimax"), Camera(synthetic_clip(5, 32, 32))
    latent = camera.encode(patch_vae(vae))
    torch.testing.assert_close(latent, vae.encode(camera.clip), rtol=0, atol=2e-3)
    assert not records.latest()["ran_stock"] and "whole clip" in camera.warnings[0]


def test_a_readers_error_ends_the_encode_and_its_thread(small, machine):
    camera = Camera(synthetic_clip(13, 16, 16), fails_at=7)
    with pytest.raises(ValueError, match="ends early"):
        camera.encode(patch_vae(small("wan21")))
    assert camera.starts == 1
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("halo")]


def _streamed(vae, latent, vram_per_pixel):
    blocks, totals, warnings = [], [], []
    decode_stream(
        vae,
        latent,
        lambda block: blocks.append(block.clone()),
        on_start=totals.append,
        vram_per_pixel=vram_per_pixel,
        warn=warnings.append,
    )
    frames = torch.cat(blocks)
    assert totals == [len(frames)]
    return frames, warnings


@pytest.mark.parametrize("way", ["whole", "bands", "tiles", "stock", "no room", "nan"])
def test_a_consumer_on_the_device_gets_every_frame(small, machine, request, monkeypatch, way):
    vae = patch_vae(small("wan21"))
    latent = latent_for(vae, 3, 6, 14)
    if way == "bands":
        request.getfixturevalue("bands")
    elif way == "tiles":
        machine.area = 6 * 10
    elif way == "stock":
        monkeypatch.delenv("HALO_BACKEND")
    elif way == "nan":
        latent[0, 0, 2, 0, 0] = torch.nan
    frames, warnings = _streamed(vae, latent, 1 << 40 if way == "no room" else 32)
    on_cpu = any("converted on the CPU" in note for note in records.latest()["fallbacks"])
    assert on_cpu == (way == "no room")
    torch.testing.assert_close(frames, vae.decode(latent)[0], rtol=0, atol=0, equal_nan=True)
    expected = {"tiles": "were blended", "stock": "own decode ran", "nan": "NaN"}.get(way)
    assert [expected in warning for warning in warnings] == [True] * bool(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0, 0.45])
def test_both_streams_on_the_gpu(budget):
    with torch.inference_mode():
        vae = patch_vae(seeded_vae("wan21"), vram_budget_gb=budget)
        camera = Camera(synthetic_clip(21, 480, 832))
        latent = camera.encode(vae)
        assert torch.equal(latent, vae.encode(camera.clip)) and not camera.warnings
        frames, warnings = _streamed(vae, latent, 32)
        assert frames.is_cuda and not warnings
        assert ("bands" in records.latest()["plan"]) == bool(budget)
        assert result_psnr("decode", frames.cpu()[None], vae.decode(latent)) > 45
