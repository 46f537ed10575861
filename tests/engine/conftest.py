import functools

import pytest
import torch
from halo_support import FAMILIES, seeded_vae

from comfy_halo.engine.execute.runner import into, run
from comfy_halo.engine.ir.axes import Size
from comfy_halo.engine.ir.program import Program, lowest_size, output_size
from comfy_halo.engine.ir.target import Target
from comfy_halo.engine.plan.plan import Problem, draft
from comfy_halo.engine.plan.tiling import Tiling
from comfy_halo.kernels_native.dispatch.backend import Backend

NARROW = {"wan21": 16, "seedvr2": 32}


@pytest.fixture(autouse=True)
def _inference_mode():
    with torch.inference_mode():
        yield


@functools.cache
def _narrow_vae(family):
    return seeded_vae(family, dim=NARROW[family], dtype=torch.float32, device="cpu")


@pytest.fixture(params=NARROW)
def vae(request):
    """A stock fp32 VAE on the CPU: the real architecture, narrowed, with seeded weights."""
    return _narrow_vae(request.param)


@functools.cache
def _program(family, operation):
    from comfy_halo.patches.families import recognise

    spec = FAMILIES[family]
    with spec.architecture(spec.dim) as build, torch.device("meta"):
        program = getattr(getattr(recognise(build()), operation), "program", None)
    return program if isinstance(program, Program) else None


@pytest.fixture(scope="session")
def call_of():
    """Gives the call of a family at its released width, which takes no weights. The size is at the
    lowest rate and resolution. None for a network that is not convolutional, or is left to
    ComfyUI."""

    def make(family, operation, frames, height, width, backend="mma"):
        if (program := _program(family, operation)) is None:
            return None
        lowest = lowest_size(program, Size(129, 1024, 1024))
        rate, side = 128 // (lowest.frames - 1), 1024 // lowest.height
        target = Target(Backend(backend), FAMILIES[family].dtype, torch.float16, 4)
        return Problem(
            program, Size(1 + rate * (frames - 1), side * height, side * width), 1, target
        )

    return make


@pytest.fixture
def spilling():
    """Gives a function that runs a banded Wan decode whose buffers wait in RAM."""
    from comfy_halo.patches.families import recognise
    from comfy_halo.patches.vae.lent_weights import LentWeights

    def decode(device, backend="torch", spills=True, **options):
        device = torch.device(device)
        dtype = torch.float32 if backend == "torch" else torch.float16
        model = _model_on(device, dtype)
        program, size = recognise(model).decode.program, Size(2, 5, 2)
        drafted = draft(
            Problem(program, size, 1, Target(Backend(backend), dtype, dtype)), Tiling(4, 2)
        )
        plan = drafted.finish(drafted.least_budget if spills else None)
        assert bool(plan.placement.host_bytes) == spills
        latent = torch.randn(1, *size, 16, generator=torch.Generator().manual_seed(0))
        result = torch.full((1, *output_size(program, size), 3), torch.nan)
        assert run(plan, LentWeights(model, device, dtype), device, latent, into(result), **options)
        return result

    return decode


@functools.cache
def _model_on(device, dtype):
    return seeded_vae("wan21", dim=16, dtype=dtype, device="cpu").first_stage_model.to(device)
