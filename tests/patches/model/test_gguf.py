"""GGUF files stay fused. The loader is a stand-in's, or that of `HALO_TEST_GGUF_PACK`."""

import gc
import itertools
from unittest import mock

import comfy.model_base
import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.weight_adapter import LoRAAdapter
from halo_support import gguf_files
from halo_support.diffusion import small_wan_lora, worst_token
from halo_support.zoo import MODELS

from comfy_halo.kernels_native.catalog.dequantize import GGUF_FORMATS
from comfy_halo.patches import patch_model
from comfy_halo.patches.model import lender
from comfy_halo.patches.model.operands import forms, gguf
from comfy_halo.patches.model.operands.noise import NOISE
from comfy_halo.patches.model.supply import gguf_pins, orders

WAN, ON_GPU, BF16 = MODELS["wan"], torch.cuda.is_available(), torch.bfloat16
#: Those that can be written here.
MIXED = ("Q4_K", "Q8_0", "BF16", "Q4_0", "F16", "Q5_1", "Q4_1", "Q5_0")
LAYER = "blocks.1.ffn.0"


@pytest.fixture(autouse=True)
def assigned_parameters(where_comfyui_samples, monkeypatch):
    """As under dynamic VRAM, every parameter has the pack's class, and so do hidden states."""
    load = comfy.model_base.BaseModel.load_model_weights
    monkeypatch.setattr(
        comfy.model_base.BaseModel,
        "load_model_weights",
        lambda model, state, prefix="", assign=False: load(
            model, state, prefix, assign or any(hasattr(x, "tensor_type") for x in state.values())
        ),
    )


@pytest.fixture
def loaded(tmp_path):
    """Gives a model in these formats, by turns, and the fp32 one that has the very same weights."""

    def load(formats=MIXED, model=WAN, others=()):
        state, kinds, turns = model.state(), {}, itertools.cycle(formats)
        for name, x in state.items():
            is_large = x.dim() == 2 and len(x) >= 64 and x.shape[1] % 256 == 0
            if is_large and name.endswith(".weight"):
                kinds[name] = next(turns)
        stored = {name: gguf_files.encoded(state[name], kind) for name, kind in kinds.items()}
        for name, kind, data in others:
            kinds[name], stored[name] = kind, data
        path = tmp_path / "model.gguf"
        gguf_files.write(state | {k: torch.tensor(x) for k, x in stored.items()}, kinds, path)
        stock = gguf_files.load(model, path)
        stock.model.manual_cast_dtype = BF16
        if not ON_GPU:  # a device that does not equal the one that samples
            stock.offload_device = torch.device("cpu", 0)
        values = {name: gguf_files.decoded(data, kinds[name]) for name, data in stored.items()}
        return stock, model.load(state=state | values)

    return load


def error(result, exact):
    return float((result - exact).norm() / exact.norm())


def summary(patched):
    return patched.get_attachment("halo").summary


def assert_wholly_fused(patched):
    report = patched.get_attachment("halo")
    assert report.is_wholly_fused, report.summary
    assert report.inside.fused > 0.95 * report.inside.total > 0


def with_lora(patcher, strength=0.7):
    return comfy.sd.load_lora_for_models(patcher, None, small_wan_lora(), strength, 0)[0]


def with_dora(patcher):
    generator = torch.Generator().manual_seed(0)
    up, down = (torch.randn(size, generator=generator) / 4 for size in ((512, 5), (5, 256)))
    adapter = LoRAAdapter(set(), (up, down, None, None, torch.full((512, 1), 1.5), None))
    patcher = with_lora(patcher)
    patcher.add_patches({f"diffusion_model.{LAYER}.weight": adapter})
    return patcher


@pytest.mark.no_emulation
@pytest.mark.parametrize(
    "name",
    [
        *("wan", "z_image"),
        *(pytest.param(x, marks=pytest.mark.gpu) for x in ("flux", "krea2", "ltx23", "h3")),
    ],
)
def test_a_file_of_mixed_formats_is_fused_and_as_close_to_exact_as_stock(backend, loaded, name):
    model = MODELS[name]
    stock, exact = loaded(model=model)
    # Seeded Krea 2 magnifies roundings, so one sample's error is a poor measure.
    seeds, patched = range(24 if name == "krea2" else 1), patch_model(stock)
    want, theirs, ours = (
        torch.cat([model.sample(each, 1, seed=seed) for seed in seeds])
        for each in (exact, stock, patched)
    )
    assert_wholly_fused(patched)
    assert "Halo Q4_K in 16 bits" in summary(patched)
    assert error(ours, want) <= 1.15 * error(theirs, want)
    assert worst_token(ours, want, 1) <= 1.6 * worst_token(theirs, want, 1)
    assert torch.equal(model.sample(stock, 1), theirs[:1])


