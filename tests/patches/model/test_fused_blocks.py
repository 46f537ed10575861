"""Fused blocks against ComfyUI's own, and what happens when another node acts on one."""

from functools import partial

import comfy.ldm.wan.model as wan
import comfy.model_management
import comfy.ops
import pytest
import torch
from halo_support.blocks import BLOCKS, WIDTH, Case, error, summary
from halo_support.diffusion import FORMS, applied
from torch import nn

from comfy_halo.patches import patch_model
from comfy_halo.patches.model import attention, forwards
from comfy_halo.patches.model.attention import SLOT
from comfy_halo.patches.model.blocks import forward, lender, steps

pytestmark = pytest.mark.no_emulation


@pytest.fixture(autouse=True)
def small_tiles(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(steps, "TILE", 64)


@pytest.mark.parametrize("form", [None, "convrot", "fp8"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_as_close_to_fp32_as_stock(device, name, form, poisoned_arena, monkeypatch):
    exact, case = Case(name, None, device, torch.float32).run(), Case(name, form, device)
    stock = error(case.run(), exact)
    for mode, tile in (("exact", 64), ("exact", 4608), ("unchanged", 64)):
        monkeypatch.setattr(steps, "TILE", tile)
        patched = patch_model(case.patcher, attention=mode)
        assert error(case.run(patched), exact) <= 1.05 * stock + 1e-5
        assert "block: fused" in summary(patched) and "stock" not in summary(patched)
        assert ("exact on" in summary(patched)) == (mode == "exact") or name.endswith("edit")


@pytest.mark.parametrize("form", [None, "fp8"])
@pytest.mark.parametrize("name", ["wan", "h3"])
def test_converting_to_int8_adds_less_error_than_fp8(device, name, form, monkeypatch):
    monkeypatch.setattr(lender, "CONVERTED_TOKENS", 100)
    monkeypatch.setattr(forward, "_CONVERTED_CHANNELS", WIDTH)
    exact, case = Case(name, None, device, torch.float32).run(), Case(name, form, device)
    patched = patch_model(case.patcher, convert_to_int8=True)
    assert 1e-3 < error(case.run(patched), exact) <= error(Case(name, "fp8", device).run(), exact)
    # The text's keys and values have too few tokens.
    assert f"{8 if name == 'wan' else 4} layers converted to int8" in summary(patched)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "torch")
    return partial(Case, device=torch.device("cpu"))


def test_converting_skips_layers_that_are_small_or_marked(on_cpu, monkeypatch):
    monkeypatch.setattr(lender, "CONVERTED_TOKENS", 100)
    marked = FORMS["fp8"] | {"full_precision_matrix_mult": True}
    for form, least in ((None, 2 * WIDTH), (marked, WIDTH)):
        monkeypatch.setattr(forward, "_CONVERTED_CHANNELS", least)
        case = on_cpu("wan", form)
        patched = patch_model(case.patcher, convert_to_int8=True)
        assert error(case.run(patched), case.run()) < 1e-5
        assert "block: fused\n" in summary(patched)


def _object_patch(key, value):
    return lambda patcher, monkeypatch: patcher.add_object_patch(f"diffusion_model.{key}", value)


def _hook(patcher, monkeypatch):
    hooks = patcher.model.diffusion_model.self_attn._forward_hooks
    monkeypatch.setitem(hooks, -1, lambda module, arguments, y: -y)


#: What another node does, and a word of the reason that the report then gives.
CHANGES = {
    "a layer's forward": (_object_patch("self_attn.v.forward", torch.neg), "replaced the code"),
    "an activation": (_object_patch("ffn.1", nn.Identity()), "something other"),
    "a norm": (_object_patch("norm2", nn.Tanh()), "something other"),
    "a hook": (_hook, "hooked self_attn"),
    "a patch": (lambda patcher, _: patcher.set_model_attn2_patch(lambda d: -d["x"]), "attn2_patch"),
    "a class": (
        lambda _, change: change.setattr(
            wan.WanT2VCrossAttention, "forward", lambda _, x, *a, **k: x
        ),
        "replaced the code",
    ),
    "a function": (
        lambda _, change: change.setattr(wan, "apply_rope1", lambda x, table: x),
        "something other",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_later_node_does_to_a_block_still_acts(on_cpu, change):
    case, (act, reason) = on_cpu("wan", None), CHANGES[change]
    halo = patch_model(case.patcher)
    plain, theirs, ours = case.run(halo), case.patcher.clone(), halo.clone()
    with pytest.MonkeyPatch.context() as monkeypatch:
        for patcher in (theirs, ours):
            act(patcher, monkeypatch)
        stock = case.run(theirs)
        assert error(case.run(ours), stock) < 1e-5
    # From 0.33 ComfyUI's feed-forward ignores its activation's module.
    assert error(plain, stock) > 0.01 or change == "an activation"
    assert "layer by layer, because" in summary(ours) and reason in summary(ours)
    assert torch.equal(case.run(halo), plain) and "block: fused" in summary(halo)


def test_an_earlier_nodes_patch_keeps_a_block_from_being_fused(on_cpu):
    case = on_cpu("wan", "int8")
    case.patcher.add_object_patch("diffusion_model.self_attn.v.forward", torch.neg)
    patched = patch_model(case.patcher)
    assert "another node replaces the block, or a part" in summary(patched)
    assert error(case.run(patched), case.run()) < 0.02


def test_another_nodes_attention_gets_the_calls_that_stock_would_make(on_cpu):
    def calls(patcher):
        seen = []

        def override(function, q, k, v, *arguments, **keywords):
            seen.append((q, k, v))
            return -function(q, k, v, *arguments, **keywords)

        patcher.model_options["transformer_options"][SLOT] = override
        return case.run(patcher), seen

    case = on_cpu("h3", None)
    patched = patch_model(case.patcher)
    (ours, our_calls), (stock, stock_calls) = calls(patched), calls(case.patcher)
    torch.testing.assert_close((ours, our_calls), (stock, stock_calls), atol=1e-4, rtol=1e-4)
    assert "block: fused" in summary(patched) and "another node has chosen" in summary(patched)


def test_an_input_that_others_may_hold_is_left_alone(on_cpu):
    case = on_cpu("wan", None)
    x = case.inputs()["x"]
    case.run(patch_model(case.patcher), x=x)
    assert torch.equal(x, case.inputs()["x"])


def test_a_lora_on_an_offloaded_layer_acts_in_a_fused_block(on_cpu):
    case = on_cpu("wan", "convrot")
    plain, patched = case.run(), patch_model(case.patcher)
    case.block.ffn[2].weight_function = [torch.neg]
    assert error(case.run(patched), case.run()) < 0.02 < 0.1 < error(plain, case.run())
    assert "1 layer: stock, because ComfyUI patches" in summary(patched)
    assert "block: fused" in summary(patched)


@pytest.mark.parametrize(
    ("form", "options", "reason"),
    [
        ({"format": "float8_e5m2"}, {}, "format float8_e5m2"),
        (None, {"tile_feed_forward": False}, "tile_feed_forward is off"),
    ],
)
def test_a_block_that_is_not_fused_says_why(on_cpu, form, options, reason):
    patched = patch_model(on_cpu("wan", form).patcher, **options)
    assert reason in patched.get_attachment("halo").blocks["diffusion_model"].reason
    assert not patched.object_patches


def test_what_stock_does_faster_is_left_to_it(on_cpu, monkeypatch):
    monkeypatch.setattr(forwards, "_LARGE_WEIGHT", 0)
    monkeypatch.setattr(forwards, "is_timed", lambda device: True)
    monkeypatch.setattr(forwards, "time_ratio", lambda *question: 1.2)
    monkeypatch.setenv("HALO_STRICT", "1")
    case = on_cpu("wan", "int8")
    patched = patch_model(case.patcher)
    assert torch.equal(case.run(patched), case.run())
    patched.cleanup()
    assert summary(patched).count("because ComfyUI's own code is faster") == 2


@pytest.mark.parametrize("ratio", [0.5, 1.1])
@pytest.mark.parametrize("name", ["h3", "ltx", "flux-double"])
def test_timing_a_block_spoils_nothing_and_decides_its_path(on_cpu, name, ratio, monkeypatch):
    def time_ratio(question, device, ours, theirs, if_cpu_bound):
        ours(), theirs()
        return ratio

    case = on_cpu(name, "int8")
    patched = patch_model(case.patcher, attention="unchanged")
    expected = case.run(patched if ratio < 1 else None)
    monkeypatch.setattr(forward, "is_timed", lambda device: True)
    monkeypatch.setattr(forward, "time_ratio", time_ratio)
    assert torch.equal(case.run(patched), expected)
    assert ("block: fused" in summary(patched)) == (ratio < 1)


@pytest.mark.parametrize("name", ["qwen-image", "ltx"])
def test_a_block_that_is_left_to_stock_has_stocks_attention(on_cpu, name, monkeypatch):
    calls, exact = [], attention._exact

    def time_ratio(question, device, ours, theirs, if_cpu_bound):
        theirs()
        assert not calls
        ours()
        assert calls
        calls.clear()
        return 1.1

    monkeypatch.setattr(attention, "_exact", lambda *given: calls.append(given) or exact(*given))
    monkeypatch.setattr(forward, "is_timed", lambda device: True)
    monkeypatch.setattr(forward, "time_ratio", time_ratio)
    case = on_cpu(name, None)
    patched = patch_model(case.patcher)
    case.run(patched)
    assert torch.equal(case.run(patched), case.run()) and not calls
    assert "Attention: unchanged where its block is left to ComfyUI" in summary(patched)


def test_torch_compile_makes_one_graph_of_a_block(on_cpu):
    case = on_cpu("flux-single", "convrot")
    patched = patch_model(case.patcher)
    fused = case.run(patched)
    torch.compiler.reset()
    case.block = torch.compile(case.block, backend="eager", fullgraph=True)
    assert error(case.run(patched), fused) < 0.02
    assert "because torch.compile" in summary(patched) and "3 layers: Halo" in summary(patched)


def test_a_clone_around_a_reloaded_model_uses_that_models_weights(on_cpu):
    first, second = on_cpu("wan", "int8"), on_cpu("wan", "int8")
    second.block.ffn[2].bias.add_(5)
    override = second.patcher.get_clone_model_override()
    moved = patch_model(first.patcher).clone(model_override=override)
    assert error(second.run(moved), second.run()) < 0.02 and "block: fused" in summary(moved)


def test_cancel_stops_a_block(on_cpu):
    case = on_cpu("wan", None)
    patched = patch_model(case.patcher)
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        case.run(patched)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["wgmma", "mma"], indirect=True)
@pytest.mark.parametrize("name", ["wan-image", "h3", "ltx", "qwen-image", "flux-single"])
def test_int8_attention_adds_little_error_to_a_block(device, name, monkeypatch):
    monkeypatch.setattr(attention, "_INT8_KEYS", 100)
    monkeypatch.setattr(attention, "time_ratio", lambda *question: 0.5)
    case = Case(name, None, device)
    patched = patch_model(case.patcher, attention="int8")
    assert error(case.run(patched), Case(name, None, device, torch.float32).run()) < 0.015
    assert "int8 on" in summary(patched) and "block: fused" in summary(patched)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int8", "convrot", "fp8"])
def test_timing_against_stock_changes_nothing(form, monkeypatch):
    monkeypatch.delenv("HALO_BACKEND", raising=False)
    monkeypatch.setattr(forwards, "_LARGE_WEIGHT", 0)
    case = Case("wan", form, torch.device("cuda", 0))
    stock = case.run()
    case.block.to("cpu")
    for tile in (False, True):
        patched = patch_model(case.patcher, tile_feed_forward=tile)
        assert patched.object_patches["diffusion_model.ffn.0.forward"].ratio != 1
        assert error(case.run(patched), stock) < 0.05
    assert torch.equal(case.run(), stock) and not case.block.ffn[0].weight.is_cuda


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["wgmma", "mma"], indirect=True)
@pytest.mark.parametrize("form", [None, "convrot", "fp8"])
@pytest.mark.parametrize("name", ["wan", "h3"])
class TestOnGpu:
    def test_fp16_is_as_close_to_fp32_as_stock(self, device, name, form):
        exact = Case(name, None, device, torch.float32).run()
        case = Case(name, form, device, torch.float16)
        patched = patch_model(case.patcher)
        assert error(case.run(patched), exact) <= 1.05 * error(case.run(), exact)
        assert "block: fused" in summary(patched)

    def test_a_cuda_graph_captures_a_block(self, device, name, form):
        case = Case(name, form, device)
        patched, given = patch_model(case.patcher), case.inputs()
        options, x = patched.model_options["transformer_options"], given.pop("x")
        with applied(patched):
            run = partial(case.block, **given, transformer_options=options)
            run(x=x.clone())
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = run(x=x.clone())
            x.normal_()
            graph.replay()
            assert torch.equal(result, run(x=x.clone()))
        assert "block: fused" in summary(patched)

    @pytest.mark.parametrize("streams", [0, 1, 2])
    def test_offloaded_weights_give_the_same_bits(self, device, name, form, streams, monkeypatch):
        monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", streams)
        for table in ("STREAMS", "stream_counters"):
            monkeypatch.setattr(comfy.model_management, table, {})
        case = Case(name, form, device)
        patched = patch_model(case.patcher)
        resident = case.run(patched)
        case.block.to("cpu")
        assert all(torch.equal(case.run(patched), resident) for _ in range(3))
        assert "block: fused" in summary(patched)
