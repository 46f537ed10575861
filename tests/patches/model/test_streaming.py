"""Wherever a block's weights and factors come from, the result has the same bits.

On a CPU, comfy-aimdo's library is a stand-in. On a GPU it is real, in a process of its own.
"""

import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import comfy.memory_management
import comfy.model_management as management
import comfy.sd
import dynamic_vram
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy.utils import load_torch_file
from halo_support import full_size, paging, streamed_wan
from halo_support.diffusion import worst_token
from halo_support.streamed_wan import (
    ON_GPU,
    WAN,
    held_in,
    in_ram,
    keep,
    layers,
    paged_only,
    patch_model,
    sample,
    unpaged_only,
    with_lora,
    with_room,
)
from halo_support.zoo import MODELS

from comfy_halo.patches.compare import Sampler, compare_model
from comfy_halo.patches.model import lender, loading
from comfy_halo.patches.model.supply import PREFETCH, bus, files, mirrors, orders, supply

paged, _side_paths = streamed_wan.paged, streamed_wan.side_paths
pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.mark.gpu
@unpaged_only
def test_all_this_holds_under_the_real_dynamic_vram():
    tests = __file__, Path(__file__).with_name("test_setup.py")
    subprocess.run([sys.executable, dynamic_vram.__file__, "-q", *tests], check=True)


@pytest.fixture
def bindings(monkeypatch):
    """By block, the binding of each call."""
    found, inner = defaultdict(list), lender.Lender.tensor

    def tensor(self, *args):
        own = found[self._modules[0]]
        if not own or own[-1][0] is not self:
            own.append((self, self.binding))
        return inner(self, *args)

    monkeypatch.setattr(lender.Lender, "tensor", tensor)
    return lambda: [[binding for _, binding in own] for own in found.values()]


@pytest.fixture
def reads(monkeypatch):
    """The bytes of each read that is not from a pin."""
    sizes, inner = [], bus.Bus.read

    def read(self, tensors, target):
        if tensors[0].dim() == 2 and tensors[-1].dim() == 1:  # a linear layer's weight and bias
            sizes.append(len(target))
        inner(self, tensors, target)

    monkeypatch.setattr(bus.Bus, "read", read)
    return sizes


@paged_only
@pytest.mark.parametrize("form", [None, "convrot", "fp8", "plain fp8"])
def test_paged_weights_give_the_same_bits_wherever_they_lie(paged, form, bindings):
    stock = with_lora(paged(form))
    patched = patch_model(stock)
    streamed = sample(with_room(patched, 0.5))
    assert all(own[0] and len(set(own[1:])) == 1 for own in bindings())
    assert torch.equal(sample(patched), streamed)
    assert torch.equal(sample(with_room(patched, 0)), streamed)
    # Stock, which uses the pins that Halo has filled, is right only if it is on a GPU.
    theirs = with_room(stock, 0.5) if ON_GPU else with_lora(in_ram(form))
    assert worst_token(streamed, sample(theirs), 1) < (0.25 if form else 0.05)


@paged_only
@pytest.mark.parametrize(("form", "names"), [("fp8", ["bias"]), (None, ["weight", "bias"])])
def test_a_file_in_another_dtype_is_cast_alike_wherever_it_lies(paged, form, names, monkeypatch):
    uncast = sample(patch_model(paged(form)))
    management.unload_all_models()
    # On a CPU the block's own ops, which a plan is checked against, do not make this cast.
    dtype = torch.float8_e4m3fn if ON_GPU else torch.float16
    patched = patch_model(held_in(paged(form), dtype, names))
    monkeypatch.setattr(lender, "loan_for", mock.Mock(side_effect=AssertionError))
    streamed = sample(with_room(patched, 0))
    assert torch.equal(sample(patched), streamed)
    assert 0 < worst_token(streamed, uncast, 1) < 0.25


@paged_only
def test_factors_are_read_from_their_file(paged, tmp_path):
    plain, path = patch_model(paged()), tmp_path / "lora.safetensors"
    patched = with_lora(plain)
    patched.patches = {key: x for key, x in patched.patches.items() if key.endswith("weight")}
    factors = {
        f"{key.removesuffix('weight')}lora_{side}.weight": tensor
        for key, (patch,) in patched.patches.items()
        for side, tensor in zip(("up", "down"), patch[1].weights, strict=False)
    }
    full_size.write(factors, path)
    read = comfy.sd.load_lora_for_models(plain, None, load_torch_file(str(path)), 1.0, 0)[0]
    assert torch.equal(sample(read), sample(patched))


