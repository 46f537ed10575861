"""A small Wan and H3, saved as quantized files, loaded and sampled by a real ComfyUI server."""

from functools import cache
from pathlib import Path

import pytest
import safetensors.torch
import torch
from halo_support.diffusion import (
    FORMS,
    quantized_state,
    seeded_lora,
    small_wan_lora,
    small_wan_state,
)
from halo_support.samplers import seeded_checkpoint
from halo_support.server import Server, link, node

pytestmark = pytest.mark.slow

FLAGS = {
    "cpu": ["--cpu", "--supports-fp8-compute"],
    "dynamic": ["--bf16-unet"],
    "resident": ["--bf16-unet", "--disable-dynamic-vram"],
    "timed": ["--bf16-unet"],
    "offloaded": ["--bf16-unet", "--novram"],
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(mode, marks=[] if mode == "cpu" else pytest.mark.gpu) for mode in FLAGS],
)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def server(mode, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("comfyui"), FLAGS[mode])
    helper = Path(__file__).with_name("seeded_conditioning.py")
    link(server.directory / "custom_nodes" / helper.name, helper)
    state = small_wan_state()
    for_h3 = seeded_lora({"attn.qkv_proj": (1536, 256), "mlp.fc1": (1024, 256)})
    files = {"diffusion_models/plain": state, "loras/lora": small_wan_lora() | for_h3}
    for form, config in FORMS.items():
        files[f"diffusion_models/{form}"] = quantized_state(state, config, within="blocks.")
    files["diffusion_models/h3_plain"], _ = seeded_checkpoint("h3", None, 2, small=True)
    files["diffusion_models/h3_convrot"], _ = seeded_checkpoint("h3", "convrot", 2, small=True)
    for name, tensors in files.items():
        path = server.directory / "models" / f"{name}.safetensors"
        path.parent.mkdir(exist_ok=True)
        safetensors.torch.save_file(tensors, path)
    with pytest.MonkeyPatch.context() as change:
        # With no back end named, each class of layer is timed against stock.
        change.delenv("HALO_BACKEND", raising=False)
        if mode != "timed":
            change.setenv("HALO_BACKEND", "torch" if mode == "cpu" else "wgmma")
        with server:
            yield server


STEPS = {
    "halo": {"class_type": "HaloPatchModel"},
    "lora": {
        "class_type": "LoraLoaderModelOnly",
        "lora_name": "lora.safetensors",
        "strength_model": 1,
    },
    "bypass": {
        "class_type": "LoraLoaderBypassModelOnly",
        "lora_name": "lora.safetensors",
        "strength_model": 1,
    },
    "fp32": {"class_type": "ModelComputeDtype", "dtype": "fp32"},
    "compile": {"class_type": "TorchCompileModel", "backend": "cudagraphs"},
}


def sample(server, checkpoint, *steps):
    """The latent after the model has gone through the `STEPS` named, and the run."""
    loader = node("UNETLoader", unet_name=f"{checkpoint}.safetensors", weight_dtype="default")
    graph, last = {"loader": loader}, "loader"
    for step in steps:
        graph[step], last = node(**STEPS[step], model=[last, 0]), step
    is_h3 = checkpoint.startswith("h3")
    graph["text"] = node("SeededConditioning", width=256 if is_h3 else 4096)
    graph["latent"] = server.load(torch.zeros(1, 16, 3, 16, 20))  # never cached
    latent = ["latent", 1]
    if is_h3:
        graph["video"] = server.load(torch.zeros(1, 24, 2, 16, 20))
        graph["latent"] = server.load(torch.zeros(1, 32, 2, 8))
        graph["both"] = node("LTXVConcatAVLatent", video_latent=["video", 1], audio_latent=latent)
        graph["parts"], latent = node("LTXVSeparateAVLatent", av_latent=["sampler", 0]), ["both", 0]
    graph["sampler"] = node(
        "KSampler",
        model=[last, 0],
        positive=["text", 0],
        negative=["text", 0],
        latent_image=latent,
        **{"seed": 0, "steps": 2, "cfg": 1, "denoise": 1},
        **{"sampler_name": "euler", "scheduler": "simple"},
    )
    graph["save"] = server.save("parts" if is_h3 else "sampler")
    run = server.run(graph)
    return server.tensor(run, "save").float(), run


@cache
def reference(server, checkpoint, *steps):
    return sample(server, checkpoint, *steps)[0]


def distance(a, b):
    return (a - b).square().mean().sqrt().item()


@pytest.mark.parametrize(
    "case",
    [
        "int8-halo",
        "fp8-halo",
        "convrot-lora-halo",
        "fp8-halo-lora",
        "plain-halo-lora",
        "fp8-halo-bypass",  # ComfyUI 0.33 itself skips a bypass LoRA on some int8 layers
        "h3_convrot-halo-lora",
    ],
)
def test_a_sample_is_as_close_to_fp32_as_stock(server, mode, case):
    form, *steps = case.split("-")
    others = [step for step in steps if step != "halo"]
    plain = "h3_plain" if form.startswith("h3") else "plain"
    exact = reference(server, plain, "fp32", *others)
    stock, _ = sample(server, form, *others)
    ours, run = sample(server, form, *steps)

    assert "blocks: fused" in run.outputs["halo"]["text"][0]
    sent = run.messages("halo.model")[-1]
    assert (sent["owner"], sent["node"], sent["has_run"]) == ("halo", "sampler", True)
    report = sent["summary"]
    assert "blocks: fused" in report and ("around" in report) == ("bypass" in steps), report
    assert bool(sent["fallbacks"]) == ("bypass" in steps), report
    # The two round differently, so their errors are two draws of the same noise.
    assert distance(ours, exact) <= 1.05 * distance(stock, exact) + 1e-5
    if others:
        assert distance(exact, reference(server, plain, "fp32")) > 3 * distance(ours, exact)
    assert torch.equal(sample(server, form, *others)[0], stock)


@pytest.mark.parametrize("steps", [("halo", "compile"), ("compile", "halo")], ids="-".join)
def test_the_compile_node_goes_before_or_after(server, mode, steps):
    if mode != "dynamic":
        pytest.skip("CUDA graphs need weights on a GPU; under dynamic VRAM the node reloads them")
    exact = reference(server, "plain", "fp32")
    stock, _ = sample(server, "convrot64")
    ours, _ = sample(server, "convrot64", *steps)
    assert distance(ours, exact) <= 1.03 * distance(stock, exact)