@pytest.mark.no_emulation
@pytest.mark.parametrize(("converts", "tolerance"), [(False, 0.008), (True, 0.011)])
def test_a_lora_is_a_side_path(backend, loaded, monkeypatch, converts, tolerance):
    monkeypatch.setattr(forms, "CONVERTED_CHANNELS", 256)
    monkeypatch.setattr(forms, "CONVERTED_TOKENS", 20)
    stock, exact = loaded()
    plain, want = WAN.sample(exact, 1), WAN.sample(with_lora(exact), 1)
    ours = WAN.sample(patched := patch_model(with_lora(stock), convert_to_int8=converts), 1)
    assert_wholly_fused(patched)
    assert "LoRAs on 6 layers: as a side path" in summary(patched)
    assert ("Q4_K in int8" in summary(patched)) == converts
    assert error(ours, want) < tolerance < error(plain, want) / 8


@pytest.mark.parametrize("route", ["merged", "offloaded", "a hooked layer", "a block's own code"])
def test_every_route_applies_a_lora_once(loaded, route):
    stock, exact = loaded()
    patch = with_dora if route == "merged" else with_lora
    patched, block = patch_model(patch(stock)), stock.model.diffusion_model.blocks[0]
    if route == "a hooked layer":
        block.ffn[0].register_forward_hook(lambda *call: None)
    elif route == "a block's own code":
        block.forward = lambda *args, **kwargs: type(block).forward(block, *args, **kwargs)

    def after_a_step(*step):
        if route == "offloaded":
            patched.partially_unload(patched.offload_device, 1 << 40)

    got = WAN.sample(patched, callback=after_a_step)
    assert "as a side path" in summary(patched) and "failed" not in summary(patched)
    assert ("LoRAs on 1 layer: merged" in summary(patched)) == (
        route in ("merged", "a hooked layer")
    )
    assert error(got, WAN.sample(patch(exact))) < 0.01


def offload(monkeypatch):
    """Has every weight stream from now on, and returns the addresses that are pinned."""
    management, pinned = comfy.model_management, set()
    management.unload_all_models()
    if ON_GPU:
        monkeypatch.setattr(management, "vram_state", management.VRAMState.NO_VRAM)
        return management.PINNED_MEMORY
    monkeypatch.setattr(orders, "is_on", lambda x, device: x is None)
    monkeypatch.setattr(management, "pin_memory", lambda x: not pinned.add(x.data_ptr()))
    monkeypatch.setattr(management, "unpin_memory", lambda x: pinned.discard(x.data_ptr()))
    return pinned


def test_offloaded_weights_are_pinned_once_and_give_the_same_bits(loaded, monkeypatch):
    patched, management = patch_model(with_lora(loaded()[0])), comfy.model_management
    want, pinned = WAN.sample(patched, 3), offload(monkeypatch)
    monkeypatch.setattr(lender, "loan_for", mock.Mock(side_effect=AssertionError))
    before = len(pinned)
    assert torch.equal(WAN.sample(patched, 3), want)
    assert len(pinned) >= before + 10
    pins = dict(gguf_pins._pins)
    assert torch.equal(WAN.sample(patched, 3), want)
    assert dict(gguf_pins._pins) == pins
    management.unload_all_models()
    assert len(pinned) == before


def test_another_clone_takes_over_the_pins_and_copies_no_weight(loaded, monkeypatch):
    """A copy would lie in RAM beside the pinned weight until the load ends."""
    stock, _ = loaded()[0], offload(monkeypatch)
    clones = [patch_model(with_lora(stock))]
    WAN.sample(clones[0], 1)
    pins, kept = dict(gguf_pins._pins), []

    def drop_the_earlier(*step):
        clones.clear()
        gc.collect()
        kept.append(dict(gguf_pins._pins))

    WAN.sample(later := patch_model(with_lora(stock, 0.5)), 2, callback=drop_the_earlier)
    assert pins and kept == [pins, pins]
    del later
    gc.collect()
    assert not gguf_pins._pins


def test_offloaded_weights_leave_the_file_once(loaded, monkeypatch, tmp_path):
    """ComfyUI may free a LoRA's clone, and so its pins, before it loads the next."""

    def in_ram():
        weights = (gguf.plain(x) for x in stock.model.parameters() if gguf.is_its_tensor(x))
        return {x.data_ptr(): x.detach() for x in weights if x.is_cpu}

    stock, _ = loaded()[0], offload(monkeypatch)
    in_the_file = in_ram()
    WAN.sample(patch_model(with_lora(stock)), 1)
    gc.collect()
    copies = in_ram()
    assert len(copies) >= 10 and copies.keys().isdisjoint(in_the_file)
    assert not gguf_pins._pins
    WAN.sample(patch_model(with_lora(stock, 0.5)), 1)
    assert in_ram().keys() == copies.keys()


