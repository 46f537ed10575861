"""What another pack does to a model acts as it does on stock, whenever it is done."""

import contextlib
import functools
import gc
import inspect
import types
import weakref
from dataclasses import replace
from unittest import mock

import comfy.ldm.flux.layers
import comfy.ldm.modules.attention as comfy_attention
import comfy.ldm.qwen_image.model
import comfy.ldm.wan.model as wan
import comfy.ops
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from halo_support.diffusion import FORMS, quantized_state, worst_token
from halo_support.zoo import MODELS
from torch import nn

from comfy_halo.patches import patch_model

pytestmark = pytest.mark.usefixtures("on_cpu")
WAN = replace(
    MODELS["wan"],
    config=MODELS["wan"].config | {"text_dim": 64},
    latent=(16, 2, 4, 4),
    prompt=(8, 64),
)


def summary(patcher):
    return patcher.get_attachment("halo").summary


def block_of(patcher):
    return patcher.model.diffusion_model.blocks[1]


class Counted:
    """Changes what a function gives, and otherwise on each call, so that every call counts."""

    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * (0.5 + self.calls / 50) + x.flip(-1) / 4

    def around(self, function):
        return lambda *args, **kwargs: self(function(*args, **kwargs))


def own_forward(path):
    def change(patcher, effect):
        module = block_of(patcher).get_submodule(path)
        return mock.patch.object(
            module, "forward", effect.around(type(module).forward.__get__(module))
        )

    return change


def hook(path):
    def change(patcher, effect):
        module = block_of(patcher).get_submodule(path)
        return module.register_forward_hook(lambda module, args, y: effect(y))

    return change


def replaced(owner, name):
    return lambda patcher, effect: mock.patch.object(
        owner, name, effect.around(getattr(owner, name))
    )


