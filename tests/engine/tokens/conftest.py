import pytest
import torch
from halo_support import transformers
from halo_support.plain_ltx25 import PlainLTX25

from comfy_halo.engine import tokens
from comfy_halo.engine.execute import into
from comfy_halo.patches.memory import COMFY_PINNING
from comfy_halo.patches.vae.lent_weights import LentWeights

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _inference_mode():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="session")
def plain_ltx25():
    model = PlainLTX25(transformers.SMALL_LTX25).eval().requires_grad_(False)
    model.load_state_dict(transformers.seeded_transformer(model, torch.bfloat16))
    return model


@pytest.fixture
def run_plan(poisoned_arena):
    """Gives a function that decodes a latent with a plan, to `[N, C, T, H, W]`."""

    def run(model, network, plan, latent):
        program, dtype = network.program, plan.target.dtype
        result = torch.full((len(latent), *program.output_size(plan.size), 3), torch.nan)
        clips = network.prepare(latent, CPU, dtype).movedim(1, -1)
        weights, shares = LentWeights(model, CPU, dtype, network.derived), []
        assert tokens.run(plan, weights, CPU, clips, into(result), shares.append, COMFY_PINNING)
        assert shares == sorted(shares) and 0 <= shares[0] <= shares[-1] <= 1
        return result.movedim(-1, 1)

    return run