@paged_only
def test_what_streams_is_pinned_once_and_in_comfyuis_pins(paged, reads):
    patched, before = with_room(patch_model(paged()), 0.5), management.TOTAL_PINNED_MEMORY
    sample(patched)
    own = layers(patched).values()
    resident = [each for each in own if each._v_signature is not None]
    assert len(reads) <= len(resident) < len(own)
    assert all([*each._pins] == ["weights"] for each in own if each not in resident)
    assert management.TOTAL_PINNED_MEMORY - before == patched.pinned_memory_size() > 0
    patched.partially_unload_ram(1e32)
    assert before == management.TOTAL_PINNED_MEMORY


@paged_only
@pytest.mark.parametrize("share", [0, 0.3])
def test_what_ram_cannot_hold_is_read_on_every_step(paged, reads, monkeypatch, share):
    patched = with_room(patch_model(with_lora(paged())), 0)
    size = management.module_size(patched.model.diffusion_model.blocks)
    most = management.TOTAL_PINNED_MEMORY + share * size
    with monkeypatch.context() as short:
        fits = lambda size, **how: management.TOTAL_PINNED_MEMORY + size <= most  # noqa: E731
        short.setattr(management, "ensure_pin_budget", fits)
        got = sample(patched)
    assert most >= management.TOTAL_PINNED_MEMORY and sum(reads) > 1.5 * size
    assert torch.equal(sample(patched), got)


@paged_only
def test_pages_and_pins_may_be_evicted_between_steps(paged, bindings):
    patched = patch_model(with_lora(paged()))

    def evict(step, *rest):
        keep(patched, 0.6 - 0.3 * step)
        patched.partially_unload_ram(1e32)

    got = sample(patched, callback=evict)
    assert all(own[0] != own[2] for own in bindings())
    assert torch.equal(sample(patched), got)


@paged_only
def test_the_first_two_blocks_cross_the_bus_before_their_call(paged, monkeypatch):
    patched, events = with_room(patch_model(with_lora(paged())), 0), []
    with mock.patch.object(bus.Bus, "send_ahead"):
        want = sample(patched)
    for name, mark in (("take", "b"), ("end_copies", "c")):
        kind = bus.Bus if name == "take" else bus.Slot
        inner = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, f=inner, m=mark: events.append(m) or f(*a))
    assert torch.equal(sample(patched, callback=lambda *_: events.append(" ")), want)
    # A block is called, or its copies start.
    assert "".join(events) == "bcbcbcc cbbbcc cbbbcc "


@paged_only
def test_streamed_blocks_replay_from_graphs_while_pages_go(paged, request):
    patched = with_room(patch_model(with_lora(paged("fp8"))), 0.6)
    with mock.patch("comfy_halo.patches.model.capture.graphs._MOST_BINDINGS", 0):
        want = WAN.sample(patched, 5)
    replayed = request.getfixturevalue("graphs_everywhere")
    got = WAN.sample(patched, 5, callback=lambda step, *_: step == 2 and keep(patched, 0.2))
    assert torch.equal(got, want) and len(replayed) >= 9


@paged_only
def test_a_comparison_leaves_stock_its_lora_and_its_bits(paged):
    stock = with_lora(paged("fp8"))
    # On Hopper, torch gives a process's first attention call to cuDNN, whatever was asked for.
    _, before = sample(stock), sample(stock)
    text, latent = torch.ones(1, *WAN.prompt), torch.zeros(1, *WAN.latent)
    comparison, _ = compare_model(stock, Sampler([[text, {}]], {"samples": latent}, steps=2))
    assert "as a side path" in comparison.rows[-1].summary
    assert torch.equal(sample(stock), before)
    assert all(each.weight_lowvram_function for each in layers(stock).values())
    # Stock on a CPU reads no page, and must not find Halo's, which lack the LoRA, still valid.
    assert ON_GPU or not any(each._v_signature for each in layers(stock).values())


@paged_only
def test_another_lora_reloads_only_the_weights_that_something_is_merged_into(paged, reads):
    plain = patch_model(paged(None))
    base, name = sample(plain), "diffusion_model.blocks.1.ffn.0"
    reads.clear()
    first, second = (sample(with_lora(plain, strength)) for strength in (1, -0.5))
    assert not torch.equal(first, second) and torch.equal(sample(plain), base) and not reads

    merged = with_lora(plain)
    merged.add_patches({f"{name}.weight": (torch.ones(layers(plain)[name].weight.shape) / 999,)})
    kept = {key: each._v_signature for key, each in layers(plain).items()}
    for patcher in (merged, plain):
        result = sample(patcher)
        assert [k for k, x in layers(plain).items() if x._v_signature is not kept[k]] == [name]
    assert torch.equal(result, base)


