"""`precision="auto"` and the limit on int8 attention, in small models on a card that gains."""

import gc
import weakref
from dataclasses import replace

import comfy.model_management
import comfy.samplers
import comfy.sd
import pytest
import torch
from comfy.patcher_extension import WrapperExecutor
from halo_support import diffusion
from halo_support.diffusion import DECODED_FORMS, FORMS, quantized_state, worst_token
from halo_support.zoo import MODELS
from halo_support.zoo.named import NAMED, error, first_frame_kept, loaded, model_of

from comfy_halo.engine.blocks import LinearCall, arithmetic, lower
from comfy_halo.kernels_native.attention import INT8_ATTENTION, Fp16AttentionKernels, SampleError
from comfy_halo.kernels_native.dequantize import ConvertKernels
from comfy_halo.patches import patch_model
from comfy_halo.patches.model import attention, loading, patch
from comfy_halo.patches.model.capture import runners
from comfy_halo.patches.model.precision import attention as choices
from comfy_halo.patches.model.precision import blocks, layer_trial, sampling, timings
from comfy_halo.patches.model.precision.layer_trial import LayerTrial

ON_GPU = torch.cuda.is_available()
BF16 = torch.bfloat16
WAN = MODELS["wan"]
#: Without a GPU, these reach each kind of sample: tables by token, gates, SwiGLU, grouped heads.
ON_CPU = {("wan22_5b", "fp8"), ("ltx23", None), ("h3", "convrot"), ("krea2", "plain fp8")}
CASES = [
    pytest.param(name, form, marks=[] if (name, form) in ON_CPU else pytest.mark.gpu)
    for name in NAMED
    for form in dict.fromkeys([None, "fp8", *(f for n, f in ON_CPU if n == name)])
    if name in MODELS
]


@pytest.fixture(autouse=True)
def as_on_geforce(as_on_a_gpu, small_tiles, monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "mma" if ON_GPU else "torch")
    monkeypatch.setenv("HALO_FORCE_FP16_ACCUMULATE", "1")
    monkeypatch.setattr(comfy.model_management, "SUPPORT_FP8_OPS", True)
    monkeypatch.setattr(timings, "LEAST_TOKENS", 20)
    monkeypatch.setattr(timings, "LEAST_CHANNELS", 128)


def findings(patched):
    return patched.get_attachment("halo").precision


def summary(patched):
    return patched.get_attachment("halo").summary


def wan(change=lambda state: None, blocks=2):
    model = replace(WAN, config=WAN.config | {"num_layers": blocks})
    change(state := model.state())
    return model, model.load(BF16, state)


@pytest.mark.parametrize(("name", "form"), CASES)
def test_a_sample_is_as_close_to_fp32_as_stock(name, form):
    model, how = model_of(name), {"steps": 2, "cfg": 2.0 if ON_GPU else 1.0}
    how |= first_frame_kept(model) if name == "wan22_5b" else {}
    exact, stock = model.sample(model.load(), **how), loaded(model, form)
    theirs, ours = model.sample(stock, **how), model.sample(patched := patch_model(stock), **how)
    found = findings(patched)
    assert not (found.fallback_reason or found.repeats), summary(patched)
    for tally in (found.attention, found.layers):
        assert tally.ratio <= 1.05 and tally.counts["stock"] <= len(tally.chosen) / 2
    if (name, form) in ON_CPU:
        assert bool(found.attention.ratio) == (name != "ltx23")  # whose heads have 32 channels
        assert bool(found.layers.ratio) == (form != "convrot")
        assert ("int8" in found.layers.counts) == (form == "fp8")
    # The two round differently, so their errors are two draws of the same noise, on few tokens.
    assert error(ours, exact) <= 1.15 * error(theirs, exact)
    assert worst_token(ours, exact, 1) <= 1.6 * worst_token(theirs, exact, 1)


