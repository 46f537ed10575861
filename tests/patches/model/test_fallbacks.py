"""Whatever Halo cannot take, or fails at, ComfyUI's own code finishes, and the report says why."""

import contextlib
from functools import partial
from unittest import mock

import comfy.ldm.wan.model
import comfy.model_management
import comfy.model_prefetch
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from halo_support.diffusion import FORMS, quantized_state, worst_token
from halo_support.zoo import MODELS
from torch import nn

from comfy_halo.engine.blocks import lower
from comfy_halo.kernels_native.tokens import TokenOps
from comfy_halo.patches import patch_model
from comfy_halo.patches.model import patch, sampling
from comfy_halo.patches.model.capture import captures, replay, runners
from comfy_halo.patches.model.precision import timings
from comfy_halo.patches.records import StrictError

pytestmark = pytest.mark.usefixtures("on_cpu")
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory")
WAN = MODELS["wan"]


def summary(patcher):
    return patcher.get_attachment("halo").summary


def quantized(config):
    return WAN.load(state=quantized_state(WAN.state(), config, "blocks."))


def failing(function, after, error, mended=()):
    calls = iter(range(10**6))

    def fail(*args, **kwargs):
        if next(calls) >= after and not mended:
            raise error
        return function(*args, **kwargs)

    return fail


@pytest.mark.plants_failure
@pytest.mark.parametrize("name", ["wan", "h3"])  # H3's blocks write their input
@pytest.mark.parametrize(
    ("error", "reason"), [(OUT_OF_MEMORY, "memory ran out"), (KeyError("a bug"), "Halo failed")]
)
def test_stock_finishes_a_sampling_in_which_a_block_fails_halfway(name, error, reason, monkeypatch):
    model = MODELS[name]
    stock = model.load()
    want, patched, mended = model.sample(stock), patch_model(stock), []
    with monkeypatch.context() as broken:
        broken.setattr(TokenOps, "activate", failing(TokenOps.activate, 2, error, mended))
        assert worst_token(model.sample(patched), want, 1) < 1e-4
        assert f"not fused as a whole, because {reason}" in summary(patched)
        broken.setenv("HALO_STRICT", "1")
        with pytest.raises(StrictError, match=reason):
            model.sample(patched)
    mended.append(True)
    assert worst_token(model.sample(patched), want, 1) < 1e-4
    assert "not fused" not in summary(patched)


@pytest.mark.plants_failure
def test_stock_runs_a_sampling_that_halo_fails_to_begin(monkeypatch):
    stock = WAN.load()
    monkeypatch.setattr(patch, "Sampling", mock.Mock(side_effect=KeyError("a bug")))
    patched = patch_model(stock)
    assert torch.equal(WAN.sample(patched), WAN.sample(stock))
    assert patch.Sampling.call_count == 1 and "Halo failed" in summary(patched)


@pytest.mark.plants_failure
def test_the_allocation_graph_is_paused_for_a_check_and_given_up_before_tensors_are(monkeypatch):
    """Later ComfyUI's graph fails if the call's tensors are freed before it is aborted."""
    events, model = [], MODELS["h3"]

    class Allocation:
        def __del__(self):
            events.append("freed")

    @contextlib.contextmanager
    def pause():
        events.append("paused")
        yield
        events.append("resumed")

    def allocating(executor, *args, **kwargs):
        held = Allocation()  # noqa: F841
        return executor(*args, **kwargs)

    prefetch, disagrees = comfy.model_prefetch, runners.disagrees
    monkeypatch.setattr(prefetch, "pause_malloc_graph", pause, raising=False)
    monkeypatch.setattr(prefetch, "cleanup_prefetch_queues", lambda: events.append("aborted"))
    monkeypatch.setattr(
        runners, "disagrees", lambda *given: events.append("checked") or disagrees(*given)
    )
    monkeypatch.setattr(TokenOps, "activate", failing(TokenOps.activate, 1, torch.OutOfMemoryError))
    (patched := patch_model(model.load())).add_wrapper(WrappersMP.DIFFUSION_MODEL, allocating)
    model.sample(patched, steps=1)
    assert events[-6:] == ["paused", "checked", "resumed", "aborted", "freed", "freed"]


@pytest.mark.plants_failure
def test_a_call_that_starts_again_has_its_controlnet(monkeypatch):
    """The U-Net pops ControlNet's residuals from their lists."""
    model, seen = MODELS["sdxl"], []
    shapes = [(64, 8, 12), (64, 8, 12), (64, 4, 6), (256, 4, 6)]

    def with_control(apply, call):
        control = {"output": [torch.ones(1, *shape).cumsum(1) / 32 for shape in shapes]}
        return apply(call["input"], call["timestep"], **call["c"] | {"control": control})

    def run(runner, *given, inner=runners.Runner.run):
        if seen.count("output") == 2:
            raise OUT_OF_MEMORY
        return inner(runner, *given)

    (stock := model.load()).set_model_unet_function_wrapper(with_control)
    stock.set_model_attn2_output_patch(lambda x, options: seen.append(options["block"][0]) or x)
    want, patched = model.sample(stock), patch_model(stock)
    seen.clear(), monkeypatch.setattr(runners.Runner, "run", run)
    assert worst_token(model.sample(patched), want, 1) < 1e-4
    assert "memory ran out" in summary(patched)


