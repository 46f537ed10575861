"""Queueing a prompt starts the warm-up, and only a call waits for it. The driver is fake."""

import asyncio
import contextlib
import sys
import threading
from types import SimpleNamespace

import comfy.model_management as management
import pytest
import torch
from aiohttp import web
from halo_support import seeded_vae

from comfy_halo.kernels_native.catalog import variants_in
from comfy_halo.kernels_native.dispatch import end_warm_up, select, selftest
from comfy_halo.kernels_native.dispatch.registry import OPS
from comfy_halo.kernels_native.runtime import background, loader, nvrtc, prebuilt
from comfy_halo.nodes import _warm_up
from comfy_halo.patches import patch_vae

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
CARD = torch.device("cuda", 0)
WARM_UP = sys.modules[end_warm_up.__module__]
WITH_HALO = {"1": {"class_type": "VAELoader"}, "2": {"class_type": "HaloPatchVAE"}}


@pytest.fixture
def compiler(driver, monkeypatch):
    """Notes what it compiles, and on which thread. It waits while ``go`` is clear."""
    state = SimpleNamespace(go=threading.Event(), compiled=[], threads=set(), failing=set())
    state.tasks = []

    def compile_(self, variant, architecture):
        assert state.go.wait(20)
        if variant.name in state.failing:
            raise nvrtc.NvrtcError("a planted error")
        state.compiled.append(variant.name)
        state.threads.add(threading.current_thread())
        return nvrtc.Compiled(b"\x7fELF" + variant.name.encode(), "")

    monkeypatch.delenv("HALO_BACKEND", raising=False)
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", compile_)
    monkeypatch.setattr(prebuilt, "_import", lambda: "there is no built module")
    monkeypatch.setattr(selftest, "failures", lambda index, among: {})
    monkeypatch.setattr(management, "get_torch_device", lambda: CARD)
    monkeypatch.setattr(WARM_UP, "_started", {})
    monkeypatch.setattr(WARM_UP, "_tasks", lambda *_: state.tasks)
    monkeypatch.setattr(WARM_UP, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    state.go.set()
    yield state
    state.go.set()
    end_warm_up(CARD)
    finish()
    loader.compiler.cache_clear()


def queue(graph, **fields):
    handlers = []
    server = SimpleNamespace(app=web.Application(), add_on_prompt_handler=handlers.append)
    _warm_up.install(server)
    server.app.freeze()
    asyncio.run(server.app.startup())
    (handler,), body = handlers, {"prompt": graph, **fields}
    assert handler(body) is body


def finish():
    for worker in background._workers.get(0, ()):
        worker.join()


def select_all():
    return {name for op in OPS for name in select(CARD).select(op).kernels.variants}


@pytest.mark.parametrize("capability", [75, 86, 89, 90, 120])
def test_what_calls_need_is_compiled_once_and_no_more(driver, compiler, capability):
    driver.set(capabilities=capability)
    queue(WITH_HALO)
    queue(WITH_HALO)
    finish()
    ahead = list(compiler.compiled)
    assert ahead and not loader._device(0).functions
    assert threading.main_thread() not in compiler.threads
    select_all()
    assert compiler.compiled == ahead
    assert sorted(ahead) == sorted(loader._device(0).functions)


def test_tests_and_timings_follow_the_compiler_and_are_retried_until_they_answer(compiler):
    answers, seen = [None, None, False], []
    compiler.tasks += [lambda: seen.append(background.is_compiling(0)) or True]
    compiler.tasks += [lambda: answers.pop(0)]
    queue(WITH_HALO)
    WARM_UP._started[0][0].join(20)
    assert seen == [False] and not answers


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_call_ends_the_warm_up_without_waiting_for_the_compiler(compiler, is_compiled):
    asked = threading.Event()
    compiler.tasks += [asked.set]  # never an answer, as on a busy card
    if not is_compiled:
        compiler.go.clear()
    queue(WITH_HALO)
    assert asked.wait(20 if is_compiled else 0.2) == is_compiled
    end_warm_up(CARD)
    assert not WARM_UP._started[0][0].is_alive()


def test_a_forced_back_end_gets_its_own_kernels(compiler, monkeypatch):
    monkeypatch.setenv("HALO_BACKEND", "mma")
    queue(WITH_HALO)
    finish()
    assert set(variants_in("conv_mma")) <= set(compiler.compiled)
    assert not set(variants_in("conv_wgmma")) & set(compiler.compiled)


def test_the_patch_node_does_not_wait_for_the_compiler(compiler):
    vae = seeded_vae("wan21", dim=16, device="cpu", dtype=torch.float16)
    vae.device = CARD
    compiler.go.clear()
    queue(WITH_HALO)
    patch = patch_vae(vae).halo
    assert patch.summary.endswith("run on Halo, once its kernels are compiled and tested.")
    assert not compiler.compiled
    compiler.go.set()
    finish()
    assert patch.summary.endswith("run on Halo.")


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_call_that_overtakes_it_compiles_nothing_twice(compiler, kernel_cache, is_writable):
    if not is_writable:
        kernel_cache.touch()
    queue(WITH_HALO)
    needed = select_all()
    finish()
    assert sorted(compiler.compiled) == sorted(needed)


def test_a_kernel_that_does_not_compile_is_reported_by_the_call(compiler):
    compiler.failing.add("halo_norm_f1")
    queue(WITH_HALO)
    finish()
    assert "halo_frame_io_emit" in compiler.compiled
    assert "a planted error" in select(CARD).reason


def test_a_prompt_in_automatic_mode_starts_it(compiler):
    queue({"1": {"class_type": "VAEDecode"}}, extra_data={"halo_automatic": True})
    finish()
    assert compiler.compiled


@pytest.mark.parametrize("graph", [{"1": {"class_type": "VAEDecode"}}, {"1": None}, {}, [], None])
def test_other_prompts_start_nothing(compiler, graph):
    queue(graph)
    assert not background._workers


@pytest.mark.parametrize(
    ("name", "value"),
    [("HALO_DISABLE_KERNELS", "1"), ("HALO_BACKEND", "torch"), ("HALO_BACKEND", "a typo")],
)
def test_nothing_is_compiled_for_kernels_that_are_off(compiler, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    queue(WITH_HALO)
    assert not background._workers