@pytest.mark.parametrize("name", ["wan", "z_image", "h3", "qwen_image_edit_2511", "flux", "krea2"])
def test_queries_and_keys_come_in_fp16_from_their_norm(name, monkeypatch):
    dtypes, attend = set(), attention.Attention.attend

    def noting(self, q, k, v, scale, choice, *out):
        dtypes.add((q.dtype, k.dtype, v.dtype) if choice else None)
        return attend(self, q, k, v, scale, choice, *out)

    monkeypatch.setattr(attention.Attention, "attend", noting)
    MODELS[name].sample(patch_model(MODELS[name].load(BF16)), steps=1)
    assert dtypes - {None} == {(torch.float16, torch.float16, BF16)}


def _find(monkeypatch, **ratios):
    """Has attention's trials find these errors, over stock's."""

    def beside_stock(trial, kernels, samples, *_):
        errors = [SampleError(x, x) for x in (1, *(ratios[each.sums] for each in kernels))]
        return lambda: [errors] * len(samples)

    monkeypatch.setattr(sampling.AttentionTrial, "beside_stock", beside_stock)


@pytest.mark.parametrize(
    ("in_fp16", "both", "ran"),
    [
        (True, 1, ["both"] * 4),
        (True, 2, ["both"] * 2 + ["values"] * 4),  # the first call is redone
        (False, 1, ["values"] * 2 + ["both"] * 2),  # operands in bf16 leave less room
        (False, 2, ["values"] * 4),
    ],
)
def test_a_short_call_of_attention_is_judged_after_the_models(in_fp16, both, ran, monkeypatch):
    sums, attend = [], Fp16AttentionKernels.attend
    monkeypatch.setattr(
        Fp16AttentionKernels, "attend", lambda *x: sums.append(x[0].sums) or attend(*x)
    )
    _find(monkeypatch, both=both, values=1)
    if not in_fp16:
        monkeypatch.setattr(lower, "with_fp16_operands", lambda graph, *_: graph)
    WAN.sample(patched := patch_model(WAN.load(BF16)), steps=2)
    assert sums == ran and findings(patched).attention.counts == {ran[-1]: 2}
    assert "Attention: with fp16 sums on Halo's kernel" in summary(patched)


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_long_calls_result_takes_the_place_of_its_queries(is_refused, monkeypatch):
    in_place, attend = [], attention.Attention.attend

    def noting(self, q, k, v, scale, choice, *out):
        in_place.extend(each.data_ptr() == q.data_ptr() for each in out)
        return attend(self, q, k, v, scale, choice, *out)

    monkeypatch.setattr(attention.Attention, "attend", noting)
    monkeypatch.setattr(choices, "_LONG_TOKENS", 20)
    if is_refused:
        _find(monkeypatch, both=2, values=2)
    patched = patch_model(WAN.load(BF16))
    ours = WAN.sample(patched, steps=1)
    assert in_place == [True] * 2
    assert findings(patched).attention.counts == {"stock" if is_refused else "both": 2}
    assert not findings(patched).repeats
    monkeypatch.setattr(lower, "TILE", 4608)
    assert error(ours, WAN.sample(patch_model(WAN.load(BF16)), steps=1)) < 0.004


def test_a_plan_that_is_far_from_the_blocks_own_ops_by_its_arithmetic_alone_is_kept(monkeypatch):
    checked = []

    def disagrees(graph, *_):
        forms = [op.target.form for op in graph.ops if isinstance(op.target, LinearCall)]
        checked.append(any(form.source for form in forms))
        return checked[-1] or is_wrong

    monkeypatch.setattr(runners, "disagrees", disagrees)
    for is_wrong in (False, True):
        checked.clear()
        WAN.sample(patched := patch_model(WAN.load(BF16)), steps=1)
        assert checked[:2] == [True, False] and ("another result" in summary(patched)) == is_wrong


