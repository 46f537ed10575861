"""Halo Patch VAE in a real server, against stock nodes in the same graph."""

import math
import urllib.error
from collections.abc import Callable
from typing import Any

import pytest
import torch
from halo_support import result_psnr, seeded_latent, seeded_vae, synthetic_clip
from halo_support.server import Event, Graph, Run, Server, node

pytestmark = pytest.mark.slow

TILES = {"tile_size": 64, "overlap": 0, "temporal_size": 8, "temporal_overlap": 4}
OPERATIONS = {"decode": ("VAEDecode", "samples", 1), "encode": ("VAEEncode", "pixels", 0)}


def sample(operation: str, frames: int, height: int, width: int) -> torch.Tensor:
    if operation == "decode":
        return seeded_latent((frames + 3) // 4, height // 8, width // 8)
    return synthetic_clip(frames, height, width)


def graph_for(server: Server, family: str, value: torch.Tensor, **options: Any) -> Graph:
    return {
        "stock": node("VAELoader", vae_name=f"{family}.safetensors"),
        "halo": node("HaloPatchVAE", vae=["stock", 0], **options),
        "input": server.load(value),
    }


def call(server: Server, name: str, operation: str, vae: str, *, tiled: bool = False) -> Graph:
    """Nodes that encode or decode the input, as `name_call`, and keep the result as `name`."""
    class_type, socket, output = OPERATIONS[operation]
    inputs = {socket: ["input", output], "vae": [vae, 0]}
    step = node(f"{class_type}Tiled", **inputs, **TILES) if tiled else node(class_type, **inputs)
    return {f"{name}_call": step, name: server.save(f"{name}_call")}


def assert_halo_ran(server: Server, run: Run, calls: int = 1) -> None:
    records = server.records(run)
    assert len(records) == calls
    for record in records:
        assert not record["ran_stock"], record
        if server.gpu:
            assert "mma" in record["backend"], record  # mma or wgmma: not the torch reference
            assert record["peak_bytes"] > 0


def check_against_stock(server: Server, family: str, operation: str) -> None:
    value = sample(operation, *((9, 112, 176) if server.gpu else (5, 16, 32)))
    graph = graph_for(server, family, value)
    graph |= call(server, "theirs", operation, "stock") | call(server, "ours", operation, "halo")
    run = server.run(graph)
    ours, theirs = server.tensor(run, "ours"), server.tensor(run, "theirs")

    assert run.outputs["halo"]["active"] == [True]
    assert_halo_ran(server, run)
    assert ours.dtype == theirs.dtype
    if not server.gpu:  # where stock is fp32 already
        assert result_psnr(operation, ours, theirs) >= 80
        return
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = getattr(seeded_vae(family, dtype=torch.float32), operation)(value).view_as(theirs)
    assert result_psnr(operation, ours, exact) >= min(65, result_psnr(operation, theirs, exact) - 1)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("family", ["wan21", "seedvr2"])
def test_gives_stocks_result(server: Server, family: str, operation: str) -> None:
    check_against_stock(server, family, operation)


@pytest.mark.gpu
def test_gives_stocks_result_with_lowvram(lowvram_server: Server) -> None:
    assert "LOW_VRAM" in lowvram_server.log
    for family in ("wan21", "seedvr2"):
        for operation in OPERATIONS:
            check_against_stock(lowvram_server, family, operation)


@pytest.mark.gpu
def test_the_default_server_has_dynamic_vram(gpu_server: Server) -> None:
    """Without it, the other GPU tests would not cover the way most users load weights."""
    assert "DynamicVRAM support detected and enabled" in gpu_server.log


@pytest.mark.parametrize("operation", OPERATIONS)
def test_tiled_nodes_give_the_untiled_result(server: Server, operation: str) -> None:
    graph = graph_for(server, "wan21", sample(operation, 13, 24, 96))
    graph |= call(server, "whole", operation, "halo")
    graph |= call(server, "tiled", operation, "halo", tiled=True)
    graph |= call(server, "stock_tiled", operation, "stock", tiled=True)
    run = server.run(graph)
    whole = server.tensor(run, "whole")

    assert_halo_ran(server, run, calls=2)
    assert torch.equal(server.tensor(run, "tiled"), whole)
    assert (
        result_psnr(operation, server.tensor(run, "stock_tiled"), whole) < 40
    )  # tiles do matter here


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_unpatched_branch_is_bit_identical(server: Server, operation: str) -> None:
    # A file of its own, so that the first run is of a model that Halo has never touched.
    family = f"untouched_{operation}"
    (server.vaes / f"{family}.safetensors").hardlink_to(server.vaes / "wan21.safetensors")
    value = sample(operation, 5, 32, 48)

    def run(*vaes: str) -> Run:
        graph = graph_for(server, family, value)
        for vae in vaes:
            graph |= call(server, f"from_{vae}", operation, vae)
        return server.run(graph)

    before, beside, after = run("stock"), run("halo", "stock"), run("stock")
    assert_halo_ran(server, beside)
    assert server.records(after) == []
    for later in (beside, after):
        assert torch.equal(server.tensor(later, "from_stock"), server.tensor(before, "from_stock"))


def test_patching_twice_is_harmless(server: Server) -> None:
    graph = graph_for(server, "wan21", sample("decode", 5, 32, 48))
    graph["again"] = node("HaloPatchVAE", vae=["halo", 0])
    graph |= call(server, "once", "decode", "halo") | call(server, "twice", "decode", "again")
    run = server.run(graph)

    assert torch.equal(server.tensor(run, "once"), server.tensor(run, "twice"))
    owners = {record["node"]: record["owner"] for record in server.records(run)}
    assert owners == {"once_call": "halo", "twice_call": "again"}


def test_the_progress_bar_moves(server: Server) -> None:
    size = (201, 480, 832) if server.gpu else (41, 32, 32)
    graph = graph_for(server, "wan21", sample("decode", *size))
    graph |= call(server, "ours", "decode", "halo")
    run = server.run(graph | {"ours": node("PreviewAny", source=["ours_call", 0])})

    steps = [step for step in run.messages("progress") if step["node"] == "ours_call"]
    done = [step["value"] / step["max"] for step in steps]
    assert done == sorted(done)
    assert done[0] < 0.5 < done[-1]


def test_cancel_stops_early_and_the_next_prompt_is_right(
    server: Server, cancel_on_progress: Callable[[Event], None]
) -> None:
    def decode(latent: torch.Tensor, **keywords: Any) -> Run:
        graph = graph_for(server, "wan21", latent) | call(server, "ours", "decode", "halo")
        return server.run(graph, **keywords)

    short = sample("decode", 5, 32, 48)
    before = decode(short)
    long = sample("decode", *((401, 480, 832) if server.gpu else (801, 64, 64)))
    cancelled = decode(long, check=False, on_event=cancel_on_progress)

    assert cancelled.error == "interrupted"
    last = cancelled.messages("progress")[-1]
    assert last["value"] < last["max"] / 2
    assert torch.equal(server.tensor(decode(short), "ours"), server.tensor(before, "ours"))


def test_an_unknown_vae_passes_through_with_a_reason(cpu_server: Server) -> None:
    pixels = synthetic_clip(1, 16, 16)
    for _ in range(2):  # the second time, the patch node is cached
        graph = graph_for(cpu_server, "", pixels)
        graph["stock"] = node("VAELoader", vae_name="pixel_space")
        graph |= call(cpu_server, "theirs", "encode", "stock")
        run = cpu_server.run(graph | call(cpu_server, "ours", "encode", "halo"))

        assert torch.equal(cpu_server.tensor(run, "ours"), cpu_server.tensor(run, "theirs"))
        assert run.outputs["halo"]["active"] == [False]
        assert "Pixelspace" in run.outputs["halo"]["text"][0]
    assert "halo" in run.messages("execution_cached")[0]["nodes"]


@pytest.mark.parametrize(
    "option", [{"precision": "int4"}, {"encode_precision": ""}, {"vram_budget_gb": -1}]
)
def test_a_bad_option_is_refused_by_name(cpu_server: Server, option: dict[str, Any]) -> None:
    graph = graph_for(cpu_server, "wan21", sample("decode", 1, 16, 16), **option)
    with pytest.raises(ValueError, match=next(iter(option))):
        cpu_server.queue(graph | call(cpu_server, "ours", "decode", "halo"))


def test_a_call_is_logged_sent_and_kept(cpu_server: Server) -> None:
    latent = sample("decode", 5, 24, 56)
    run = cpu_server.run(
        graph_for(cpu_server, "wan21", latent) | call(cpu_server, "ours", "decode", "halo")
    )

    (record,) = cpu_server.records(run)
    assert run.messages("halo.record") == [record]
    assert cpu_server.get("/api/halo/records")[run.prompt_id] == [record]
    assert (record["operation"], record["precision"]) == ("decode", "full")
    assert record["shape"] == list(latent.shape)
    assert math.isfinite(record["seconds"])
    assert cpu_server.log.count("decode of 56x24, 5 frames in") == 1


def test_the_records_route_only_reads(cpu_server: Server) -> None:
    assert cpu_server.get("/halo/records?prompt_id=unknown") == {}
    with pytest.raises(urllib.error.HTTPError) as refusal:
        cpu_server.fetch("/halo/records", {})
    assert refusal.value.code == 405


def test_a_record_names_the_patch_node_of_its_own_prompt(cpu_server: Server) -> None:
    """Two nodes with equal inputs would share a cached output, were it not for the schema."""
    for name in ("first", "second"):
        graph = graph_for(cpu_server, "wan21", sample("decode", 1, 16, 16))
        graph[name] = graph.pop("halo")
        run = cpu_server.run(graph | call(cpu_server, "ours", "decode", name))
        assert [record["owner"] for record in cpu_server.records(run)] == [name]
