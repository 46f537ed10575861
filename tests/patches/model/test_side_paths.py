"""A LoRA that runs as a side path acts exactly once, on every route to its layer."""

from functools import partial

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.patcher_extension import CallbacksMP
from comfy.weight_adapter import LoRAAdapter
from halo_support.diffusion import FORMS, quantized_state, small_wan_lora
from halo_support.zoo import MODELS

from comfy_halo.engine.blocks import weights
from comfy_halo.kernels_native.linear import FP8
from comfy_halo.patches import patch_model
from comfy_halo.patches.model import loading
from comfy_halo.patches.model.loading import costs_more
from comfy_halo.patches.model.lora import SidePath
from comfy_halo.patches.model.operands import forms

WAN, ON_GPU = MODELS["wan"], torch.cuda.is_available()


@pytest.fixture(autouse=True)
def as_if_it_did_not_fit(where_comfyui_samples, monkeypatch):
    monkeypatch.setattr(loading, "costs_more", lambda *question: False)


def states(form):
    """A checkpoint, and the very weights that it stands for."""
    stored = exact = WAN.state()
    if form:
        stored = quantized_state(stored, FORMS[form], "blocks.")
        layers = WAN.load(torch.float32, stored).model.diffusion_model.named_parameters()
        exact = exact | {name: x.dequantize() for name, x in layers if hasattr(x, "_qdata")}
    return stored, exact


def factors(seed, outputs, inputs, alpha=None, dora=None):
    generator = torch.Generator().manual_seed(seed)
    up, down = (torch.randn(size, generator=generator) / 8 for size in ((outputs, 5), (5, inputs)))
    return LoRAAdapter(set(), (up, down, alpha, None, dora, None))


def with_loras(patcher, has_dora=False, strength=1.0):
    """Two files' worth, of which one has an alpha, and slices of outputs and of inputs."""
    patcher = comfy.sd.load_lora_for_models(patcher, None, small_wan_lora(), 0.7 * strength, 0)[0]
    key = "diffusion_model.blocks.{}.weight".format
    more = {
        key("0.self_attn.q"): factors(0, 256, 256, alpha=2.5),
        (key("1.self_attn.v"), (0, 64, 128)): factors(1, 128, 256),
        (key("1.ffn.2"), (1, 128, 256)): factors(2, 256, 256),
    }
    more["diffusion_model.blocks.0.ffn.0.bias"] = (torch.linspace(-0.3, 0.3, 512),)
    if has_dora:
        more[key("1.self_attn.o")] = factors(3, 256, 256, dora=torch.full((256, 1), 1.2))
    patcher.add_patches(more, -1.3 * strength)
    return patcher


def error(result, exact):
    return float((result - exact).norm() / exact.norm())


@pytest.mark.parametrize("form", [None, "convrot", "fp8"])
def test_a_side_path_as_large_as_its_weight_adds_little_error(backend, form):
    stored, exact = states(form)
    plain, want = (WAN.sample(f(WAN.load(state=exact)), 1) for f in (lambda x: x, with_loras))
    without = error(WAN.sample(patch_model(WAN.load(torch.bfloat16, stored)), 1), plain)
    ours = WAN.sample(patched := with_loras(patch_model(WAN.load(torch.bfloat16, stored))), 1)
    assert error(ours, want) <= 1.25 * without < error(plain, want) / 4
    summary = patched.get_attachment("halo").summary
    assert "LoRAs on 7 layers: as a side path" in summary and "blocks: fused\n" in summary


@pytest.mark.no_emulation
@pytest.mark.parametrize("form", [None, "convrot", "fp8"])
@pytest.mark.parametrize(("strength", "is_file_exact"), [(0.2, True), (1, False)])
def test_a_model_is_as_close_to_exact_with_a_lora_as_without(
    backend, form, strength, is_file_exact
):
    """An update of a fifth of the weight, or one as large if the file's own rounding counts."""
    stored, exact = states(form)

    def distance(change):
        want = WAN.sample(change(WAN.load(state=exact if is_file_exact else None)), 1)
        return error(WAN.sample(patch_model(change(WAN.load(torch.bfloat16, stored))), 1), want)

    assert distance(partial(with_loras, strength=strength)) <= 1.1 * distance(lambda x: x)