@paged_only
def test_every_block_streams_about_as_much_of_a_model_that_does_not_fit(paged, monkeypatch):
    def streamed():
        blocks = patched.model.diffusion_model.blocks
        return [sum(vars(x).get("_v_signature", 1) is None for x in b.modules()) for b in blocks]

    patched = with_room(patch_model(paged()), 0.75)
    want, uneven = sample(patched), streamed()
    monkeypatch.setattr(loading.vram, "for_weights", lambda device: 0)
    assert torch.equal(sample(patched), want)
    assert max(streamed()) - min(streamed()) <= 1 < max(uneven) - min(uneven)


@paged_only
def test_factors_that_have_no_room_stream_too(paged, monkeypatch):
    patched, before = patch_model(with_lora(paged())), management.TOTAL_PINNED_MEMORY
    want = sample(patched)
    monkeypatch.setattr(loading, "_FACTOR_SHARE", 0)
    assert torch.equal(sample(patched), want)
    assert torch.equal(sample(with_room(patched, 0.5)), want)
    assert management.TOTAL_PINNED_MEMORY - before == patched.pinned_memory_size()


@unpaged_only
def test_factors_that_fit_neither_vram_nor_ram_still_act(monkeypatch):
    stock = with_lora(in_ram(None))
    monkeypatch.setattr(loading, "_FACTOR_SHARE", 0)
    monkeypatch.setattr(management, "ensure_pin_budget", lambda size, **how: False)
    got = sample(patched := patch_model(stock))
    assert "30 layers: merged on every call" in patched.get_attachment("halo").summary
    assert worst_token(got, sample(stock), 1) < (ON_GPU * 0.05 or 1e-4)


@paged_only
@pytest.mark.plants_failure
def test_a_pin_that_could_not_be_filled_is_dropped(paged, monkeypatch):
    patched = patch_model(paged())
    want, inner = sample(patched), files.Reader.gather
    errors = [None, None, *[OSError("the file is gone")] * 2]  # ahead, and then when it is needed

    def gather(*args):
        if errors and (error := errors.pop(0)):
            raise error
        inner(*args)

    monkeypatch.setattr(files.Reader, "gather", gather)
    streamed = with_room(patched, 0)
    WAN.sample(streamed, 1)
    assert "the file is gone" in patched.get_attachment("halo").summary
    WAN.sample(streamed, 1)
    assert torch.equal(sample(streamed), want)


@unpaged_only
@pytest.mark.parametrize("form", [None, "convrot", "fp8", "plain fp8"])
def test_offloaded_weights_give_the_same_bits(form, bindings, monkeypatch):
    patched = patch_model(with_lora(in_ram(form)))
    want = sample(patched)
    management.unload_all_models()
    if ON_GPU:
        monkeypatch.setattr(management, "vram_state", management.VRAMState.NO_VRAM)
    else:
        monkeypatch.setattr(orders, "is_on", lambda x, device: x is None or x.numel() == 1)
    monkeypatch.setattr(lender, "loan_for", mock.Mock(side_effect=AssertionError))
    assert torch.equal(sample(patched), want)
    assert all(own[3] != own[0] and len(set(own[4:])) == 1 for own in bindings())


def test_a_small_tensor_in_ram_is_copied_once_for_each_value():
    kept = mirrors.Mirrors(torch.device("cuda" if ON_GPU else "cpu", 0))
    norm, large = torch.nn.LayerNorm(8, dtype=torch.bfloat16), torch.nn.Linear(512, 512)
    first = kept.of(norm, "weight")
    assert first is kept.of(norm, "weight") is not norm.weight
    norm.weight.data[3] = 2
    assert kept.of(norm, "weight").tolist() == [1, 1, 1, 2, 1, 1, 1, 1]
    assert kept.of(large, "weight") is large.weight


@unpaged_only
def test_a_table_that_is_rewritten_between_steps_is_read_anew(monkeypatch):
    def sampled(patcher):
        table = patcher.model.diffusion_model.blocks[1].modulation
        result = WAN.sample(patcher, 4, callback=lambda *step: table.data.neg_())
        management.unload_all_models()
        return result

    want = sampled(in_ram(None))
    if ON_GPU:
        monkeypatch.setattr(management, "vram_state", management.VRAMState.NO_VRAM)
    else:  # a device that does not equal the table's
        monkeypatch.setattr(supply, "Mirrors", lambda _: mirrors.Mirrors(torch.device("cpu", 0)))
    assert worst_token(sampled(patch_model(in_ram(None))), want, 1) < (ON_GPU * 0.05 or 1e-4)


