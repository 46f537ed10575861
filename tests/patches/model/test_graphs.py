"""Blocks give the same bits from CUDA graphs as from their traces, whatever goes on around them."""

import weakref
from dataclasses import replace
from unittest import mock

import comfy.cli_args
import comfy.model_management
import pytest
import torch
from halo_support.diffusion import FORMS, quantized_state
from halo_support.zoo import MODELS

from comfy_halo.engine.blocks import Bound, Graph, Lend, LinearCall, Op, Plan, Runner
from comfy_halo.engine.blocks.graph import dense
from comfy_halo.engine.blocks.run import graphs as pacing
from comfy_halo.kernels_native.runtime import cuda_graph
from comfy_halo.patches import patch_model
from comfy_halo.patches.model import sampling
from comfy_halo.patches.model.capture import graphs

ON_GPU = torch.cuda.is_available()
GPU_CASES = [
    *(("sdxl", None), ("z_image", None), ("flux", "fp8"), ("ltx23", "fp8"), ("wan", "convrot")),
    *(("krea2", "fp8"), ("qwen_image", None), ("h3", None), ("seedvr2", None)),
]


@pytest.fixture(autouse=True)
def on_the_reference_without_a_gpu(where_comfyui_samples, small_tiles, request, monkeypatch):
    if "backend" not in request.fixturenames and not ON_GPU:
        monkeypatch.setenv("HALO_BACKEND", "torch")


def loaded(model, form=None):
    state = model.state()
    layers = {
        name: state.pop(name)
        for name, x in [*state.items()]
        if form and "blocks." in name and name.endswith(".weight") and x.dim() == 2
        if x.shape[1] % 256 == 0 and len(x) >= 64
    }
    return model.load(torch.bfloat16, state | quantized_state(layers, FORMS.get(form)))


def with_and_without(sample, patcher):
    """Checks that the two results are equal, and gives the summary of the one with graphs."""
    with mock.patch.object(graphs, "_MOST_BINDINGS", 0):
        want = sample(patch_model(patcher))
    torch.testing.assert_close(sample(patched := patch_model(patcher)), want, rtol=0, atol=0)
    return patched.get_attachment("halo").summary


@pytest.mark.parametrize(
    ("name", "form"),
    [("chroma", "int8"), *(pytest.param(*case, marks=pytest.mark.gpu) for case in GPU_CASES)],
)
def test_graphs_give_the_bits_of_the_traces(backend, name, form, graphs_everywhere):
    model = MODELS[name]
    summary = with_and_without(lambda p: model.sample(p, steps=3), loaded(model, form))
    assert graphs_everywhere and "CUDA graphs: for " in summary, summary


def test_other_packs_get_tensors_of_their_own(graphs_everywhere):
    """The attention keeps what it is given and what it gives, and the callback what it is given."""
    model, kept = MODELS["sdxl"], []

    def keep(*tensors):
        kept.extend((x, x.clone()) for x in tensors)
        return tensors[-1]

    def attention(function, q, k, v, *more, **keywords):
        return keep(q, k, v, function(q, k, v, *more, **keywords))

    patcher = loaded(model)
    patcher.model_options["transformer_options"]["optimized_attention_override"] = attention
    patcher.set_model_patch(lambda x, options: keep(x) * 0.5, "middle_patch")
    with_and_without(lambda p: model.sample(p, steps=3, cfg=2.0), patcher)
    assert len(graphs_everywhere) > 8
    assert all(torch.equal(now, then) for now, then in kept)


@pytest.mark.parametrize("change", ["rewritten", "replaced"])
def test_a_weight_that_changes_between_steps_acts(change, graphs_everywhere):
    """A hook's LoRA with keyframes does this."""
    model = MODELS["z_image"]
    patcher = loaded(model)
    block = patcher.model.diffusion_model.layers[0]

    def sample(patched):
        def turn_over(step, *_):
            for layer in (block.attention.out, block.ffn_norm2) if step in (1, 3) else ():
                if change == "rewritten":
                    layer.weight.neg_()
                else:
                    layer.weight = torch.nn.Parameter(-layer.weight, requires_grad=False)

        return model.sample(patched, steps=5, callback=turn_over)

    with_and_without(sample, patcher)
    assert len(graphs_everywhere) > 8


@pytest.mark.plants_failure
def test_a_capture_that_fails_costs_only_the_graphs(graphs_everywhere, monkeypatch):
    captured = cuda_graph.captured

    def failing(works, device):
        def work():
            if ON_GPU:  # which spoils the capture
                torch.cuda.current_stream().synchronize()
            raise RuntimeError("not allowed")

        return captured([work], device)[0]()

    model = MODELS["z_image"]
    monkeypatch.setattr(cuda_graph, "captured", failing)
    summary = with_and_without(lambda p: model.sample(p, steps=3), loaded(model))
    assert "CUDA graphs: off, because Halo failed" in summary
    assert "JointTransformerBlock blocks: fused\n" in summary and not graphs_everywhere


