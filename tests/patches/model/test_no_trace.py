"""Halo leaves a model as it found it, keeps none alive, and stays out of training."""

import copy
import gc
import weakref
from unittest import mock

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from halo_support.diffusion import FORMS, quantized_state, small_wan_lora, worst_token
from halo_support.zoo import MODELS

from comfy_halo.patches import patch_model

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")
WAN = MODELS["wan"]
ON_GPU = torch.cuda.is_available()


def loaded(form):
    state = WAN.state() if form is None else quantized_state(WAN.state(), FORMS[form], "blocks.")
    return WAN.load(torch.bfloat16 if ON_GPU else torch.float32, state)


def names(patcher):
    return [
        (name, type(module), sorted(vars(module))) for name, module in patcher.model.named_modules()
    ]


def cancel(*step):
    comfy.model_management.interrupt_current_processing()


@pytest.mark.parametrize("form", [None, "convrot"])
def test_the_tree_is_as_it_was_after_a_sampling_and_after_cancel(form):
    stock = loaded(form)
    want, before = WAN.sample(stock), names(stock)
    patched = patch_model(stock)
    WAN.sample(patched)
    assert names(stock) == before and not patched.object_patches
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        WAN.sample(patched, callback=cancel)
    assert names(stock) == before and torch.equal(WAN.sample(stock), want)
    (
        copy.deepcopy(patched.model.diffusion_model.blocks[0].norm3),
        copy.deepcopy(patched.model_options),
    )


def test_a_forward_that_a_pack_keeps_from_within_a_call_is_the_classs_afterwards():
    stock = loaded(None)
    block, patched = stock.model.diffusion_model.blocks[0], patch_model(stock)

    def wrap_once(executor, *args, **kwargs):
        if "wrapped" not in vars(block):
            inner = block.wrapped = block.forward
            block.forward = lambda *given, **more: inner(*given, **more)
        return executor(*args, **kwargs)

    want = WAN.sample(stock)
    patched.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrap_once)
    assert worst_token(WAN.sample(patched), want, 1) < 0.05
    assert torch.equal(WAN.sample(stock), want)


def with_a_pack(patcher):
    """Its callback and its wrapped function hold the model, as closures often do."""
    model = patcher.model
    patcher.set_model_attn2_patch(lambda given: given["x"] if model else None)
    slot = lambda function, *args, **keywords: model and function(*args, **keywords)  # noqa: E731
    patcher.model_options["transformer_options"]["optimized_attention_override"] = slot


@pytest.fixture
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize(
    ("form", "change"), [(None, None), ("fp8", None), ("convrot", with_a_pack)]
)
def test_a_dropped_model_is_freed_without_a_collection(form, change):
    patched = patch_model(loaded(form))
    if change:
        change(patched)
    WAN.sample(patched)
    report, modules = patched.get_attachment("halo"), [*patched.model.modules()]
    held = [weakref.ref(each) for each in (*modules, *patched.model.parameters())]
    del patched, modules
    comfy.model_management.cleanup_models()
    assert not [each() for each in held if each() is not None] and "blocks: fused" in report.summary


@pytest.mark.gpu
@pytest.mark.usefixtures("no_collection")
def test_twenty_switches_of_model_and_lora_leave_vram_as_it_was():
    def switch(turn):
        model = loaded((None, "convrot", "fp8")[turn % 3])
        model = comfy.sd.load_lora_for_models(model, None, small_wan_lora(), 1 + turn / 9, 0)[0]
        WAN.sample(patch_model(model))
        del model
        comfy.model_management.cleanup_models()
        return torch.cuda.memory_allocated()

    # The first of each form makes what lasts as long as the process, such as cuBLAS's workspace.
    settled = [*map(switch, range(3))][-1]
    assert [*map(switch, range(20))] == [settled] * 20


def test_training_keeps_its_gradient_checkpointing(on_cpu):
    def saved_bytes(patch):
        with torch.inference_mode(False), mock.patch("comfy.model_management.in_training", True):
            patcher, sizes = patch(loaded(None)), []
            network = patcher.model.diffusion_model.requires_grad_()
            for block in network.blocks:
                block.forward = lambda *given, inner=block.forward, **more: (
                    torch.utils.checkpoint.checkpoint(inner, *given, use_reentrant=False, **more)
                )

            def with_gradients(executor, *args, **kwargs):
                note = lambda tensor: sizes.append(tensor.nbytes) or tensor  # noqa: E731
                with (
                    torch.enable_grad(),
                    torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
                ):
                    return executor(*args, **kwargs).detach()

            patcher.add_wrapper(WrappersMP.DIFFUSION_MODEL, with_gradients)
            WAN.sample(patcher, steps=1)
        return sum(sizes)

    assert saved_bytes(patch_model) == saved_bytes(lambda patcher: patcher) > 0
