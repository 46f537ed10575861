"""ComfyUI runs one thread for each GPU, and they share the engine's caches."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from comfy_halo.engine.execute import arena
from comfy_halo.engine.execute.runner import into, run
from comfy_halo.engine.ir.axes import Size
from comfy_halo.engine.ir.program import output_size
from comfy_halo.engine.ir.target import Target
from comfy_halo.engine.plan.plan import Problem
from comfy_halo.engine.plan.search import fit
from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.patches.families import recognise
from comfy_halo.patches.vae.lent_weights import LentWeights

CPU = torch.device("cpu")


def test_two_threads_plan_and_run_one_problem_in_step(vae):
    model, size = vae.first_stage_model, Size(2, 2, 5)
    target = Target(Backend("torch"), torch.float32, torch.float32)
    problem = Problem(recognise(model).decode.program, size, 1, target)
    latents = torch.randn(2, 1, 16, *size, generator=torch.Generator().manual_seed(0))
    both = threading.Barrier(2, timeout=30)

    @torch.inference_mode()
    def decode(latent):
        both.wait()
        fit(problem, None)
        both.wait()
        plan = fit(problem, None)
        result = torch.full((1, *output_size(problem.program, size), 3), torch.nan)
        weights, clips = LentWeights(model, CPU, torch.float32), latent.movedim(1, -1)
        run(plan, weights, CPU, clips, into(result), on_progress=lambda done: both.wait())
        return plan, result

    with ThreadPoolExecutor(2) as threads:
        plans, results = zip(*threads.map(decode, latents), strict=True)
    assert plans[0] is plans[1] and gc.isenabled()
    for latent, result in zip(latents, results, strict=True):
        torch.testing.assert_close(result, model.decode(latent).movedim(1, -1), rtol=0, atol=2e-4)


def test_a_kept_traceback_does_not_keep_the_arena(spilling, monkeypatch):
    close, storages = arena.Arena.close, []

    def note_and_close(self):
        storages.append(StorageWeakRef(self.bytes.untyped_storage()))
        close(self)

    def cancel(done):
        if done > 0.1:
            raise InterruptedError

    monkeypatch.setattr(arena.Arena, "close", note_and_close)
    with pytest.raises(InterruptedError) as kept:
        spilling("cpu", on_progress=cancel)
    assert kept.tb and storages[0].expired()