@pytest.mark.parametrize("how", ["full", "no gain", "fp16"])
def test_stocks_arithmetic_is_kept_without_any_trial(how, monkeypatch):
    stock = WAN.load(torch.float16 if how == "fp16" else BF16)
    with monkeypatch.context() as scope:
        scope.delenv("HALO_FORCE_FP16_ACCUMULATE")
        want = WAN.sample(patch_model(stock, precision="full"), steps=1)
    if how == "no gain":
        monkeypatch.delenv("HALO_FORCE_FP16_ACCUMULATE")
        monkeypatch.setattr(timings, "_faster", lambda *_: [])
    patched = patch_model(stock, precision="full" if how == "full" else "auto")
    assert torch.equal(WAN.sample(patched, steps=1), want) and "Precision" not in summary(patched)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be one of auto, full, not 'half'"):
        patch_model(WAN.load(), precision="half")


def test_each_layer_is_tried_early_and_late(monkeypatch):
    events = []
    for owner in (sampling.LayerTrial, sampling.AttentionTrial):
        inner = owner.sample
        monkeypatch.setattr(owner, "sample", lambda *x, f=inner: events.append(type(x[0])) or f(*x))
    counts = []

    def after_step(*_):
        counts.append((events.count(sampling.LayerTrial), events.count(sampling.AttentionTrial)))
        events.clear()

    WAN.sample(patched := patch_model(WAN.load(BF16)), steps=4, callback=after_step)
    # A block's eight layers that read the picture's tokens, and its self-attention.
    assert counts == [(16, 2), (0, 0), (16, 2), (0, 0)]
    assert "Precision of linear layers: 16 with fp16 sums; the worst error is 0." in summary(
        patched
    )
    assert "Precision of attention: 2 with fp16 sums; the worst error is 0." in summary(patched)


def _spoil(monkeypatch, layers, factor):
    """Has the trial find this many times their error in some samples, counted in their order."""
    judge = sampling.LayerTrial.judge

    def spoiled(trial):
        judge(trial)
        samples = [sample for batch, _ in trial._launched for sample in batch]
        for sample in (samples[place] for place in layers if place < len(samples)):
            for name, (ours, stock, _) in sample.verdicts.items():
                worse = type(ours)(*(factor * each for each in ours))
                sample.verdicts[name] = sampling.Verdict.of(worse, stock)

    monkeypatch.setattr(sampling.LayerTrial, "judge", spoiled)


def test_four_bit_weights_take_int8_and_keep_their_side_path(monkeypatch):
    monkeypatch.setattr(loading, "costs_more", lambda *question: False)
    plain = WAN.load(BF16, quantized_state(WAN.state(), DECODED_FORMS["nvfp4"], "blocks."))
    stock, exact = (
        comfy.sd.load_lora_for_models(each, None, diffusion.small_wan_lora(), 0.7, 0)[0]
        for each in (plain, WAN.load())
    )
    exact, full = WAN.sample(exact, 1), WAN.sample(patch_model(stock, precision="full"), 1)
    ours = WAN.sample(patched := patch_model(stock), 1)
    assert findings(patched).layers.counts == {"int8": 16} and "as a side path" in summary(patched)
    assert error(ours, exact) <= 1.05 * error(full, exact)
    assert error(ours, full) < error(WAN.sample(plain, 1), full) / 4


@pytest.mark.parametrize("is_direct", [True, False])
def test_bf16_weights_are_converted_by_a_pass_only_for_many_tokens(is_direct, monkeypatch):
    monkeypatch.setattr(loading, "costs_more", lambda *question: False)
    monkeypatch.setattr(arithmetic, "_DIRECT_TOKENS", 8192 * is_direct)
    passes, convert = [], ConvertKernels.convert
    monkeypatch.setattr(
        ConvertKernels, "convert", lambda *x: passes.append(x[2].weight.shape) or convert(*x)
    )
    stock, exact = (
        comfy.sd.load_lora_for_models(each, None, diffusion.small_wan_lora(), 0.7, 0)[0]
        for each in (WAN.load(BF16), WAN.load())
    )
    exact, ours = WAN.sample(exact, 1), WAN.sample(patched := patch_model(stock), 1)
    assert findings(patched).layers.counts == {"fp16_sums": 16}
    assert "as a side path" in summary(patched) and ((512, 256) in passes) != is_direct
    assert error(ours, exact) <= 1.05 * error(WAN.sample(stock, 1), exact)


