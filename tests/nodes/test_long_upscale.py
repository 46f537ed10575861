"""The long SeedVR2 example in a real server, beside the nodes of ComfyUI's own template."""

import json
from fractions import Fraction

import pytest
import torch
from comfy_api.latest import InputImpl, Types
from halo_support import ROOT, synthetic_clip, worst_frame_psnr
from halo_support.server import node
from halo_support.video import luma

pytestmark = pytest.mark.slow

SAMPLING = ("6", "7", "8", "9")


def with_comfyuis_nodes(graph):
    """The same sampler, between the nodes that Halo's stand in for."""
    stock = {
        "parts": node("GetVideoComponents", video=["3", 0]),
        "resized": node("ImageScaleBy", image=["parts", 0], upscale_method="lanczos", scale_by=1.5),
        "padded": node("SeedVR2Preprocess", resized_images=["resized", 0]),
        "stock4": node("VAEEncode", pixels=["padded", 0], vae=["1", 0]),
        "decoded": node("VAEDecode", samples=["stock9", 0], vae=["1", 0]),
        "matched": node(
            "SeedVR2PostProcessing",
            images=["decoded", 0],
            original_resized_images=["resized", 0],
            color_correction_method="lab",
        ),
    }
    for key in SAMPLING:
        inputs = dict(graph[key]["inputs"])
        for name, value in inputs.items():
            if isinstance(value, list) and value[0] in ("4", *SAMPLING):
                inputs[name] = [f"stock{value[0]}", value[1]]
        stock[f"stock{key}"] = node(graph[key]["class_type"], **inputs)
    return graph | stock


def test_the_example_gives_what_comfyuis_nodes_give(server):
    tone = {"waveform": (torch.arange(14000) / 20).sin().expand(1, 2, -1) / 2, "sample_rate": 48000}
    parts = Types.VideoComponents(synthetic_clip(7, 16, 18), Fraction(24), tone)
    InputImpl.VideoFromComponents(parts).save_to(str(server.input / "long.mp4"))

    path = ROOT / "api_examples" / "seedvr2_long_upscale.json"
    graph = json.loads(path.read_text(encoding="utf-8"))
    graph["1"]["inputs"]["vae_name"] = "seedvr2.safetensors"
    graph["3"]["inputs"]["file"] = "long.mp4"
    graph["4"]["inputs"]["scale_by"] = 1.5
    graph["5"] = node("SmallSeedVR2Loader")
    graph["6"]["inputs"] |= {"chunking_mode": "manual", "chunking_mode.frames_per_chunk": 5}
    graph["10"]["inputs"] |= {"last_frames": 7, "quality": 100}
    graph = with_comfyuis_nodes(graph)
    graph |= {"ours": server.save("10", 1), "theirs": server.save("matched")}
    # ComfyUI's templates make the VIDEO in a subgraph, and save it outside.
    graph["saved"] = node("SaveVideo", video=["10", 0], filename_prefix="again")
    graph["saved"]["inputs"] |= {"format": "auto", "codec": "auto"}
    run = server.run(graph)

    expected = server.tensor(run, "theirs")
    assert expected.shape == (7, 24, 26, 3)
    assert worst_frame_psnr(server.tensor(run, "ours"), expected) > (30 if server.gpu else 60)
    assert run.outputs["4"]["warnings"] == run.outputs["10"]["warnings"] == []
    calls = [(record["operation"], record["ran_stock"]) for record in server.records(run)]
    assert calls == [("encode", False), ("decode", False)]
    for key in ("10", "saved"):
        (file,) = run.outputs[key]["images"]
        video = InputImpl.VideoFromFile(str(server.output / file["subfolder"] / file["filename"]))
        read = video.get_components()
        assert (video.get_frame_count(), read.frame_rate) == (7, 24)
        assert worst_frame_psnr(luma(read.images), luma(expected)) > 30
        assert (read.audio["waveform"][..., :14000] - tone["waveform"]).abs().mean() < 0.02