@pytest.mark.no_emulation
@pytest.mark.parametrize(("form", "converts"), [("plain", False), ("plain", True), ("fp8", True)])
def test_a_lora_that_is_added_as_its_weight_is_decoded_adds_little_error(
    backend, form, converts, monkeypatch
):
    """The file's own rounding does not count, and would hide that of the sum."""
    merged, merge = [], weights.merge_weight
    monkeypatch.setattr(weights, "merge_weight", lambda *given: merged.append(merge(*given)))
    for name in ("CONVERTED_TOKENS", "CONVERTED_CHANNELS"):
        monkeypatch.setattr(forms, name, 8)
    stored, exact = states(form if form in FORMS else None)
    if form == "plain":
        stored = exact = {name: x.to(FP8).float() for name, x in exact.items()}

    def distance(change):
        plain = WAN.load(FP8 if form == "plain" else torch.bfloat16, stored)
        plain.model.manual_cast_dtype = torch.bfloat16
        ours = WAN.sample(patched := patch_model(change(plain), convert_to_int8=converts), 1)
        assert "blocks: fused" in patched.get_attachment("halo").summary
        return error(ours, WAN.sample(change(WAN.load(state=exact)), 1))

    assert distance(partial(with_loras, strength=0.2)) <= 1.1 * distance(lambda x: x)
    assert len(merged) >= 7


@pytest.mark.parametrize(
    "route", ["a hooked layer", "a block's own code", "stock", "a saved file", "a merge"]
)
def test_every_other_route_applies_it_once(route, monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("HALO_BACKEND", "torch")
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    want = WAN.sample(with_loras(WAN.load(), has_dora=True))
    theirs = with_loras(WAN.load(dtype), has_dora=True)
    patched, block = patch_model(theirs), theirs.model.diffusion_model.blocks[0]
    if route == "a hooked layer":
        block.ffn[0].register_forward_hook(lambda *call: None)
    elif route == "a block's own code":
        block.forward = lambda *args, **kwargs: type(block).forward(block, *args, **kwargs)
    got = WAN.sample(patched)
    summary = patched.get_attachment("halo").summary
    assert "as a side path" in summary and "merged, because they are not low-rank" in summary
    if route == "stock":
        got = WAN.sample(theirs)
    elif route == "a merge":
        merged = WAN.load(dtype)
        merged.add_patches(patched.get_key_patches("diffusion_model."), 1.0, 0.0)
        got = WAN.sample(merged)
    elif route == "a saved file":
        comfy.model_management.load_models_gpu([patched], force_patch_weights=True)
        state = patched.model.diffusion_model.state_dict()
        got = WAN.sample(WAN.load(dtype, {name: x.cpu() for name, x in state.items()}))
    assert error(got, want) < (0.03 if ON_GPU else 1e-5)


@pytest.mark.parametrize(
    ("form", "width", "rank", "streamed", "is_merged"),
    [
        (torch.bfloat16, 3840, 128, 0, False),
        (torch.bfloat16, 1280, 8, 0, True),
        (torch.bfloat16, 1280, 8, 0.3, False),
        (torch.float8_e4m3fn, 1280, 64, 0, False),
        (torch.float8_e4m3fn, 4096, 384, 0, True),
        (torch.float8_e4m3fn, 4096, 384, 0.5, False),
    ],
)
def test_a_lora_is_merged_only_where_its_side_path_costs_more(
    form, width, rank, streamed, is_merged
):
    layer = torch.nn.Linear(width, width, device="meta").to(form)
    weights = [torch.empty(size, device="meta") for size in ((width, rank), (rank, width))]
    path = SidePath(layer, "weight", [(1.0, LoRAAdapter(set(), weights), 1.0, None, None)])
    assert costs_more([path], streamed, True) == is_merged
    assert costs_more([path], streamed, False) == (
        is_merged or (form.itemsize > 1 and not streamed)
    )


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("way", ["on load", "directly", "by an earlier prompt's object patch"])
@pytest.mark.parametrize("card_bytes", [2**40, 1])
def test_a_model_that_fits_is_merged_if_another_pack_calls_its_layers(way, card_bytes, monkeypatch):
    monkeypatch.setattr(loading, "costs_more", costs_more)
    monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda device: card_bytes)
    stock = with_loras(WAN.load(torch.float32, states("fp8")[0]))
    attention = stock.model.diffusion_model.blocks[0].self_attn
    forward = partial(type(attention).forward, attention)

    def replace(*_):
        attention.forward = forward

    if way == "on load":
        stock.add_callback(CallbacksMP.ON_LOAD, replace)
    elif way == "directly":
        replace()
    else:
        earlier = stock.clone()
        earlier.add_object_patch("diffusion_model.blocks.0.self_attn.forward", forward)
        WAN.sample(earlier, 1)
    patched, is_merged = patch_model(stock), card_bytes > 1 and "earlier" not in way
    for _ in range(2):
        WAN.sample(patched, 1)
        assert ("7 layers: merged" in patched.get_attachment("halo").summary) == is_merged


