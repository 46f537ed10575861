"""Small whole models through ComfyUI's loader and sampler, with fused blocks and without."""

from unittest import mock

import comfy.ldm.minimax.model
import comfy.model_management
import pytest
import torch
from halo_support.samplers import sample, seeded_model

from comfy_halo.patches import patch_model
from comfy_halo.patches.model.blocks import steps

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
pytestmark = pytest.mark.no_emulation


def noise(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(1))


def first_frame_kept(*size):
    mask = torch.ones(1, 1, *size)
    mask[:, :, 0] = 0
    return mask


class Vision:
    penultimate_hidden_states = noise(1, 257, 1280)


SIZE = (3, 16, 20)
#: A model, and how it is sampled.
CASES = {
    "wan": ("wan", {"batch": 2}),
    "wan-image": ("wan_image", {"conditions": {"clip_vision_output": Vision()}}),
    "wan-timesteps-by-frame": ("wan_5b", {"mask": first_frame_kept(*SIZE)}),
    "vace": ("vace", {"conditions": {"vace_frames": [noise(1, 32, *SIZE)]}}),
    "h3": ("h3", {}),
    "ltx": ("ltx", {"size": (3, 8, 10)}),
    "ltx-from-image": ("ltx", {"size": (3, 8, 10), "mask": first_frame_kept(3, 8, 10)}),
}


@pytest.fixture(autouse=True)
def small_tiles(as_on_a_gpu, monkeypatch):
    """So that these few tokens take the paths of a long clip."""
    monkeypatch.setattr(steps, "TILE", 100)
    yield
    comfy.model_management.unload_all_models()


def model_of(name, form=None, dtype=DTYPE):
    return seeded_model(name, form, 2, dtype, small=True)


def error(result, exact):
    return float((result - exact).norm() / exact.norm())


def summary(model):
    return model.get_attachment("halo").summary


@pytest.mark.parametrize(
    "form", [None, *(pytest.param(form, marks=pytest.mark.gpu) for form in ("convrot", "fp8"))]
)
@pytest.mark.parametrize("case", CASES)
def test_a_sample_is_as_close_to_fp32_as_stock(backend, case, form):
    if ON_GPU and backend == "torch":
        pytest.skip("ComfyUI samples on the GPU")
    name, how = CASES[case]
    how = {"size": SIZE} | how
    exact = sample(model_of(name, None, torch.float32), **how)
    model = model_of(name, form)
    stock, patched = sample(model, **how), patch_model(model)
    ours = sample(patched, **how)

    assert "blocks: fused" in summary(patched) and "by layer" not in summary(patched)
    assert error(ours, exact) <= 1.05 * error(stock, exact) + 1e-5
    assert torch.equal(sample(model, **how), stock)


@pytest.fixture
def wan():
    return model_of("wan")


@pytest.mark.parametrize("holder", [None, "hook", "patch"])
def test_wans_stream_is_updated_in_place_unless_a_node_may_hold_it(wan, holder, monkeypatch):
    copies, held, writable = [], [], steps.Steps.writable
    patched = patch_model(wan)
    sample(patched, SIZE)

    def watched(self, x):
        result = writable(self, x)
        copies.append(result is not x)
        return result

    def hold(x):
        held.append((x, x.clone()))

    monkeypatch.setattr(steps.Steps, "writable", watched)
    if holder == "hook":
        wan.model.diffusion_model.blocks[0].register_forward_hook(lambda _, given, y: hold(y))
    elif holder == "patch":
        patched.set_model_double_block_patch(lambda given: hold(given["img"]) or given)
    sample(patched, SIZE)
    assert copies == [holder is not None] * 2
    assert all(torch.equal(*pair) for pair in held)


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("is_masked", [False, True])
def test_h3s_final_layer_takes_half_of_the_video_at_a_time(is_masked, tokens, is_hooked):
    if is_masked and not hasattr(comfy.ldm.minimax.model, "_mod_row"):
        pytest.skip("this ComfyUI has no masks for H3")
    model = model_of("h3", None, torch.float32)
    layer, device = model.model.diffusion_model.final_layer, model.load_device
    forward = patch_model(model).object_patches["diffusion_model.final_layer.forward"]
    row = torch.arange(tokens, device=device) % 2 if is_masked else 1
    given = (
        noise(5 + tokens, 256).to(device),
        noise(2, 8).to(device),
        (5, 5 + tokens, row),
        (2, 5, 0),
    )
    wanted = layer(*given)
    if is_hooked:
        layer.norm.register_forward_hook(lambda *_: None)
    with mock.patch("torch.nn.functional.rms_norm", wraps=torch.nn.functional.rms_norm) as norm:
        torch.testing.assert_close(forward(*given), wanted)
    longest = max(len(call.args[0]) for call in norm.call_args_list)
    assert longest == max(3, tokens if is_hooked else (tokens + 1) // 2)


def test_comfyui_is_told_of_less_memory_only_for_the_fused_clone(wan):
    def asked(model):
        load = comfy.model_management.load_models_gpu
        with mock.patch("comfy.model_management.load_models_gpu", wraps=load) as loading:
            sample(model, SIZE)
        return loading.call_args.kwargs["minimum_memory_required"]

    stock, patched = asked(wan), patch_model(wan)
    assert asked(patched) == pytest.approx(0.6 * stock)
    assert asked(wan) == asked(patch_model(wan, attention="unchanged")) == stock
    for key, patch in (("blocks.1.ffn.forward", torch.neg), ("blocks.0.forward", lambda x, **_: x)):
        changed = patched.clone()
        changed.add_object_patch(f"diffusion_model.{key}", patch)
        assert asked(changed) == stock


@pytest.mark.plants_failure
@pytest.mark.parametrize("name", ["wan", "h3"])
def test_a_block_that_fails_halfway_leaves_the_call_to_stock(name, monkeypatch):
    model = model_of(name)
    stock, patched = sample(model, SIZE), patch_model(model, attention="unchanged")
    sample(patched, SIZE)
    with monkeypatch.context() as broken:
        failing = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
        broken.setattr(steps.Steps, "feed_forward", failing)
        assert torch.equal(sample(patched, SIZE), stock)
    assert "layer by layer, because memory ran out" in summary(patched)
    sample(patched, SIZE)
    assert "blocks: fused" in summary(patched)