def _with_a_loud_channel(state):
    """The second block's feed-forward gets a channel that none of its weights reads."""
    state["blocks.1.modulation"][0, 3, 5] = 2000
    state["blocks.1.ffn.0.weight"][:, 5] = 0


@pytest.mark.parametrize("batch", [1, 1 << 22], ids=["judged as it goes", "judged at the end"])
def test_a_layer_that_fails_is_redone_in_the_next_arithmetic(batch, monkeypatch):
    monkeypatch.setattr(layer_trial, "_BATCH_VALUES", batch)
    monkeypatch.setattr(choices, "_BATCH_BYTES", batch)
    state = WAN.state()
    _with_a_loud_channel(state)
    monkeypatch.setattr(type(WAN), "state", lambda _: dict(state))
    exact, stock = WAN.sample(WAN.load(), steps=1), loaded(WAN, "fp8")
    ours = WAN.sample(patched := patch_model(stock), steps=1)
    assert findings(patched).repeats == 1 and findings(patched).layers.refused > 2
    assert findings(patched).layers.counts == {"int8": 15, "fp16_sums": 1}
    assert error(ours, exact) <= 1.05 * error(WAN.sample(stock, steps=1), exact)


@pytest.mark.parametrize("how", ["a wrapper", "a patch", "a block's state", "several ranks"])
def test_a_call_that_cannot_be_redone_runs_only_what_has_passed(how, monkeypatch):
    model, calls, steps = WAN, [], []
    if how == "a block's state":
        model = next(each for each in MODELS.values() if "CausalAR" in each.kind)
        model = replace(model, config=model.config | {"text_dim": 64}, prompt=(8, 64))
        model = replace(model, latent=(16, 2, 12, 12))
        sampler = comfy.samplers.ksampler("ar_video")
        monkeypatch.setattr(comfy.samplers, "sampler_object", lambda _: sampler)
    _with_a_loud_channel(state := model.state())
    stock = model.load(BF16, quantized_state(state, FORMS["fp8"], "blocks."))
    if how == "a wrapper":
        stock.add_wrapper("diffusion_model", lambda inner, *x, **named: inner(*x, **named))
    elif how == "a patch":
        stock.set_model_patch(lambda given: given, "double_block")
    elif how == "several ranks":
        monkeypatch.setattr(patch, "is_one_of_several_ranks", lambda: True)
    stock.model.diffusion_model.register_forward_pre_hook(lambda *_: calls.append(1))
    want = model.sample(stock, steps=2)
    steps += calls
    ours = model.sample(patched := patch_model(stock), steps=2)
    found = findings(patched)
    assert calls == 2 * steps and found.layers.refused > 2 and found.layers.counts["int8"] > 2
    assert error(ours, want) < 0.1


def test_a_second_model_that_a_guider_calls_is_let_go_too():
    patched, other = patch_model(WAN.load()), WAN.load()
    (wrapper,) = patched.get_all_wrappers("apply_model")
    with diffusion.sampling(patched):
        executor = WrapperExecutor.new_class_executor(lambda *_: None, other.model, [wrapper])
        executor.execute(torch.empty(0, device=other.load_device), None)
        ended = weakref.ref(wrapper.__self__._samplings[other.model])
    gc.collect()
    assert ended() is None


def test_blocks_that_all_fail_differently_share_a_few_plans(monkeypatch):
    model, stock = wan(blocks=8)
    _spoil(monkeypatch, [7 * block + block % 7 for block in range(7)], 1.7)
    settled, settle = [], blocks.Offer.settle
    monkeypatch.setattr(blocks.Offer, "settle", lambda *x: settled.append(x) or settle(*x))
    model.sample(patched := patch_model(stock), steps=1)
    offer, own = settled[-1]  # the first block's input lies otherwise, so it has its own plan
    assert len(offer.patterns) == 5 and all(each.has_passed(each.pattern) for each in own)
    assert own[-1].pattern == offer.patterns[0]
    # Four blocks leave one layer to stock each, and three share a plan that leaves all of theirs.
    assert findings(patched).layers.counts["stock"] == 4 + 3 * 3
    # So few layers, so little above stock, leave the whole call within the promise.
    assert not findings(patched).repeats


