"""`patch_model` on stock ComfyUI's own blocks, against the same blocks unquantized in fp32."""

import contextlib
from unittest import mock

import comfy.model_management
import comfy.ops
import comfy_kitchen
import pytest
import torch
from comfy.ldm.flux import layers as flux
from comfy.ldm.lightricks import model as ltx
from comfy.ldm.minimax import model as minimax
from comfy.ldm.qwen_image import model as qwen
from halo_support.diffusion import FORMS, applied, patcher_of, seeded_block
from torch import nn

from comfy_halo.patches import patch_model


class PastForward(nn.Sequential):
    """How newer ComfyUI writes Wan's block: the second layer's forward is never called."""

    def forward(self, x):
        return comfy.ops.linear_input_act(self[2], self[0](x), "gelu_tanh")


class WithSkip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def three(kind, activation):
    return lambda ops: kind(ops.Linear(256, 512), activation, ops.Linear(512, 256))


TILED = {
    "wan": three(nn.Sequential, nn.GELU("tanh")),
    "wan-newer": three(PastForward, nn.GELU("tanh")),
    "flux": lambda ops: flux.build_mlp(256, 512, operations=ops),
    "flux2": lambda ops: flux.build_mlp(256, 512, mlp_silu_act=True, operations=ops),
    "ltx": lambda ops: ltx.FeedForward(256, 256, operations=ops),
    "qwen-image": lambda ops: qwen.FeedForward(256, operations=ops),
    "minimax": lambda ops: minimax.MLP(256, 512, operations=ops),
}
SINGLE = {
    "exact-gelu": three(nn.Sequential, nn.GELU()),
    "skip": three(WithSkip, nn.GELU("tanh")),
    "three-layers": lambda ops: flux.YakMLP(256, 512, operations=ops),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def case(build, form, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    x = torch.randn(2, 150, 256, device=device, dtype=dtype)
    return seeded_block(build, form, dtype, device.type), x


def distance(a, b):
    return (a.float() - b.float()).square().mean().sqrt().item()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", TILED | SINGLE)
def test_a_block_is_as_close_to_fp32_as_stock(backend, device, name, form):
    build = (TILED | SINGLE)[name]
    block, x = case(build, form, device)
    exact = seeded_block(build, None, torch.float32, device.type)(x.float())
    stock = block(x)
    with applied(patch_model(patcher_of(block))) as report:
        ours = block(x)

    (path,) = report.counts
    assert path.startswith("Halo") and backend in path
    assert ("tiled" in path) == (name in TILED)
    assert ours.dtype == stock.dtype
    assert distance(ours, exact) <= 1.01 * distance(stock, exact)
    assert (ours - exact).abs().max() <= 1.3 * (stock - exact).abs().max()
    assert torch.equal(block(x), stock)


@pytest.mark.parametrize(
    ("build", "tiled"),
    [
        (lambda ops: flux.DoubleStreamBlock(256, 2, 4.0, operations=ops), 4),
        (lambda ops: flux.SingleStreamBlock(256, 2, operations=ops), 0),
        (lambda ops: ltx.BasicTransformerBlock(256, 2, 128, 256, operations=ops), 2),
        (lambda ops: qwen.QwenImageTransformerBlock(256, 2, 128, operations=ops), 4),
    ],
    ids=["flux-double", "flux-single", "ltx", "qwen-image"],
)
def test_feed_forwards_are_found_inside_a_transformer_block(device, build, tiled, monkeypatch):
    block, _ = case(build, "int8", device)
    monkeypatch.setattr("comfy_halo.patches.model.patch.reader_of", lambda module: None)
    paths = patch_model(patcher_of(block)).get_attachment("halo").paths.values()
    assert sum("tiled" in path for path in paths) == tiled
    quantized = sum(hasattr(module, "quant_format") for module in block.modules())
    assert sum(path.startswith("Halo") for path in paths) == quantized > tiled


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (FORMS["int8"] | {"full_precision_matrix_mult": True}, "asks for full precision"),
        (FORMS["convrot"] | {"convrot_groupsize": 16}, "convrot_groupsize of 16"),
        ({"format": "float8_e5m2"}, "format float8_e5m2"),
        (None, "no quantized linear layers"),
    ],
)
def test_other_layers_run_stock_and_say_why(config, reason):
    block, _ = case(TILED["wan"], config, torch.device("cpu"))
    patched = patch_model(patcher_of(block), attention="unchanged")
    report = patched.get_attachment("halo")
    assert not patched.object_patches and not report.active
    assert reason in report.summary