@pytest.mark.parametrize("name", ["sdxl", "wan"])
def test_captures_stop_where_every_call_needs_a_new_one(name, monkeypatch):
    """SDXL's blocks read every option. Wan's attention is replaced anew for each call."""
    model, steps = MODELS[name], iter(range(10**6))

    def wrapper(executor, *args, **kwargs):
        inner = comfy.ldm.wan.model.repeat_e
        with mock.patch("comfy.ldm.wan.model.repeat_e", lambda *given: inner(*given)):
            return executor(*args, **kwargs)

    def with_progress(apply, call):
        call["c"]["transformer_options"]["progress"] = next(steps)
        return apply(call["input"], call["timestep"], **call["c"])

    (stock := model.load()).set_model_unet_function_wrapper(with_progress)
    stock.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)
    monkeypatch.setattr(replay, "Capture", capture := mock.Mock(side_effect=replay.Capture))
    counts = []
    for length in (12, 20):
        got = model.sample(patch_model(stock), steps=length)
        assert worst_token(got, model.sample(stock, steps=length), 1) < 1e-4
        counts.append(capture.call_count), capture.reset_mock()
    assert 0 < counts[1] <= counts[0]


def test_a_u_nets_blocks_share_a_capture(monkeypatch):
    monkeypatch.setattr(replay, "Capture", capture := mock.Mock(side_effect=replay.Capture))
    MODELS["sdxl"].sample(patched := patch_model(MODELS["sdxl"].load()))
    assert "4 BasicTransformerBlock blocks: fused\n" in summary(patched)
    kinds = [type(call.args[0].modules[0]).__name__ for call in capture.call_args_list]
    assert kinds.count("BasicTransformerBlock") == 1


def test_small_blocks_whose_plan_saves_few_launches_run_their_own_code(monkeypatch):
    monkeypatch.setattr(sampling, "settings", mock.Mock(backend=lambda: None))
    model, words = MODELS["sdxl"], "4 BasicTransformerBlock blocks: "
    patched = patch_model(stock := model.load())
    assert worst_token(model.sample(patched), model.sample(stock), 1) < 1e-4
    assert f"{words}not fused as a whole, because its own code is faster" in summary(patched)
    assert patched.get_attachment("halo").fused_share < 0.1
    WAN.sample(patched := patch_model(WAN.load()))
    assert "2 WanAttentionBlock blocks: fused\n" in summary(patched)

    monkeypatch.setattr(captures, "_LEAST_WORK", 1e6)
    model.sample(patched := patch_model(model.load()))
    assert f"{words}fused\n" in summary(patched)


@pytest.mark.usefixtures("graphs_everywhere")
@pytest.mark.parametrize("case", ["small", "plain fp8", "large", "quantized", "with fp16 sums"])
def test_a_lone_mlp_is_fused_only_where_the_card_gains_by_it(case, monkeypatch):
    monkeypatch.setattr(sampling, "settings", mock.Mock(backend=lambda: None))
    monkeypatch.setattr(captures, "_LEAST_WORK", 1e6 if case == "large" else 1e12)
    if case == "with fp16 sums":
        monkeypatch.setenv("HALO_FORCE_FP16_ACCUMULATE", "1")
        monkeypatch.setattr(timings, "LEAST_TOKENS", 20)
        monkeypatch.setattr(timings, "LEAST_CHANNELS", 128)
    dtype = torch.float8_e4m3fn if case == "plain fp8" else torch.bfloat16
    stock = quantized(FORMS["convrot"]) if case == "quantized" else WAN.load(dtype)
    for block in stock.model.diffusion_model.blocks:
        block.forward = partial(type(block).forward, block)
    with mock.patch.object(
        replay.Replayer, "__call__", autospec=True, side_effect=replay.Replayer.__call__
    ) as replayed:
        WAN.sample(patch_model(stock), steps=3)
    mlps = [x for x in replayed.call_args_list if isinstance(x.args[0]._module, nn.Sequential)]
    assert len(mlps) == (1 if case in ("small", "plain fp8") else 6)


def test_a_plan_runs_where_the_blocks_own_ops_have_no_room(monkeypatch):
    stock = WAN.load()
    monkeypatch.setattr(runners, "disagrees", mock.Mock(side_effect=OUT_OF_MEMORY))
    assert worst_token(WAN.sample(patched := patch_model(stock)), WAN.sample(stock), 1) < 1e-4
    assert "2 WanAttentionBlock blocks: fused\n" in summary(patched)


