"""GET /halo/needs, held to what the call then does."""

import json
import urllib.error
from urllib.parse import urlencode

import pytest
import safetensors.torch
import torch
from halo_support import FAMILIES, seeded_latent, seeded_state_dict, synthetic_clip
from halo_support.server import node

from comfy_halo.patches.memory import ram
from comfy_halo.patches.vae import needs, parse_size

pytestmark = pytest.mark.slow
GIB = 1 << 30


def ask(server, **question):
    return server.get(f"/halo/needs?{urlencode({'vae': 'wan21.safetensors'} | question)}")


def call(server, operation, value, budget):
    graph = {
        "vae": node("VAELoader", vae_name="wan21.safetensors"),
        "halo": node("HaloPatchVAE", vae=["vae", 0], vram_budget_gb=budget),
        "input": server.load(value),
        "call": node("VAEDecode", vae=["halo", 0], samples=["input", 1])
        if operation == "decode"
        else node("VAEEncode", vae=["halo", 0], pixels=["input", 0]),
        "save": server.save("call"),
    }
    run = server.run(graph)
    return server.records(run)[0], server.tensor(run, "save")


@pytest.mark.parametrize("operation", ["decode", "encode"])
@pytest.mark.parametrize("share", [None, 0.5, 0], ids=["free", "halfway", "least"])
def test_the_answer_is_what_the_call_does(server, operation, share):
    width, height, frames = (1280, 720, 17) if server.gpu else (96, 160, 5)
    question = {"size": f"{width}x{height}x{frames}", "operation": operation}
    answer, budget = ask(server, **question), 0
    if share is not None:
        least, fastest = answer["least_vram_bytes"], answer["fastest_vram_bytes"]
        budget = (least + share * (fastest - least)) / GIB
        answer = ask(server, **question, vram_budget_gb=budget)
    latent = seeded_latent(frames // 4 + 1, height // 8, width // 8)
    value = latent if operation == "decode" else synthetic_clip(frames, height, width)
    record, result = call(server, operation, value, budget)

    assert (answer["outcome"], record["ran_stock"], record["tiles"]) == ("exact", False, 0)
    assert (answer["plan"], answer["vram_bytes"]) == (record["plan"], record["peak_bytes"])
    assert answer["result_bytes"] == result.nbytes
    assert [answer[key] for key in ("width", "height", "frames")] == [width, height, frames]


def test_it_foresees_tiles_and_stock(server):
    least = ask(server, size="2048x2048x1")["least_vram_bytes"] / GIB
    tiled = ask(server, size="2048x2048x1", vram_budget_gb=0.95 * least)
    assert tiled["outcome"] == "tiles" and "Raise vram_budget_gb" in tiled["reason"]
    assert ask(server, size="2048x2048x1", vram_budget_gb=0.001)["outcome"] == "stock"


def test_a_checkpoint_is_read_like_its_vae(server):
    state = safetensors.torch.load_file(server.vaes / "wan21.safetensors")
    state = {f"vae.{name}": value for name, value in state.items()} | {"model.a": torch.ones(1)}
    folder = server.directory / "models" / "checkpoints" / "vidéo"
    folder.mkdir(parents=True)
    safetensors.torch.save_file(state, folder / "all in one.safetensors")
    answer = ask(server, vae="vidéo/all in one.safetensors", size="64x64x5")
    assert answer["plan"] == ask(server, size="64x64x5")["plan"]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({}, "as in 1280x720x81"),
        ({"size": "0x64"}, "as in 1280x720x81"),
        ({"size": "4x4"}, "too small"),
        ({"size": "20000x64"}, "go up to 16384"),
        ({"size": "8192x8192x8192"}, "pixels in all"),
        ({"size": "64x64", "operation": "sample"}, "decode or encode"),
        ({"size": "64x64", "vram_budget_gb": "6,5"}, "such as 6.5"),
        ({"size": "64x64", "vram_budget_gb": "nan"}, "vram_budget_gb is nan"),
        ({"size": "64x64", "budget": "6"}, "vram_budget_gb"),
        ({"size": "64x64", "vae": "../vae/wan21.safetensors"}, "as Load VAE"),
    ],
)
def test_a_bad_question_is_refused(cpu_server, question, message):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ask(cpu_server, **question)
    assert refusal.value.code == 400 and message in json.load(refusal.value)["error"]


@pytest.mark.parametrize("family", ["ltx2", "flux2", "minimax"])
def test_a_family_is_planned_without_its_weights(family, tmp_path):
    file = tmp_path / "vae.safetensors"
    safetensors.torch.save_file(seeded_state_dict(family, dim=32), file)
    with FAMILIES[family].architecture(32):
        for operation in ("decode", "encode"):
            answer = needs(file, parse_size("320x256"), operation)
            assert (answer.outcome, answer.width, answer.height) == ("exact", 320, 256)


def test_a_file_that_is_no_vae_is_named(tmp_path):
    (cut := tmp_path / "cut.safetensors").write_bytes(b"\x10" + bytes(8))
    safetensors.torch.save_file({"a": torch.ones(1)}, lora := tmp_path / "lora.safetensors")
    for file in (cut, lora):
        with pytest.raises(ValueError, match=file.name):
            needs(file, parse_size("64x64"))


def test_short_ram_is_foreseen_and_nothing_is_evicted(tmp_path, monkeypatch):
    file = tmp_path / "vae.safetensors"
    safetensors.torch.save_file(seeded_state_dict("wan21", dim=16), file)
    monkeypatch.setattr(ram, "measure", lambda: ram.Ram(GIB // 8, 0))
    monkeypatch.setattr(ram.management, "WINDOWS", False)
    monkeypatch.delattr("comfy.memory_management.extra_ram_release")
    answer = needs(file, parse_size("1280x720x33"))
    assert answer.outcome == "error" and "Halo Decode to Video" in answer.reason