def _beyond_fp16(state):
    state["blocks.2.self_attn.norm_q.weight"] *= 2.0**17
    state["blocks.2.self_attn.norm_k.weight"] /= 2.0**17


@pytest.mark.parametrize("is_seen_by_trial", [True, False])
def test_a_value_that_is_not_finite_redoes_the_work_in_full(is_seen_by_trial, monkeypatch):
    model, stock = wan(_beyond_fp16, blocks=3)
    if not is_seen_by_trial:
        _find(monkeypatch, both=1)
        monkeypatch.setattr(timings, "LEAST_CHANNELS", 1024)
    ours = model.sample(patched := patch_model(stock), steps=1)
    assert ours.isfinite().all()
    assert torch.equal(ours, model.sample(patch_model(stock, precision="full"), steps=1))
    (reason,) = patched.get_attachment("halo").record(True).fallbacks
    assert reason == "a value was not finite, so the work was redone in full precision"


def test_it_is_redone_too_where_a_later_block_turns_out_not_to_be_captured():
    model, stock = wan(_beyond_fp16, blocks=3)
    stock.model.diffusion_model.blocks[2].ffn[0].register_forward_hook(lambda *given: None)
    ours = model.sample(patched := patch_model(stock), steps=1)
    assert ours.isfinite().all() and "the work was redone" in findings(patched).fallback_reason


@pytest.mark.plants_failure
@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("CUDA out of memory"), ValueError("no")])
def test_a_trial_that_fails_leaves_the_sampling_in_full_precision(fault, monkeypatch):
    def judge(trial):
        raise fault

    model, stock = wan()
    monkeypatch.setattr(LayerTrial, "judge", judge)
    ours = model.sample(patched := patch_model(stock), steps=1)
    assert torch.equal(ours, model.sample(patch_model(stock, precision="full"), steps=1))
    assert findings(patched).fallback_reason.endswith("the work was redone in full precision")


@pytest.mark.parametrize("attend", ["exact", "int8"])
def test_a_prompt_gives_the_same_bits_whatever_ran_before(attend, int8_kernel, monkeypatch):
    alone = WAN.sample(patch_model(WAN.load(BF16), attention=attend))
    patched = patch_model(WAN.load(BF16), attention=attend)
    with monkeypatch.context() as scope:
        _spoil(scope, range(0, 16, 3), 10)
        scope.setattr(sampling.AttentionTrial, "of_kernel", lambda *_: (None, lambda: 1))
        WAN.sample(patched, steps=1, cfg=2.0, seed=1)
        assert findings(patched).layers.refused
    assert torch.equal(WAN.sample(patched), alone)


@pytest.fixture
def int8_kernel(monkeypatch):
    """The kernel's twin in torch, which rounds as it does."""

    def kernel(q, k, v, scale):
        INT8_ATTENTION.reference.attend(q, k, v, out := q.new_empty(q.shape), q, q.shape[3] ** -0.5)
        return out

    monkeypatch.setattr(attention, "_INT8_KEYS", 20)
    monkeypatch.setattr(attention, "_int8_kernel", lambda *_: ("a twin", kernel))
    monkeypatch.setattr(attention, "choose", lambda *_, **__: "a twin")


def _sharp(state):
    state["blocks.1.self_attn.norm_q.weight"] *= 40