@pytest.mark.parametrize("event", ["stock samples", "the weights move", "the model is dropped"])
def test_no_pin_outlasts_its_use(loaded, monkeypatch, event):
    stock, pinned = loaded()[0], offload(monkeypatch)
    WAN.sample(patched := patch_model(stock), 1)
    addresses = {pin.address for pin in gguf_pins._pins.values()}
    assert addresses and addresses <= {*pinned}
    if event == "stock samples":
        WAN.sample(stock, 1)
    elif event == "the weights move":
        with gguf_pins.kept(patched):
            for weight in [module.weight for module in gguf_pins._pins]:
                weight.data = weight.data.as_subclass(torch.Tensor).clone()
    else:
        del stock, patched
        gc.collect()
    assert addresses.isdisjoint(pinned)


def test_each_sampling_has_its_own_loras_whatever_ran_before(loaded):
    stock, exact = loaded()
    patches = [with_lora, lambda x: with_lora(x, -0.5), lambda x: x, with_dora]
    wanted = [WAN.sample(patch(exact), 1) for patch in patches]
    for which, is_ours in ((0, 1), (1, 1), (2, 1), (0, 1), (3, 1), (1, 0), (0, 1), (2, 0), (2, 1)):
        model = patches[which](patch_model(stock) if is_ours else stock)
        assert error(WAN.sample(model, 1), wanted[which]) < 0.01, (which, is_ours)


def test_a_format_that_no_kernel_decodes_runs_the_packs_code_and_the_report_says_why(loaded):
    data = gguf_files.encoded(WAN.state()[f"{LAYER}.weight"], "TQ2_0")
    stock, exact = loaded(others=[(f"{LAYER}.weight", "TQ2_0", data)])
    got = WAN.sample(patched := patch_model(with_lora(stock)), 1)
    path = patched.get_attachment("halo").paths[f"diffusion_model.{LAYER}"]
    assert path == "stock, because TQ2_0 is not a format that Halo decodes"
    assert "fused, each with 1 layer on ComfyUI's own code" in summary(patched)
    assert error(got, WAN.sample(with_lora(exact), 1)) < 0.01


@pytest.mark.plants_failure
def test_a_malformed_tensor_is_left_to_the_packs_code_which_refuses_it(loaded):
    stock, _ = loaded(["Q8_0"])
    weight = stock.model.diffusion_model.get_submodule(LAYER).weight
    weight.data = weight.data[:, :-3].contiguous()
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        WAN.sample(stock, 1)
    patched = patch_model(stock)
    assert "a Q8_0 weight of 512x256 needs (512, 272) bytes of data" in summary(patched)
    with pytest.raises(theirs.type):
        WAN.sample(patched, 1)


def test_a_third_packs_change_to_its_layers_is_run(loaded, monkeypatch):
    stock, _ = loaded(["Q8_0"])
    kind = type(stock.model.diffusion_model.get_submodule(LAYER)).__bases__[0]
    patched, get_weight = patch_model(stock), kind.get_weight
    before = WAN.sample(patched, 1)
    monkeypatch.setattr(kind, "get_weight", lambda *given: get_weight(*given) * 1.05)
    want = WAN.sample(stock, 1)
    assert error(WAN.sample(patched, 1), want) < 0.01 < error(before, want) / 2
    assert "of test_gguf" in summary(patched)


@pytest.mark.parametrize("kind", [each for each in MIXED if each in GGUF_FORMATS])
def test_a_formats_noise_is_a_little_less_than_its_error(kind):
    weight = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))
    found = error(gguf_files.decoded(gguf_files.encoded(weight, kind), kind), weight)
    assert NOISE[kind] < found < 1.25 * NOISE[kind]
    assert NOISE.keys() >= GGUF_FORMATS.keys()


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_bf16_layer_outside_the_blocks_is_not_widened(loaded, has_lora):
    stock, name = loaded(("BF16",))[0], "diffusion_model.time_projection.1"
    if has_lora:
        stock.add_patches({f"{name}.weight": (torch.full((6 * 256, 256), 0.01),)})
    results = []
    stock.get_model_object(name).register_forward_hook(lambda *call: results.append(call[2]))
    WAN.sample(stock, 1), WAN.sample(patched := patch_model(stock), 1)
    path = patched.get_attachment("halo").paths[name]
    assert (path == "Halo BF16 in 16 bits, read where it lies") != has_lora, path
    assert torch.equal(*results)