def test_without_kernels_the_model_runs_stock(monkeypatch):
    monkeypatch.delenv("HALO_BACKEND", raising=False)
    patched = patch_model(patcher_of(case(TILED["wan"], "int8", torch.device("cpu"))[0]))
    assert not patched.object_patches
    assert "need an NVIDIA GPU" in patched.get_attachment("halo").summary


@pytest.mark.parametrize("tile", [True, False])
@pytest.mark.parametrize("name", TILED)
def test_no_layer_is_left_to_comfy_kitchen(device, name, tile):
    block, x = case(TILED[name], "convrot", device)

    def calls_to_kitchen():
        registry = comfy_kitchen.registry
        with mock.patch.object(
            registry, "get_implementation", wraps=registry.get_implementation
        ) as lookup:
            block(x)
        return lookup.call_count

    assert calls_to_kitchen() >= 2
    with applied(patch_model(patcher_of(block), tile_feed_forward=tile)):
        assert calls_to_kitchen() == 0


def test_only_a_model_is_taken():
    with pytest.raises(TypeError, match="model must be a ComfyUI MODEL"):
        patch_model(nn.Identity())


def test_patching_again_replaces_the_first_patch(device):
    block, x = case(TILED["minimax"], "int8", device)
    once = patch_model(patcher_of(block))
    twice = patch_model(once, tile_feed_forward=False)
    with applied(twice) as report:
        block(x)
    assert report.active and "tiled" not in report.summary and "stock" not in report.summary
    assert "tiled" in once.get_attachment("halo").summary


@pytest.mark.parametrize("index", [0, 1, 2])
def test_an_earlier_nodes_forward_is_kept(device, index):
    block, x = case(TILED["wan"], "int8", device)
    patcher, inner = patcher_of(block), block[index].forward
    patcher.add_object_patch(f"diffusion_model.{index}.forward", lambda x: -inner(x))
    with applied(patcher):
        stock = block(x)
    with applied(patch_model(patcher)) as report:
        assert distance(block(x), stock) < 0.05
    assert report.active


@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("how", ["hook", "wrapper", "weight_function"])
def test_what_acts_on_a_layer_at_run_time_still_acts(device, index, how):
    block, x = case(TILED["wan"], "convrot", device)
    layer, patched = block[index], patch_model(patcher_of(block))

    @contextlib.contextmanager
    def negated():
        inner = layer.forward
        with pytest.MonkeyPatch.context() as change:
            if how == "hook":
                change.setitem(layer._forward_hooks, -1, lambda module, args, y: -y)
            elif how == "wrapper":
                change.setattr(layer, "forward", lambda x: -inner(x))
            else:
                change.setattr(layer, "weight_function", [torch.neg])
            yield

    with negated():
        stock = block(x)
    with applied(patched) as report, negated():
        assert distance(block(x), stock) < 0.05
    assert ("in full precision" in report.summary) == (how == "weight_function")


def _sampled(patcher, block, x):
    """As a sampler does it. `block` may be compiled."""
    with applied(patcher):
        patcher.pre_run()
        return block(x)


def _other_layer(block, device):
    other, _ = case(TILED["wan"], "int8", device)
    other[2].bias.add_(1)
    return other[2]


LATER_PATCHES = {
    "1": lambda block, device: nn.Tanh(),
    "1.forward": lambda block, device: torch.tanh,
    "1.approximate": lambda block, device: "none",
    "2": _other_layer,
    "2._forward": lambda block, device: lambda x, weight, bias: -nn.functional.linear(x, weight),
    "0.pre_quant_scale": lambda block, device: torch.tensor(0.5, device=device),
}


@pytest.mark.parametrize("key", LATER_PATCHES)
def test_a_later_object_patch_acts_on_every_run_and_is_then_undone(device, key):
    block, x = case(TILED["wan"], "int8", device)
    plain, halo = block(x), patch_model(patcher_of(block))
    _sampled(halo, block, x)
    theirs, ours = patcher_of(block), halo.clone()
    for patcher in (theirs, ours):
        patcher.add_object_patch(f"diffusion_model.{key}", LATER_PATCHES[key](block, device))
    stock = _sampled(theirs, block, x)
    assert distance(stock, plain) > 0.2 or key == "1.approximate"
    report = ours.get_attachment("halo")
    for _ in range(2):
        assert distance(_sampled(ours, block, x), stock) < 0.05
        assert "tiled" not in report.summary and "because" in report.summary
    assert torch.equal(block(x), plain)
    _sampled(halo, block, x)
    assert list(report.counts.values()) == [2] and "tiled" in report.summary


def _negate(module, arguments, y):
    return -y if isinstance(module, nn.GELU) else y