@pytest.mark.parametrize("is_fused", [True, False])
def test_int8_attention_leaves_exact_a_layer_above_the_limit(int8_kernel, is_fused, monkeypatch):
    model, stock = wan(_sharp, blocks=3)
    errors, attend = [], attention.Attention.attend

    def measured(self, q, k, v, scale, choice):
        result = attend(self, q, k, v, scale, choice)
        if k.shape == q.shape:
            exact = attention.exact_attention(q.float(), k.float(), v.float(), scale)
            errors.append(error(result, exact))
        return result

    monkeypatch.setattr(attention.Attention, "attend", measured)
    patched = patch_model(stock, tile_feed_forward=is_fused, attention="int8", precision="full")
    model.sample(patched, steps=3)
    assert [each > 0.0025 for each in errors] == [True, False, True] * 3, errors
    assert max(errors) < 0.03
    assert "limit of 3%: 2 within it, at up to " in summary(patched)
    assert "; 1 left exact, at up to " in summary(patched)


@pytest.mark.parametrize(("early", "repeats"), [(0.01, 1), (0.025, 0)])
def test_a_layer_that_passes_the_limit_late_is_exact_from_that_call_on(
    int8_kernel, early, repeats, monkeypatch
):
    """It is redone at once if it was near the limit, and otherwise with the whole call."""
    errors, of_kernel = iter([early, early, early, 0.05]), sampling.AttentionTrial.of_kernel

    def found(*arguments):
        result, error = of_kernel(*arguments)[0], next(errors)
        return result * (100 if error > 0.03 else 1), lambda: error

    monkeypatch.setattr(sampling.AttentionTrial, "of_kernel", found)
    ours = WAN.sample(
        patched := patch_model(stock := WAN.load(BF16), attention="int8", precision="full"), steps=2
    )
    assert findings(patched).int8_attention.counts == {"a twin": 1, "stock": 1}
    assert findings(patched).repeats == repeats
    assert error(ours, WAN.sample(stock, steps=2)) < 0.02


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_later_sampling_waits_only_for_layers_that_were_near_the_limit(
    int8_kernel, is_fused, monkeypatch
):
    events, of_kernel = [], sampling.AttentionTrial.of_kernel

    def found(*arguments):
        layer = events.count("ran") % 3
        events.append("ran")
        return of_kernel(*arguments)[0], lambda: events.append(layer) or (0.01, 0.025, 0.01)[layer]

    monkeypatch.setattr(sampling.AttentionTrial, "of_kernel", found)
    model, stock = wan(blocks=3)
    patched = patch_model(stock, tile_feed_forward=is_fused, attention="int8", precision="full")
    first, waiting = model.sample(patched, steps=1), ["ran", 0, "ran", 1, "ran", 2]
    assert events == waiting
    events.clear()
    assert torch.equal(model.sample(patched, steps=1), first)
    # A model that is not wholly fused may not be called twice.
    assert events == (["ran", "ran", 1, "ran", 0, 2] if is_fused else waiting)
    assert findings(patched).int8_attention.counts == {"a twin": 3}


def test_a_layer_that_no_longer_has_room_gives_the_bits_of_a_first_sampling(int8_kernel):
    model, stock = wan(blocks=3)
    model.sample(patched := patch_model(stock, attention="int8"), steps=1)
    assert not findings(patched).int8_attention.refused
    stock.model.diffusion_model.blocks[1].self_attn.norm_q.weight.mul_(40)
    fresh = patch_model(stock, attention="int8")
    assert torch.equal(model.sample(patched, steps=3), model.sample(fresh, steps=3))
    ours, theirs = findings(patched), findings(fresh)
    assert ours.repeats == theirs.repeats + 1
    assert ours.int8_attention.counts == {"a twin": 2, "stock": 1}
    assert ours.layers.chosen and replace(ours, repeats=theirs.repeats).lines() == theirs.lines()


def test_without_an_int8_kernel_fp16_sums_serve_within_the_same_limit(monkeypatch):
    monkeypatch.setattr(attention, "_INT8_KEYS", 20)
    monkeypatch.setattr(attention, "_int8_kernel", lambda *_: None)
    WAN.sample(patched := patch_model(WAN.load(torch.float16), attention="int8"), steps=1)
    assert findings(patched).int8_attention.counts == {"both": 2}
    assert "with fp16 sums in place of int8" in summary(patched)
    assert not patched.get_attachment("halo").notices
