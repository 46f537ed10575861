"""A step that is replayed from another block's trace gives what it would have by itself."""

import pytest
import torch
from halo_support.blocks import BLOCKS, Case, error, summary

from comfy_halo.kernels_native.runtime import Trace
from comfy_halo.patches import patch_model
from comfy_halo.patches.model.attention import SLOT
from comfy_halo.patches.model.blocks import lender, replay, steps

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.fixture
def played(monkeypatch):
    """For each step, whether it was replayed."""
    log, perform, play = [], steps.Steps.perform, Trace.play

    def performing(self, *arguments):
        log.append(False)
        perform(self, *arguments)

    def playing(self, *arguments):
        log[-1] = True
        play(self, *arguments)

    monkeypatch.setattr(steps.Steps, "perform", performing)
    monkeypatch.setattr(Trace, "play", playing)
    return log


def stored(block):
    return [getattr(each, "_qdata", each) for each in block.parameters()]


def shuffled(case):
    """With other weights, of the same distribution."""
    for tensor in filter(torch.Tensor.dim, stored(case.block)):
        bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        bits.copy_(bits.flip(-1))
    return case


def replayed_on_another_block(name, form, device, played, dtype=None, **options):
    first, second = Case(name, form, device, dtype), shuffled(Case(name, form, device, dtype))
    patched = patch_model(first.patcher, **options)
    for _ in range(2):
        first.run(patched)
    for tensor in stored(first.block):
        tensor.view(-1).view(torch.uint8).fill_(255)
    moved = patched.clone(model_override=second.patcher.get_clone_model_override())
    played.clear()
    result = second.run(moved)
    assert played and all(played) and "block: fused" in summary(moved)
    return second, result


@pytest.mark.no_emulation
@pytest.mark.parametrize("form, tile", [(None, 64), ("convrot", 4608), ("fp8", 64)])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_trace_serves_another_block(
    device, name, form, tile, played, poisoned_arena, monkeypatch
):
    monkeypatch.setattr(steps, "TILE", tile)
    case, result = replayed_on_another_block(name, form, device, played)
    exact = shuffled(Case(name, None, device, torch.float32))
    if form != "convrot":  # whose rotation a flip does not commute with
        assert error(result, exact.run()) <= 1.05 * error(case.run(), exact.run()) + 1e-5
    monkeypatch.setattr(replay.Traces, "run", lambda self, work, *rest: work())
    assert torch.equal(result, case.run(patch_model(case.patcher)))


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_launches_are_replayed_at_their_new_addresses(device, played):
    case, result = replayed_on_another_block("qwen-image", "int8", device, played, torch.float16)
    assert error(result, case.run()) < 0.02


@pytest.mark.no_emulation
def test_converted_weights_are_replayed(device, played, monkeypatch):
    monkeypatch.setattr(lender, "CONVERTED_TOKENS", 100)
    monkeypatch.setattr("comfy_halo.patches.model.blocks.forward._CONVERTED_CHANNELS", 256)
    case, result = replayed_on_another_block("h3", None, device, played, convert_to_int8=True)
    assert 0 < error(result, case.run()) < 0.03


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
class TestBetweenCalls:
    def test_a_lora_that_arrives_later_acts(self, device, played):
        case = Case("wan", None, device)
        patched = patch_model(case.patcher)
        before = [case.run(patched) for _ in range(3)][-1]
        case.block.ffn[0].weight_function = [lambda weight: weight * 2]
        played.clear()
        result = case.run(patched)
        assert played == [True, True, False]
        assert error(result, case.run()) < 1e-5 < error(before, case.run())

    @pytest.mark.parametrize("name", ["qwen-image-edit", "flux-double"])
    def test_modulation_follows_the_timestep_and_a_later_lora(self, device, played, name):
        case = Case(name, "fp8", device)
        patched = patch_model(case.patcher)
        before = [case.run(patched) for _ in range(3)][-1]
        key = "vec" if "flux" in name else "temb"
        later = {key: case.inputs()[key].flip(1)}
        played.clear()
        assert error(case.run(patched, **later), case.run(**later)) < 0.01
        assert played == [True] * 4 and error(before, case.run(**later)) > 0.1

        layer = case.block.img_mod.lin if "flux" in name else case.block.img_mod[1]
        layer.weight_function = [lambda weight: weight * 2]
        played.clear()
        assert error(case.run(patched), case.run()) < 0.01
        assert played == [False, True, True, True] and error(before, case.run()) > 0.1

    def test_another_nodes_attention_is_called_each_time(self, device, played):
        case, factor = Case("wan", None, device), 1
        other = case.patcher.clone()
        options = other.model_options["transformer_options"]
        options[SLOT] = lambda function, *given, **named: factor * function(*given, **named)
        patched = patch_model(other)
        for factor in (1, 2, 3):  # noqa: B007
            played.clear()
            assert error(case.run(patched), case.run(other)) < 1e-5
        assert all(played)

    def test_old_forms_are_forgotten(self, device, monkeypatch):
        monkeypatch.setattr(replay, "_MOST_FORMS", 4)
        case = Case("wan", None, device)
        patched = patch_model(case.patcher)
        for tokens in range(2, 12):
            case.run(patched, context=torch.ones(2, tokens, 256))
        shared = patched.object_patches["diffusion_model.forward"]._shared
        assert 0 < len(shared.traces._traces) <= 4