def swapped_child(patcher, effect):
    class Chunked(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return effect(torch.cat([self.inner(part) for part in x.chunk(2, 1)], 1))

    return mock.patch.dict(block_of(patcher)._modules, ffn=Chunked(block_of(patcher).ffn))


@contextlib.contextmanager
def swapped_class(patcher, effect):
    module = block_of(patcher).cross_attn
    kind = type(module)
    module.__class__ = type("Guided", (kind,), {"forward": effect.around(kind.forward)})
    yield
    module.__class__ = kind


def hook_that_writes_its_input(patcher, effect):
    def scale(module, args):
        args[0].copy_(effect(args[0]))

    return block_of(patcher).self_attn.k.register_forward_pre_hook(scale)


def global_hook(patcher, effect):
    norm = block_of(patcher).norm3
    return nn.modules.module.register_module_forward_hook(
        lambda module, args, y: effect(y) if module is norm else y
    )


#: Each change, and what the report then says of the blocks.
CHANGES = {
    "a block's forward": (own_forward(""), "because it runs forward of test_other_packs"),
    "attention's forward": (own_forward("cross_attn"), "fused around cross_attn (forward of test_"),
    "a layer's forward": (own_forward("self_attn.v"), "fused around self_attn.v (forward of test_"),
    "a norm's forward": (own_forward("norm3"), "fused around norm3 (forward of test_other_packs)"),
    "a hook on a block": (hook(""), "2 WanAttentionBlock blocks: fused\n"),
    "a hook on a layer": (hook("ffn.0"), "fused around ffn.0 (a hook of test_other_packs)"),
    "a hook that writes its input": (hook_that_writes_its_input, "fused around self_attn.k"),
    "a hook on every module": (global_hook, "because another pack has hooked every module"),
    "another child": (swapped_child, "fused around ffn (Chunked of test_other_packs)"),
    "another class": (swapped_class, "fused around cross_attn (Guided of "),
    "the blocks' class": (replaced(wan.WanAttentionBlock, "forward"), "because it calls <lambda>"),
    "attention's class": (replaced(wan.WanSelfAttention, "forward"), "around self_attn (it calls"),
    "a function": (replaced(wan, "repeat_e"), "because it calls <lambda> of test_other_packs"),
    "attention's function": (replaced(wan, "optimized_attention"), "fused around 2 parts"),
    "torch's function": (replaced(nn.functional, "layer_norm"), "fused around 3 parts"),
    "what layers call": (replaced(nn.functional, "linear"), "fused around 10 parts"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_acts_as_on_stock_whenever_it_is_made(name):
    change, words = CHANGES[name]
    stock = WAN.load()
    plain, patched = WAN.sample(stock), patch_model(stock)

    def around_the_sampling(patcher):
        with change(patcher, effect := Counted()):
            return WAN.sample(patcher), effect.calls

    def within_each_call(patcher):
        def wrapper(executor, *args, **kwargs):
            with change(patcher, effect):
                return executor(*args, **kwargs)

        wrapped, effect = patcher.clone(), Counted()
        wrapped.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)
        return WAN.sample(wrapped), effect.calls

    want, due = around_the_sampling(stock)
    assert worst_token(plain, want, 1) > 1e-2
    # The first is before anything has been captured, and the others are after.
    for changed in (around_the_sampling, within_each_call, around_the_sampling):
        got, calls = changed(patched)
        assert calls == due and worst_token(got, want, 1) < 1e-4
        assert words in summary(patched) or changed is within_each_call, summary(patched)
        assert worst_token(WAN.sample(patched), plain, 1) < 1e-4
        assert "2 WanAttentionBlock blocks: fused\n" in summary(patched)


def both(model, configure, state=None, **how):
    """Gives Halo's summary, once its result and its number of calls to the pack equal stock's."""
    stock, results = model.load(state=state), []
    for patcher in (stock.clone(), patch_model(stock)):
        configure(patcher, effect := Counted())
        results.append((model.sample(patcher, steps=3, **how), effect.calls))
    (want, due), (got, calls) = results
    tolerance = 1e-4 if state is None else 0.02
    assert calls == due and worst_token(got, want, 1) < tolerance
    assert worst_token(model.sample(stock, steps=3, **how), want, 1) > 2 * tolerance
    return summary(patcher)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("key", ["forward", "cross_attn.forward", "norm3.eps", "ffn"])
def test_an_object_patch_acts_before_or_after_the_node(key, order):
    stock = WAN.load()
    theirs, block = stock.clone(), block_of(stock)
    patches = {"norm3.eps": 5.0, "ffn": nn.Tanh()}
    if key.endswith("forward"):
        module = block.get_submodule(key.removesuffix("forward").rstrip("."))
        patches[key] = types.MethodType(
            lambda m, *a, **k: type(m).forward(m, *a, **k).flip(1), module
        )
    theirs.add_object_patch(f"diffusion_model.blocks.1.{key}", patches[key])
    ours = patch_model(theirs if order == "before" else stock)
    ours.add_object_patch(f"diffusion_model.blocks.1.{key}", patches[key])
    want, plain = WAN.sample(theirs), WAN.sample(stock)
    assert worst_token(WAN.sample(ours), want, 1) < 1e-4 < 1e-2 < worst_token(plain, want, 1)
    # ComfyUI has left the class's own method on the instance, which is no pack's.
    assert worst_token(WAN.sample(again := patch_model(stock)), plain, 1) < 1e-4
    assert "2 WanAttentionBlock blocks: fused\n" in summary(again)


def test_a_function_that_waits_for_its_option_acts(monkeypatch):
    inner = comfy.ldm.flux.layers.attention

    @functools.wraps(inner)
    def attention(q, k, v, *args, transformer_options, **more):
        v = v * transformer_options.get("value_weight", 1)
        return inner(q, k, v, *args, transformer_options=transformer_options, **more)

    def configure(patcher, effect):
        patcher.model_options["transformer_options"]["value_weight"] = 3.0
        patcher.set_model_attn1_patch(lambda q, k, v, **_: {"k": effect(k)})

    monkeypatch.setattr(comfy.ldm.flux.layers, "attention", attention)
    assert "because it calls attention of test_other_packs" in both(MODELS["flux"], configure)


def test_a_branch_that_a_later_comfyui_changes_is_followed(monkeypatch):
    """The new code is ComfyUI's own, and runs only without a reference image."""
    home = comfy.ldm.qwen_image.model
    code = (lambda self, x, y, gate, timestep_zero_index=None: y + gate.tanh() * x).__code__
    model, gate = MODELS["qwen_image"], types.FunctionType(code, vars(home), None, (None,))
    stock = model.load()
    plain, patched = model.sample(stock), patch_model(stock)
    model.sample(patched)
    monkeypatch.setattr(home.QwenImageTransformerBlock, "_apply_gate", gate)
    want = model.sample(stock)
    assert worst_token(model.sample(patched), want, 1) < 1e-4 < 1e-2 < worst_token(plain, want, 1)
    assert "blocks: fused\n" in summary(patched)


def changing_its_mind(patcher, effect):
    """Its results differ in structure, in shape and in what they alias."""

    def patch(q, k, v, pe, attn_mask, extra_options):
        effect(q)
        extra_options["seen"] = effect.calls
        match effect.calls % 4:
            case 0:
                return {}
            case 1:
                return {"q": k, "v": v.mul_(1.5)}
            case 2:
                return {"v": -v, "pe": pe * 0.9}
        return {"k": k.transpose(0, 1).contiguous().transpose(0, 1) * 2}

    patcher.set_model_attn1_patch(patch)
    patcher.set_model_attn1_output_patch(lambda x, options: x * (1 + options["seen"] / 40))


def sdxl_patches(patcher, effect):
    def leave_a_note(n, k, v, options):
        options["note"] = 0.5 + options["sigmas"].max() / 50
        return n, k[:, :5], effect(v[:, :5])

    patcher.set_model_attn2_patch(leave_a_note)
    patcher.set_model_attn2_output_patch(lambda n, options: n * options["note"])
    override = lambda function, *args, **keywords: function(*args, **keywords)  # noqa: E731
    patcher.model_options["transformer_options"]["optimized_attention_override"] = override
    patcher.set_model_patch(lambda x, options: x * (1 + options["block"][1] / 4), "middle_patch")


def wan_patches(patcher, effect):
    patcher.set_model_attn1_patch(lambda given: effect(given["x"]) + given["q"].flatten(2))
    patcher.set_model_attn2_patch(lambda given: effect(given["x"]))


@pytest.mark.parametrize(
    ("name", "configure"),
    [("flux", changing_its_mind), ("sdxl", sdxl_patches), ("wan", wan_patches)],
)
def test_blocks_stay_fused_around_patch_callbacks(name, configure):
    text = both(MODELS[name], configure, cfg=2.0)
    assert "fused around a callback of test_other_packs" in text and "not fused" not in text


def test_blocks_stay_fused_around_attention_that_is_replaced_by_position():
    """As IPAdapter has it: for one block, for all at one place, and each with its own function."""
    ran = set()

    def configure(patcher, effect):
        def replacement(name, factor):
            def attend(q, k, v, options):
                ran.add((name, *options["block"], options["block_index"]))
                return effect(q * factor + v.mean(1, keepdim=True))

            return attend

        patcher.set_model_attn1_replace(replacement("one", 1), "input", 3, 1)
        patcher.set_model_attn2_replace(replacement("place", 2), "output", 0)
        patcher.set_model_attn2_replace(replacement("other", -1), "output", 0, 1)
        patcher.set_model_attn2_replace(replacement("none", 3), "input", 3, 5)

    text = both(MODELS["sdxl"], configure)
    assert ran == {("one", "input", 3, 1), ("place", "output", 0, 0), ("other", "output", 0, 1)}
    assert "3 BasicTransformerBlock blocks: fused around a callback of test_other_packs" in text
    assert "1 BasicTransformerBlock block: fused\n" in text


def test_no_block_is_fused_around_a_forward_whose_result_cannot_be_foreseen():
    model, calls = MODELS["qwen_image"], []
    stock = model.load()
    for block in stock.model.diffusion_model.transformer_blocks:
        heads, block.attn.heads = block.attn.heads, None

        def forward(self, heads=heads, **kwargs):
            calls.append(self)
            with mock.patch.object(self, "heads", heads):
                return type(self).forward(self, **kwargs)

        block.attn.forward = types.MethodType(forward, block.attn)
    expected, patched = model.sample(stock), patch_model(stock)
    assert worst_token(model.sample(patched), expected, channels=1) < 1e-4
    assert calls == 2 * calls[: len(calls) // 2]
    words = "blocks: not fused as a whole, because nothing is known of the result of attn: forward"
    assert f"2 QwenImageTransformerBlock {words}" in summary(patched)


def test_a_patch_of_comfyuis_that_looks_itself_up_acts():
    from comfy.ldm.anima import lllite

    class Network(nn.Module):
        cond_in_channels = 3

        def encode_conditioning(self, image):
            return image.mean()

        def apply(self, x, condition, block, target, strength):
            return x + x.flip(-1) * strength

    def configure(patcher, effect):
        holder = types.SimpleNamespace(model=Network())
        patch = lllite.AnimaLLLitePatch(holder, torch.ones(1, 64, 96, 3), None, 1.0, 1e9, 0)
        patch.models = list
        patcher.set_model_patch(patch, "post_input")
        patcher.set_model_patch(lllite.AnimaLLLiteMLPPatch(patch), "mlp_patch")

    assert "fused around a callback of ComfyUI" in both(MODELS["anima"], configure)


def test_wrappers_may_pass_arguments_either_way_and_inspect_a_forward():
    def by_keyword(executor, x, t, concat, context, control, options, **more):
        more |= {"c_concat": concat, "c_crossattn": context, "control": control}
        return executor(x, t, transformer_options=options, **more)

    def by_position(executor, model, shape, conds, model_options=None, **more):
        return executor(model, shape, conds, model_options, **more)

    def inspecting(executor, *args, **kwargs):
        forward = executor.class_obj.blocks[0].forward
        assert "context_img_len" in inspect.signature(forward).parameters
        assert forward.__func__ is wan.WanAttentionBlock.forward
        return executor(*args, **kwargs)

    (stock := WAN.load()).add_wrapper_with_key(WrappersMP.APPLY_MODEL, "theirs", by_keyword)
    stock.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "theirs", by_position)
    stock.add_wrapper(WrappersMP.DIFFUSION_MODEL, inspecting)
    assert worst_token(WAN.sample(patched := patch_model(stock)), WAN.sample(stock), 1) < 1e-4
    assert "2 WanAttentionBlock blocks: fused\n" in summary(patched)


def test_a_callback_that_holds_the_model_does_not_keep_it():
    def sampled():
        model = (patcher := patch_model(WAN.load())).model

        class Callback:
            def __call__(self, given):
                return given["x"] * bool(model)

        patcher.set_model_attn2_patch(Callback())
        WAN.sample(patcher)
        return weakref.ref(model)

    model = sampled()
    gc.collect()
    assert model() is None


def test_a_block_that_a_patch_wraps_leaves_its_input_as_stock_does():
    def configure(patcher, effect):
        def wrapper(args, extra):
            before = args["img"]
            after = extra["original_block"](args)["img"]
            return {"img": before + effect(after - before)}

        patcher.set_model_patch_replace(wrapper, "dit", "double_block", 1)

    assert "2 WanAttentionBlock blocks: fused\n" in both(WAN, configure)


@pytest.mark.parametrize("name", ["wan_i2v", "h3", "krea2", "ltx23", "qwen_image"])
def test_a_nodes_attention_gets_the_calls_that_stock_makes(name):
    seen = []

    def configure(patcher, effect):
        def attention(function, *args, transformer_options, **keywords):
            calls.append(
                (
                    [(x.shape, x.squeeze().stride()) for x in args[:3]],
                    args[3:],
                    sorted(keywords),
                    sorted(transformer_options),
                )
            )
            return effect(function(*args, **keywords))

        seen.append(calls := [])
        patcher.model_options["transformer_options"]["optimized_attention_override"] = attention

    text = both(MODELS[name], configure)
    assert seen[0] == seen[1] and "not fused" not in text and "around" not in text
    assert "Attention: unchanged, because another node has chosen" in text


def test_a_hooked_int8_layer_is_called_or_passed_over_as_on_stock():
    """Later ComfyUI goes straight to the weight of an MLP's second layer."""

    def configure(patcher, effect):
        def wrapper(executor, *args, **kwargs):
            with hook("ffn.2")(patcher, effect), hook("self_attn.o")(patcher, effect):
                return executor(*args, **kwargs)

        patcher.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)

    def past_forward(self, x):
        return comfy.ops.linear_input_act(self[2], self[0](x), "gelu_tanh")

    state = quantized_state(WAN.state(), FORMS["int8"], "blocks.")
    forward = types.FunctionType(past_forward.__code__, vars(wan) | {"comfy": comfy})
    with mock.patch.object(wan, "WanFeedForward", create=True) as later:
        later.side_effect = type(
            "WanFeedForward", (nn.Sequential,), {"forward": forward, "__module__": wan.__name__}
        )
        assert "fused around" in both(WAN, configure, state)


class ComfyAttention(nn.Module):
    """As later ComfyUI keeps the attention that a checkpoint or a LoRA has chosen."""

    __module__ = comfy_attention.__name__

    def __init__(self, function=None):
        super().__init__()
        self.function = function


def later_wrap_attn(function):
    def wrapper(*args, **kwargs):
        preferred = kwargs.pop("preferred_attention", None)
        chosen = (kwargs.get("transformer_options") or {}).get("optimized_attention_override")
        if chosen is not None:
            return chosen(function, *args, **kwargs)
        return (getattr(preferred, "function", None) or function)(*args, **kwargs)

    wrapper = types.FunctionType(
        wrapper.__code__, vars(comfy_attention), closure=wrapper.__closure__
    )
    return functools.wraps(function)(wrapper)


def later_cross_attention(self, x, context, transformer_options, **kwargs):
    q, k, v = self.norm_q(self.q(x)), self.norm_k(self.k(context)), self.v(context)
    options = {
        "preferred_attention": self.comfy_attention,
        "transformer_options": transformer_options,
    }
    return self.o(optimized_attention(q, k, v, self.num_heads, **options))  # noqa: F821


@pytest.mark.parametrize("by", ["checkpoint", "LoRA"])
def test_the_attention_that_a_checkpoint_or_a_lora_chooses_is_kept(by, monkeypatch):
    plain = comfy_attention.attention_pytorch.__wrapped__
    monkeypatch.setattr(comfy_attention, "wrap_attn", later_wrap_attn)
    for home in (comfy_attention, wan):
        monkeypatch.setattr(home, "optimized_attention", later_wrap_attn(plain))
    monkeypatch.setattr(comfy_attention, "attention_pytorch", wan.optimized_attention)
    forward = types.FunctionType(later_cross_attention.__code__, vars(wan))
    monkeypatch.setattr(wan.WanT2VCrossAttention, "forward", forward)
    monkeypatch.setattr(
        wan.WanT2VCrossAttention, "__init__", _with_choice(wan.WanT2VCrossAttention.__init__)
    )

    def configure(patcher, effect):
        choice = ComfyAttention(effect.around(plain))
        if by == "LoRA":
            patcher.add_object_patch("diffusion_model.blocks.1.cross_attn.comfy_attention", choice)
        else:
            chosen = block_of(patcher).cross_attn.comfy_attention
            patcher.add_callback(
                "on_pre_run", lambda _: setattr(chosen, "function", choice.function)
            )
            patcher.add_callback("on_cleanup", lambda _: setattr(chosen, "function", None))

    text = both(WAN, configure)
    assert "2 WanAttentionBlock blocks: fused\n" in text
    assert "exact on torch's SDPA, and unchanged where the checkpoint or a LoRA chooses" in text


def _with_choice(constructor):
    def construct(self, *args, **kwargs):
        constructor(self, *args, **kwargs)
        self.comfy_attention = ComfyAttention()

    return construct