def test_stock_gets_the_graphs_memory_when_it_takes_over(graphs_everywhere, monkeypatch):
    model, bounds, seen = MODELS["z_image"], [], []
    run, patcher = Bound.run, loaded(model)

    def runs_out(bound, *given):
        bounds.append(weakref.ref(bound))
        if len(bounds) == 9:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(bound, *given)

    def count_the_living(*_):
        seen.append((len(bounds), sum(each() is not None for each in bounds)))

    monkeypatch.setattr(Bound, "run", runs_out)
    model.sample(patched := patch_model(patcher), steps=5, callback=count_the_living)
    assert "memory ran out" in patched.get_attachment("halo").summary
    assert any(living for _, living in seen) and seen[-1] == (9, 0)


@pytest.mark.parametrize("cause", ["the card sets the pace", "the plan is large"])
def test_blocks_that_would_gain_nothing_have_no_graphs(cause, graphs_everywhere, monkeypatch):
    if cause == "the plan is large":
        monkeypatch.setattr(pacing, "_MOST_BYTES", 100)
    else:
        pacing._Pace().is_cpu_bound = lambda: False
    model = MODELS["z_image"]
    model.sample(patched := patch_model(loaded(model)), steps=3)
    assert not graphs_everywhere and "graphs" not in patched.get_attachment("halo").summary


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_workspace_may_be_larger_where_weights_make_room(
    is_dynamic, graphs_everywhere, monkeypatch
):
    def held():
        model.sample(patched := patch_model(loaded(model)), steps=3)
        return patched.get_attachment("halo").graph_bytes

    model = MODELS["z_image"]
    largest = held()
    monkeypatch.setattr(pacing, "_MOST_BYTES", largest - 1)
    monkeypatch.setattr(sampling, "graphs_for", lambda on, _: graphs.BlockGraphs(on, is_dynamic))
    assert (held() == largest) == is_dynamic


def test_a_sampling_of_two_steps_leaves_small_blocks_to_their_own_code(
    graphs_everywhere, monkeypatch
):
    monkeypatch.setattr(sampling, "settings", mock.Mock(backend=lambda: None))
    model, words = MODELS["sdxl"], "4 BasicTransformerBlock blocks: "
    model.sample(patched := patch_model(loaded(model)), steps=2)
    report = patched.get_attachment("halo")
    assert f"{words}not fused as a whole, because its own code is faster" in report.summary
    assert not graphs_everywhere
    model.sample(patched, steps=3)
    assert f"{words}fused\n" in report.summary and graphs_everywhere


def test_comfyuis_flag_turns_graphs_off(monkeypatch):
    assert sampling.graphs_for(torch.device("cuda", 0), True) is not None
    monkeypatch.setattr(comfy.cli_args.args, "disable_cuda_graphs", True, raising=False)
    assert sampling.graphs_for(torch.device("cuda", 0), True) is None


@pytest.mark.gpu
def test_small_blocks_get_graphs_unasked_and_their_memory_is_given_back():
    model = replace(MODELS["sdxl"], latent=(4, 32, 32))
    model.sample(patched := patch_model(loaded(model)), steps=4)
    before = torch.cuda.memory_allocated()
    model.sample(patched, steps=4)
    assert "CUDA graphs: for " in patched.get_attachment("halo").summary
    assert torch.cuda.memory_allocated() == before


def test_no_tensor_is_printed_on_the_way(graphs_everywhere, monkeypatch):
    """torch prints an operator's tensors, and so waits for the card, to say that an overload is not
    the right one."""
    model, printed = MODELS["ltx23"], []
    patched = patch_model(loaded(model))
    monkeypatch.setattr(torch._tensor_str, "_str", lambda x, **how: printed.append(x.shape) or "")
    model.sample(patched, steps=3)
    assert graphs_everywhere and not printed


def test_comfyui_is_told_of_the_workspace(graphs_everywhere, monkeypatch):
    model, told, load = MODELS["z_image"], [], comfy.model_management.load_models_gpu

    def noting(models, **how):
        told.append(how["minimum_memory_required"])
        return load(models, **how)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", noting)
    report, held = (patched := patch_model(loaded(model))).get_attachment("halo"), []
    for _ in range(3):
        model.sample(patched, steps=3)
        held.append(report.graph_bytes)
        monkeypatch.setattr(graphs, "_MOST_BINDINGS", 0)
    assert held[0] > 0 == held[1] and told[1] - told[2] == pytest.approx(held[0])


def test_layers_that_share_a_scale_are_traced_and_may_have_their_own_later():
    device = comfy.model_management.get_torch_device()
    scales, out = [dense(number, torch.float32, 1) for number in (0, 1)], dense(2, torch.float32, 1)
    lends = [Op(Lend(LinearCall(x.buffer, 1, 1, None)), (), {}, (x,)) for x in scales]
    ops = *lends, Op(torch.sub, (*scales,), {"out": out}, writes=(out,))
    runner = Runner(Plan(Graph((), ops, (out,)), {out.buffer: out}), device)
    one, results = torch.ones(1, device=device), []
    for lent in ([one, one], [one, one], [one * 5, one * 2]):
        host = mock.Mock(lend=lambda lend, lent=lent: [lent[lend.layer.number]])
        results += map(float, runner.run([], host))
    assert runner.recorded[-1].trace and results == [0, 0, 3]
