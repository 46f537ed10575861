"""A decode that feeds only Create Video and Save Video, held to what those nodes write unaided."""

import time
import uuid

import av
import pytest
import torch
from halo_support import seeded_latent, worst_frame_psnr
from halo_support.server import node
from halo_support.video import read_frames

pytestmark = pytest.mark.slow

TILES = {"tile_size": 128, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
LOSSLESS = {"codec": "h264", "codec.encoding": "re-encode", "codec.encoding.crf": 0}
LOSSLESS["codec.encoding.color_space"] = "auto"


def saving(server, latent=None, create=(), save=(), tiles=()):
    options = {"filename_prefix": f"{uuid.uuid4().hex}/%width%x%height%", "format": "auto"}
    options |= {"codec": "auto", **dict(save)}
    # From 0.33 on, the codec is an option of the format.
    options |= {f"format.{name}": options[name] for name in options if name.startswith("codec")}
    decode = "VAEDecodeTiled" if tiles else "VAEDecode"
    return {
        "vae": node("VAELoader", vae_name="wan21.safetensors"),
        "latent": server.load(seeded_latent(4, 4, 16) if latent is None else latent),
        "sound": node("ProbeSound"),
        "decode": node(decode, vae=["vae", 0], samples=["latent", 1], **dict(tiles)),
        "create": node("CreateVideo", images=["decode", 0], fps=16, **dict(create)),
        "save": node("SaveVideo", video=["create", 0], **options),
    }


def file_of(server, run):
    (file,) = run.outputs["save"]["images"]
    return server.output / file["subfolder"] / file["filename"]


def folder_of(server, graph):
    return server.output / graph["save"]["inputs"]["filename_prefix"].partition("/")[0]


def decoders(server, run):
    """A streamed decode runs in Save Video, and is recorded there."""
    return [call["node"] for call in server.records(run)]


def packets(path):
    """Compare them only at a width of 128. At some others, two runs of x264 differ on a CPU with
    AVX-512, because the result depends on what was left in memory."""
    with av.open(path) as file:
        return [(each.stream.type, each.pts, bytes(each)) for each in file.demux()]


CASES = {
    "plain": {},
    "tiled": {"tiles": TILES},
    "lossless": {"save": LOSSLESS},
    "sound and 10 bits": {"create": {"audio": ["sound", 0], "bit_depth": 10}},
    "a batch": {"latent": torch.cat([seeded_latent(2, 4, 16), -seeded_latent(2, 4, 16)])},
    "one frame": {"latent": seeded_latent(1, 4, 16), "create": {"audio": ["sound", 0]}},
}


@pytest.mark.parametrize("case", CASES)
def test_the_file_is_the_one_that_the_stock_nodes_write(server, case):
    graph, extra = saving(server, **CASES[case]), {"extra_pnginfo": {"workflow": {"id": "雪"}}}

    def run_and_take(graph):
        run = server.run(graph, extra_data=extra)
        return run, file_of(server, run).rename(server.output / f"{uuid.uuid4().hex}.mp4")

    ours, streamed = run_and_take(graph)
    (call,) = server.records(ours)
    assert (call["node"], call["ran_stock"]) == ("save", False)
    server.switch(False)
    stock, expected = run_and_take(graph)
    assert (ours.outputs, ours.history["meta"]) == (stock.outputs, stock.history["meta"])
    assert ours.outputs["save"]["images"][0]["filename"] == "128x32_00001_.mp4"
    with av.open(streamed) as file, av.open(expected) as other:
        assert file.metadata == other.metadata and "workflow" in file.metadata
    # A lossy encoder amplifies any rounding of coloured noise.
    least = 15 if server.gpu else 60 if case == "lossless" else 25
    assert worst_frame_psnr(read_frames(streamed), read_frames(expected)) > least

    # Rounding apart: given Halo's frames in one tensor, the stock nodes write the same bytes.
    server.switch(True)
    graph |= {"frames": server.save("decode"), "then": node("PreviewAny", source=["save", 0])}
    whole, unstreamed = run_and_take(graph)
    assert decoders(server, whole) == ["decode"]
    assert server.gpu or packets(streamed) == packets(unstreamed)  # timings choose a GPU's kernels


def test_a_later_prompt_gets_the_frames_that_it_needs(auto):
    graph = saving(auto)
    first = auto.run(graph)
    again = auto.run(graph)
    assert (decoders(auto, again), again.outputs) == ([], first.outputs)
    assert [call["node"] for call in auto.report(again)["reused"]["calls"]] == ["save"]

    graph["save"]["inputs"]["filename_prefix"] += "b"
    renamed = auto.run(graph)
    assert decoders(auto, renamed) == ["save"]
    assert packets(file_of(auto, renamed)) == packets(file_of(auto, first))

    previewed = auto.run(graph | {"frames": auto.save("decode")})
    assert decoders(auto, previewed) == ["decode"] and previewed.outputs["save"]
    assert len(list(folder_of(auto, graph).iterdir())) == 2
    frames = auto.tensor(previewed, "frames")
    assert frames.shape == (13, 32, 128, 3)
    for source in ("create", "save"):
        parts = {"parts": node("GetVideoComponents", video=[source, 0])}
        run = auto.run(graph | parts | {"frames": auto.save("parts")})
        assert torch.equal(auto.tensor(run, "frames"), frames)

    graph["create"]["inputs"]["fps"] = 8
    assert decoders(auto, auto.run(graph)) == [], "frames that are cached are used"


@pytest.mark.parametrize("source", ["decode", "create", "save"])
def test_a_second_consumer_gets_real_frames(auto, source):
    graph = saving(auto) | {"other": node("PreviewAny", source=[source, 0])}
    assert decoders(auto, auto.run(graph)) == ["decode"]


def test_another_packs_save_video_gets_real_frames(auto):
    auto.fetch("/probe/wrap_save", True)
    try:
        assert decoders(auto, auto.run(saving(auto))) == ["decode"]
    finally:
        auto.fetch("/probe/wrap_save", False)


def test_a_list_of_latents_gives_a_file_each(auto):
    graph = saving(auto, torch.cat([seeded_latent(2, 4, 16), -seeded_latent(2, 4, 16)]))
    graph["list"] = node("ProbeEachLatent", samples=["latent", 1])
    graph["decode"]["inputs"]["samples"] = ["list", 0]
    assert decoders(auto, auto.run(graph)) == ["save", "save"]
    auto.switch(False)
    auto.run(graph)
    clips = [read_frames(path) for path in sorted(folder_of(auto, graph).iterdir())]
    assert worst_frame_psnr(torch.cat(clips[:2]), torch.cat(clips[2:])) > 25


def test_cancel_leaves_no_file_and_the_next_run_is_whole(auto):
    graph = saving(auto, seeded_latent(61, 4, 4))
    folder, deadline = folder_of(auto, graph), time.monotonic() + 120

    def cancel_once_the_file_is_begun(event):
        if event.type == "executing" and event.data["node"] == "save":
            while not any(folder.glob("*")) and time.monotonic() < deadline:
                time.sleep(0.005)
            auto.fetch("/interrupt", {})

    run = auto.run(graph, check=False, on_event=cancel_once_the_file_is_begun)
    assert run.error == "interrupted" and not any(folder.glob("*"))
    assert len(read_frames(file_of(auto, auto.run(graph)))) == 241


@pytest.mark.parametrize(
    ("mistake", "at"),
    [
        ({"latent": seeded_latent(2, 4, 6, channels=4)}, "decode"),
        ({"save": {"filename_prefix": "x" * 300}}, "save"),
    ],
    ids=["another model's latent", "a name that is too long"],
)
def test_a_failure_is_on_the_node_where_stock_has_it(auto, mistake, at):
    graph = saving(auto, **mistake)
    ours = auto.run(graph, check=False)
    auto.switch(False)
    stock = auto.run(graph, check=False)
    assert [auto.report(run)["error"]["node"] for run in (ours, stock)] == [at, at]
    assert at == "decode" or ours.error == stock.error