@unpaged_only
def test_a_lora_acts_once_on_a_layer_that_is_offloaded_between_steps():
    stock = with_lora(in_ram(None))
    want, patched = sample(stock), patch_model(stock)

    def offload(*step):
        patched.partially_unload(patched.offload_device, patched.model_size() // 2)

    assert worst_token(WAN.sample(patched, 3, callback=offload), want, 1) < (ON_GPU * 0.05 or 1e-4)
    assert worst_token(sample(patched), want, 1) < (ON_GPU * 0.05 or 1e-4)


@unpaged_only
def test_another_lora_leaves_a_model_loaded(monkeypatch):
    plain = patch_model(in_ram("convrot"))
    want = sample(with_lora(plain, -0.5))
    management.unload_all_models()
    base = sample(plain)
    with mock.patch.object(type(plain), "load", side_effect=AssertionError):
        assert not torch.equal(sample(with_lora(plain)), want)
        assert torch.equal(sample(with_lora(plain, -0.5)), want)
        assert torch.equal(sample(plain), base)


@unpaged_only
def test_offloaded_weights_are_pinned_again_for_another_lora(monkeypatch):
    pinned, plain = set(), patch_model(in_ram("convrot"))
    load = type(plain).partially_load
    little = plain.model_size() // 8
    monkeypatch.setattr(type(plain), "partially_load", lambda x, to, *_, **__: load(x, to, little))
    monkeypatch.setattr(management, "pin_memory", lambda x: not pinned.add(id(x)))
    monkeypatch.setattr(management, "unpin_memory", lambda x: pinned.discard(id(x)))
    for strength in (1, 0.5):
        sample(patched := with_lora(plain, strength))
        offloaded = [x for x in layers(plain).values() if hasattr(x, "prev_comfy_cast_weights")]
        assert offloaded and all(id(each.weight) in pinned for each in offloaded)
        patched.unpin_all_weights()  # as freeing it does


def test_a_models_own_prefetching_is_off_only_while_its_blocks_are_fused(on_cpu, monkeypatch):
    ltx, seen = MODELS["ltx23"], []
    patched = patch_model(ltx.load())
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    monkeypatch.setattr("comfy_aimdo.model_vbar.vbars_analyze", lambda device: 0)
    queue = lambda blocks, device, options: seen.append(options[PREFETCH])  # noqa: E731
    monkeypatch.setattr("comfy.model_prefetch.make_prefetch_queue", queue)

    def as_if_dynamic(executor, *args, **kwargs):
        args[5][PREFETCH] = True
        return executor(*args, **kwargs)

    patched.add_wrapper(WrappersMP.DIFFUSION_MODEL, as_if_dynamic)
    ltx.sample(patched, 1)
    block = patched.model.diffusion_model.transformer_blocks[0]
    block.forward = lambda *args, **kwargs: type(block).forward(block, *args, **kwargs)
    ltx.sample(patched, 1)
    assert seen == [False, True]


@paged_only
@pytest.mark.parametrize("share", [0, 0.4])
def test_a_layer_that_runs_its_own_code_is_right_beside_streamed_ones(share, tmp_path, monkeypatch):
    """H3's AdaLN is such a layer. A plan's check has ComfyUI transfer the streamed ones too."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 16} if ON_GPU else {}
    model = replace(MODELS["h3"], config=MODELS["h3"].config | sizes)
    values = {
        name: x.bfloat16() if x.is_floating_point() else x for name, x in model.state().items()
    }
    want = model.sample(patch_model(model.load(torch.bfloat16, values)), 3)
    if ON_GPU:
        full_size.write(values, tmp_path / "model.safetensors")
        with model.recognised():
            stock = comfy.sd.load_diffusion_model(str(tmp_path / "model.safetensors"))
    else:
        stock = paging.paged(model.load(torch.bfloat16, values), monkeypatch)
        paging.lend_as_on_a_gpu(monkeypatch)
        monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    got = model.sample(patched := with_room(patch_model(stock), share), 3)
    management.unload_all_models()
    assert "blocks: fused, each with 1 layer on" in patched.get_attachment("halo").summary
    assert worst_token(got, want, 1) < (0.02 if ON_GPU else 1e-6)