@pytest.mark.parametrize("how", ["swap", "hook", "global hook", "its class", "the layers' class"])
def test_a_change_between_two_calls_acts(device, how, monkeypatch):
    block, x = case(three(nn.Sequential, nn.GELU("tanh")), "int8", device)
    with contextlib.ExitStack() as undo:
        with applied(patch_model(patcher_of(block))) as report:
            before = block(x)
            if how == "swap":
                block[1] = nn.Tanh()
            elif how == "hook":
                block[1].register_forward_hook(_negate)
            elif how == "global hook":
                undo.enter_context(nn.modules.module.register_module_forward_hook(_negate))
            elif how == "its class":
                monkeypatch.setattr(nn.GELU, "forward", lambda module, x: x.tanh())
            else:
                forward = type(block[0]).forward
                monkeypatch.setattr(type(block[0]), "forward", lambda *given: -forward(*given))
            ours = block(x)
        for module in block:  # ComfyUI undoes a patch by pinning the old forward to the instance
            vars(module).pop("forward", None)
        assert distance(ours, block(x)) < 0.05 < 0.2 < distance(ours, before)
    assert "because another node" in report.summary and "tiled" not in report.summary


def test_a_layer_that_comfyui_runs_past_its_forward_is_not_counted(device):
    class PastForwardWithSkip(PastForward):
        def forward(self, x):
            return x + super().forward(x)

    block, x = case(three(PastForwardWithSkip, nn.GELU("tanh")), "int8", device)
    patched = patch_model(patcher_of(block))
    _sampled(patched, block, x)
    paths = patched.get_attachment("halo").paths
    assert paths["diffusion_model.0"].startswith("Halo")
    assert paths["diffusion_model.2"].startswith("stock, because the model did not call")


def test_compiled_code_is_counted_and_notices_changes(device):
    pair = nn.ModuleList(
        case(three(nn.Sequential, nn.GELU("tanh")), "int8", device)[0] for _ in "ab"
    )
    x = case(TILED["wan"], "int8", device)[1]
    torch.compiler.reset()
    run = torch.compile(lambda block, x: block(x), backend="eager", fullgraph=True)
    patched = patch_model(patcher_of(pair))
    report = patched.get_attachment("halo")
    plain = _sampled(patched, lambda x: run(pair[0], x), x)
    assert [path[:4] for path in report.paths.values()] == ["Halo", "Halo", "stoc", "stoc"]

    patched.add_object_patch("diffusion_model.0.1", nn.Tanh())
    ours = _sampled(patched, lambda x: run(pair[0], x), x)
    assert distance(ours, pair[0][2](pair[0][0](x).tanh())) < 0.05 < distance(ours, plain)
    assert "layer by layer" in report.summary


def test_a_clone_around_a_reloaded_model_uses_that_models_weights(device):
    first, x = case(TILED["wan"], "int8", device)
    second, _ = case(TILED["wan"], "int8", device)
    second[2].bias.add_(5)
    stock = second(x)
    override = patcher_of(second).get_clone_model_override()
    with applied(patch_model(patcher_of(first)).clone(model_override=override)):
        assert distance(second(x), stock) < 0.05


def test_cancel_stops_a_block(device):
    block, x = case(TILED["wan"], "int8", device)
    with applied(patch_model(patcher_of(block))):
        comfy.model_management.interrupt_current_processing()
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            block(x)


@pytest.mark.parametrize("form", ["convrot", "fp8"])
@pytest.mark.parametrize("name", ["wan", "three-layers"])
def test_torch_compile_makes_one_graph_of_our_ops(device, name, form):
    block, x = case((TILED | SINGLE)[name], form, device)
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(lambda x: block(x), backend=keep, fullgraph=True)
    with applied(patch_model(patcher_of(block))):
        assert torch.equal(compiled(x), block(x))
    assert len(graphs) == 1 and "ops.halo." in graphs[0]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["wgmma", "mma"], indirect=True)
@pytest.mark.parametrize("form", ["convrot", "fp8"])
class TestOnGpu:
    def test_a_cuda_graph_captures_a_block(self, device, form):
        block, x = case(TILED["wan"], form, device)
        with applied(patch_model(patcher_of(block))):
            block(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = block(x)
            x.normal_()
            graph.replay()
            assert torch.equal(result, block(x))

    @pytest.mark.parametrize("streams", [0, 1, 2])
    def test_offloaded_weights_give_the_same_bits(self, device, form, streams, monkeypatch):
        monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", streams)
        for table in ("STREAMS", "stream_counters"):
            monkeypatch.setattr(comfy.model_management, table, {})
        block, x = case(TILED["wan"], form, device)
        with applied(patch_model(patcher_of(block))) as report:
            resident = block(x)
            block.to("cpu")
            assert all(torch.equal(block(x), resident) for _ in range(3))
        assert "stock" not in report.summary
