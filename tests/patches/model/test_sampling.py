"""A small Wan, saved as quantized safetensors, loaded and sampled by a real ComfyUI server."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from halo_support.diffusion import FORMS, quantized_state, small_wan_lora, small_wan_state
from halo_support.server import Server, link, node

pytestmark = pytest.mark.slow

FLAGS = {
    "cpu": ["--cpu", "--supports-fp8-compute"],
    "dynamic": ["--bf16-unet"],
    "resident": ["--bf16-unet", "--disable-dynamic-vram"],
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
    files = {"diffusion_models/plain": state, "loras/lora": small_wan_lora()}
    for form, config in FORMS.items():
        files[f"diffusion_models/{form}"] = quantized_state(state, config, within="blocks.")
    for name, tensors in files.items():
        path = server.directory / "models" / f"{name}.safetensors"
        path.parent.mkdir(exist_ok=True)
        safetensors.torch.save_file(tensors, path)
    with pytest.MonkeyPatch.context() as change:
        if mode == "cpu":
            change.setenv("HALO_BACKEND", "torch")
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
    graph["text"] = node("SeededConditioning")
    graph["latent"] = server.load(torch.zeros(1, 16, 3, 16, 20))  # never cached
    graph["sampler"] = node(
        "KSampler",
        model=[last, 0],
        positive=["text", 0],
        negative=["text", 0],
        latent_image=["latent", 1],
        **{"seed": 0, "steps": 2, "cfg": 1, "denoise": 1},
        **{"sampler_name": "euler", "scheduler": "simple"},
    )
    graph["save"] = server.save("sampler")
    run = server.run(graph)
    return server.tensor(run, "save").float(), run


def distance(a, b):
    return (a - b).square().mean().sqrt().item()


def last_report(server):
    return [line for line in server.log.splitlines() if "Halo: " in line and " layers: " in line][
        -1
    ]


@pytest.mark.parametrize(
    "steps",
    [("halo",), ("lora", "halo"), ("halo", "lora"), ("halo", "bypass")],
    ids="-".join,
)
@pytest.mark.parametrize("form", ["int8", "convrot", "fp8"])
def test_a_sample_is_as_close_to_fp32_as_stock(server, mode, form, steps):
    others = [step for step in steps if step != "halo"]
    exact, _ = sample(server, "plain", "fp32", *others)
    stock, _ = sample(server, form, *others)
    ours, run = sample(server, form, *steps)
    report = last_report(server)

    assert "4 layers: Halo" in run.outputs["halo"]["text"][0]
    sent = run.messages("halo.model")[-1]
    assert (sent["owner"], sent["node"], sent["has_run"]) == ("halo", "sampler", True)
    assert "Halo" in report.partition(" layers: ")[2]
    assert ("stock" in report) == (mode == "offloaded" and "lora" in steps), report
    # The two round differently, so their errors are two draws of the same noise.
    assert distance(ours, exact) <= 1.03 * distance(stock, exact)
    if others:
        assert distance(exact, sample(server, "plain", "fp32")[0]) > 3 * distance(ours, exact)
    assert torch.equal(sample(server, form, *others)[0], stock)


def test_an_unquantized_model_passes_through(server):
    ours, run = sample(server, "plain", "halo")
    assert torch.equal(ours, sample(server, "plain")[0])
    assert "no quantized linear layers" in run.outputs["halo"]["text"][0]


@pytest.mark.parametrize("steps", [("halo", "compile"), ("compile", "halo")], ids="-".join)
def test_the_compile_node_goes_before_or_after(server, mode, steps):
    if mode != "dynamic":
        pytest.skip("CUDA graphs need weights on a GPU; under dynamic VRAM the node reloads them")
    exact, _ = sample(server, "plain", "fp32")
    stock, _ = sample(server, "convrot64")
    ours, _ = sample(server, "convrot64", *steps)
    assert distance(ours, exact) <= 1.03 * distance(stock, exact)
