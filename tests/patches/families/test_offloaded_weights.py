"""ComfyUI casts offloaded weights into a few reused buffers, and one filter takes several."""

import comfy.model_management
import comfy.ops
import pytest
import torch
from halo_support import latent_for, seeded_vae

from comfy_halo.engine.execute.runner import into, run
from comfy_halo.engine.ir import Size
from comfy_halo.engine.ir.program import output_size
from comfy_halo.engine.plan import Problem
from comfy_halo.engine.plan.search import fit
from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import parity_check
from comfy_halo.patches.vae.lent_weights import LentWeights
from comfy_halo.patches.vae.reading import network_of
from comfy_halo.patches.vae.targets import choose


@pytest.mark.usefixtures("as_comfyuis_own")
@pytest.mark.parametrize("family", ["sd", "seedvr2"])
def test_a_weight_outlasts_the_next_cast(narrow, monkeypatch, family):
    vae = narrow(family)
    latent, patched = latent_for(vae, 2, 2, 3), patch_vae(vae)
    expected = vae.decode(latent)
    # The first-call check runs stock's code, which this cast would break.
    monkeypatch.setattr(parity_check, "disagreement", lambda *_: None)
    cast, buffer = comfy.ops.cast_bias_weight, torch.empty(1 << 22)

    def into_one_buffer(*arguments, **options):
        weight, bias, _ = cast(*arguments, **options)
        lent = buffer.fill_(torch.nan)[: weight.numel()].view(weight.shape).copy_(weight)
        return lent, bias, ("a stream", None, None)

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", into_one_buffer)
    result = patched.decode(latent)
    assert not records.latest()["ran_stock"]
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [1, 2])
def test_weights_left_in_ram_give_the_same_bits(monkeypatch, streams):
    monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", streams)
    monkeypatch.setattr(comfy.model_management, "STREAMS", {})
    monkeypatch.setattr(comfy.model_management, "stream_counters", {})
    monkeypatch.setattr(comfy.ops.args, "cuda_malloc", False)
    vae, device = seeded_vae("sd", dim=64), torch.device("cuda", 0)
    network = network_of(vae.first_stage_model, "decode")
    target = choose(network.program, device, vae.vae_dtype, "full", room=0).target
    clips = network.preprocess(latent_for(vae, 1, 9, 13)).movedim(1, -1)
    call = Problem(network.program, Size(1, 9, 13), 1, target)

    def decode(weights_on):
        model = vae.first_stage_model.to(weights_on)
        result = torch.full((1, *output_size(call.program, call.size), 3), torch.nan)
        weights = LentWeights(model, device, vae.vae_dtype, network.derived)
        run(fit(call, None), weights, device, clips, into(result))
        return result

    resident = decode(device)
    assert torch.equal(decode("cpu"), resident) and torch.equal(decode("cpu"), resident)