def another_packs_load(patcher, device, *how, **more):
    """It merges, as ComfyUI-MultiGPU's does, and leaves a layer's functions as they are."""
    model = patcher.model
    if model.current_weight_patches_uuid != patcher.patches_uuid:
        patcher.unpatch_model(patcher.offload_device, True)
        for key in patcher.patches:
            patcher.patch_weight_to_device(key, device_to=device)
    model.current_weight_patches_uuid = patcher.patches_uuid


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("case", ["afterwards", "between steps", "with no id"])
def test_it_acts_once_under_another_packs_loader(case, monkeypatch):
    def load(patcher, *args, **kwargs):
        another_packs_load(patcher, *args, **kwargs)
        if case == "with no id":
            patcher.model.current_weight_patches_uuid = None

    plain, want = WAN.sample(stock := WAN.load()), WAN.sample(with_loras(WAN.load()))
    monkeypatch.setattr(type(stock), "partially_load", load)
    patched = patch_model(theirs := with_loras(stock))
    reload = lambda *step: comfy.model_management.load_models_gpu([patched])  # noqa: E731
    got = WAN.sample(patched, callback=reload if case == "between steps" else None)
    assert error(got, want) < 1e-5
    assert ("another pack loads" in patched.get_attachment("halo").summary) == (
        case == "with no id"
    )
    assert torch.equal(WAN.sample(stock), plain) and torch.equal(WAN.sample(theirs), want)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("strength", [1.0, 0.3])
def test_a_sampling_within_a_sampling_gives_what_it_does_on_stock(strength):
    def results(base):
        outer, found = with_loras(base), []
        inner = outer if strength == 1 else with_loras(base, strength=strength)

        def between_steps(*step):
            found.append(WAN.sample(inner, 1))
            outer.pre_run()

        last = WAN.sample(outer, callback=between_steps)
        return torch.stack([*found, last])

    assert error(results(patch_model(WAN.load())), results(WAN.load())) < 1e-5


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("strength", [0.3, None])
def test_layers_that_a_vae_has_pushed_out_forget_the_last_lora(strength, monkeypatch):
    kind = type(WAN.load())
    load = kind.partially_load

    def second_sampling(base):
        WAN.sample(first := with_loras(base), 1)
        comfy.model_management.current_loaded_models[0].model_unload(first.loaded_size() // 2)
        with monkeypatch.context() as full:
            full.setattr(kind, "partially_load", lambda x, to, *_, **__: load(x, to, 0.1))
            return WAN.sample(with_loras(base, strength=strength) if strength else base, 1)

    assert error(second_sampling(patch_model(WAN.load())), second_sampling(WAN.load())) < 1e-5


@pytest.mark.usefixtures("on_cpu")
def test_a_prompt_gives_the_same_bits_whatever_ran_before(monkeypatch):
    """The model is offloaded, has a patched bias, and has a callback within its blocks."""
    patched = with_loras(patch_model(WAN.load(torch.bfloat16, states("fp8")[0]), precision="full"))
    patched.set_model_attn2_patch(lambda given: given["x"])
    load = type(patched).partially_load
    monkeypatch.setattr(type(patched), "partially_load", lambda x, to, *_, **__: load(x, to, 0.1))
    first = WAN.sample(patched, 1)
    assert torch.equal(WAN.sample(patched, 1), first)
    assert patched.get_attachment("halo").loras == ["LoRAs on 7 layers: as a side path of the GEMM"]