def test_another_packs_error_is_its_own():
    (patched := patch_model(WAN.load())).set_model_attn2_patch(lambda given: given["theirs"])
    with pytest.raises(KeyError, match="theirs"):
        WAN.sample(patched)
    assert "Halo failed" not in summary(patched)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (FORMS["int8"] | {"full_precision_matrix_mult": True}, "asks for full precision"),
        (FORMS["convrot"] | {"convrot_groupsize": 16}, "convrot_groupsize of 16"),
    ],
)
def test_a_layer_that_no_gemm_takes_runs_its_own_code_within_a_fused_block(config, reason):
    stock = quantized(config)
    assert worst_token(WAN.sample(patched := patch_model(stock)), WAN.sample(stock), 1) < 0.05
    assert reason in summary(patched) and "2 WanAttentionBlock blocks: fused" in summary(patched)
    assert "on ComfyUI's own code" in summary(patched)


def test_layers_that_stock_does_faster_are_left_to_it(monkeypatch):
    monkeypatch.setattr(patch, "_LARGE_WEIGHT", 256 * 512)
    monkeypatch.setattr(patch, "is_stock_faster", lambda *question: True)
    WAN.sample(patched := patch_model(quantized(FORMS["int8"])))
    assert "16 layers: Halo int8 on torch, in fused blocks" in summary(patched)
    assert "layers: stock, because ComfyUI's own code is faster here" in summary(patched)


def test_without_tiles_blocks_run_layer_by_layer():
    stock = quantized(FORMS["convrot"])
    patched = patch_model(patch_model(stock), tile_feed_forward=False, convert_to_int8=True)
    assert worst_token(WAN.sample(patched), WAN.sample(stock), 1) < 0.02
    assert "because tile_feed_forward is off" in summary(patched)
    assert "layers: Halo int8 on torch\n" in summary(patched)
    assert "convert_to_int8 does nothing here, because it acts only in fused" in summary(patched)


def test_without_kernels_the_model_runs_stock(monkeypatch):
    monkeypatch.delenv("HALO_BACKEND")
    stock = quantized(FORMS["int8"])
    patched = patch_model(stock)
    assert not patched.get_attachment("halo").active and "need an NVIDIA GPU" in summary(patched)
    assert torch.equal(WAN.sample(patched), WAN.sample(stock))


@pytest.mark.parametrize(("times", "path"), [(1, "Halo"), (2, "stock, because memory ran out")])
def test_a_self_test_with_no_room_is_tried_again(monkeypatch, times, path):
    answers = [OUT_OF_MEMORY] * times + [patch.select(torch.device("cpu"))]
    monkeypatch.setattr(patch, "select", mock.Mock(side_effect=answers))
    with mock.patch("comfy.model_management.free_memory") as free_memory:
        patched = patch_model(quantized(FORMS["int8"]))
    assert free_memory.call_count == 1 and f"20 layers: {path}" in summary(patched)


def test_only_a_model_is_taken():
    with pytest.raises(TypeError, match="model must be a ComfyUI MODEL"):
        patch_model(nn.Identity())


def test_a_clone_around_a_reloaded_model_uses_that_models_weights():
    first, second = WAN.load(), WAN.load(state={k: x * 1.5 for k, x in WAN.state().items()})
    WAN.sample(patched := patch_model(first))
    clone = patched.clone(model_override=second.get_clone_model_override())
    assert worst_token(WAN.sample(clone), WAN.sample(second), 1) < 1e-4


@pytest.mark.parametrize("order", ["before", "after"])
def test_torch_compile_makes_one_graph_of_a_block_with_halos_layers(order):
    from comfy_api.torch_helpers.torch_compile import set_torch_compile_wrapper

    stock, graphs = quantized(FORMS["convrot"]), []
    torch.compiler.reset()
    model = stock.clone() if order == "before" else patch_model(stock)
    keep = lambda graph, inputs: graphs.append(graph.code) or graph  # noqa: E731
    set_torch_compile_wrapper(
        model, keep, keys=["diffusion_model.blocks.1.self_attn"], fullgraph=True
    )
    model = patch_model(model) if order == "before" else model
    assert worst_token(WAN.sample(model), WAN.sample(stock), 1) < 0.02
    assert len(graphs) == 1 and graphs[0].count("ops.halo.") == 4
    assert "because torch.compile traces the model" in summary(model)


def test_comfyui_is_told_of_what_the_plans_saved_at_that_size(monkeypatch):
    monkeypatch.setattr(lower, "TILE", 4)
    stock, told = WAN.load(), []
    load = comfy.model_management.load_models_gpu

    def noting(models, memory_required=0, **more):
        told.append(memory_required)
        return load(models, memory_required, **more)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", noting)
    patched, report = (model := patch_model(stock)), model.get_attachment("halo")
    for patcher in (stock, patched, patched, stock):
        WAN.sample(patcher, steps=1)
    saved = report.stock_bytes - report.plan_bytes
    assert saved > 0 and told == pytest.approx([told[0], told[0], told[0] - saved, told[0]])
    patched.set_model_attn2_patch(lambda given: given["x"])
    WAN.sample(patched, steps=1), WAN.sample(patched, steps=1)
    assert told[-2:] == [told[0]] * 2
