import functools
from dataclasses import replace

import pytest
import torch
from halo_support import seeded_vae

from comfy_halo.engine.ir import can_scale_pixels, stream_scales
from comfy_halo.engine.plan.plan import draft

# GroupNorm has 32 groups, and a space-to-depth step divides a width by four.
_NARROWEST = {"wan21": 8, "wan22": 8, "hunyuan15": 16}


@pytest.fixture(autouse=True)
def _inference_mode():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="session")
def narrow():
    """Gives a family's stock fp32 VAE on the CPU: the real classes, narrowed and seeded."""

    @functools.cache
    def build(family):
        dim = 16 if family.startswith("ltx") else _NARROWEST.get(family, 32)
        vae = seeded_vae(family, dim=dim, dtype=torch.float32, device="cpu")
        if family == "minimax":
            vae.first_stage_model.tile_size, vae.first_stage_model.tile_overlap_min = 48, 16
        return vae

    return build


@pytest.fixture
def force_plan(monkeypatch):
    """Gives a function that replaces the planner's choice, and returns the list of plans made."""
    from comfy_halo.patches.memory import vram

    def force(cuts, winograd=None, squeeze=None):
        plans = []

        def plan(call, vae, budget):
            target = replace(call.target, winograd=winograd or call.target.winograd)
            if winograd == 4:  # as on the tensor cores
                stream, pixels = bool(stream_scales(call.program)), can_scale_pixels(call.program)
                target = replace(target, scales_stream=stream, scales_pixels=pixels)
            drafted = draft(call._replace(target=target), cuts)
            floor, peak = drafted.liveness.max_step_bytes, drafted.liveness.peak
            room = squeeze and drafted.overhead.bytes + floor + int(squeeze * (peak - floor))
            plans.append(drafted.finish(room))
            return vram.Grant(plans[-1], budget)

        monkeypatch.setattr(vram, "load_and_plan", plan)
        return plans

    return force
