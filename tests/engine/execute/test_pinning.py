"""Pinned memory stays within ComfyUI's limit, and a run is right without it or NVIDIA's driver."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from comfy_halo.engine.execute import pinned, pinned_pool, spill
from comfy_halo.kernels_native.dispatch.selection import select
from comfy_halo.kernels_native.runtime import driver

MIB = 1 << 20
CUDA = torch.device("cuda", 0)
OTHERS = 3 * MIB


@pytest.fixture
def management(monkeypatch):
    import comfy.model_management as management

    pinned_pool.clear()
    monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 1 << 32)
    monkeypatch.setattr(management, "TOTAL_PINNED_MEMORY", OTHERS)
    monkeypatch.setattr(management, "current_loaded_models", [])
    yield management
    pinned_pool.clear()


@pytest.fixture
def pinning(management):
    from comfy_halo.patches.memory.pinning import COMFY_PINNING

    return COMFY_PINNING


@pytest.fixture
def registered(monkeypatch):
    """A CUDA runtime that only keeps a table of what is pinned."""
    table = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: table.update({address: size}) or 0,
        cudaHostUnregister=lambda address: table.pop(address) and 0,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return table


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(driver, "_library", mock.Mock(side_effect=driver.DriverError))


# ComfyUI's limit is -1 under --disable-pinned-memory.
@pytest.mark.parametrize(("limit", "expected"), [(-1, 0), (4, 0), (8, 4), (11, 8), (99, 8)])
def test_as_much_is_pinned_as_the_limit_allows(management, pinning, registered, limit, expected):
    management.MAX_PINNED_MEMORY = limit * MIB
    memory = pinned.PinnedMemory(8 * MIB, CUDA, 4, pinning)
    assert sum(size for _, size in memory.pieces(0, 8 * MIB)) == 8 * MIB
    assert sum(registered.values()) == management.TOTAL_PINNED_MEMORY - OTHERS == expected * MIB
    memory.close()
    memory.close()
    assert not registered and management.TOTAL_PINNED_MEMORY == OTHERS


def test_the_pool_lends_again_and_keeps_no_more_than_its_limit(
    management, pinning, registered, monkeypatch
):
    monkeypatch.setattr(pinned_pool, "_MOST_BYTES", 8 * MIB)
    first, second, third = (pinned_pool.borrow(2 * MIB, 2, CUDA, pinning) for _ in range(3))
    large = pinned_pool.borrow(3 * MIB, 2, CUDA, pinning)
    for memory in (first, second, third, large):
        pinned_pool.give_back(memory)
    assert sum(registered.values()) == management.TOTAL_PINNED_MEMORY - OTHERS == 8 * MIB
    assert pinned_pool.borrow(MIB, 2, CUDA, pinning) is second
    second.close()
    pinned_pool.clear()
    assert not registered and management.TOTAL_PINNED_MEMORY == OTHERS


def test_idle_models_are_unpinned_to_make_room(management, pinning, monkeypatch):
    def unpin(size, subsets, current_prompt, active, registrations):
        assert not active
        freed, management.TOTAL_PINNED_MEMORY = management.TOTAL_PINNED_MEMORY, 0
        return freed

    monkeypatch.setattr(management, "free_model_pins", unpin)
    management.MAX_PINNED_MEMORY = 4 * MIB
    assert pinning.reserve(2 * MIB) and management.TOTAL_PINNED_MEMORY == 2 * MIB


def test_a_refusal_is_cleared_on_the_thread_that_met_it(
    management, pinning, registered, monkeypatch
):
    threads = []
    torch.cuda.cudart().cudaHostRegister = lambda *_: threads.append(threading.get_ident()) or 2
    monkeypatch.setattr(
        pinned, "_clear_last_error", lambda _: threads.append(threading.get_ident())
    )
    memory = pinned.PinnedMemory(MIB, CUDA, 1, pinning)
    assert len(memory.whole()) == MIB
    memory.close()
    assert len(threads) == 2 and threads[0] == threads[1]
    assert management.TOTAL_PINNED_MEMORY == OTHERS


def test_torchs_back_end_spills_on_torchs_streams(spilling, no_driver, monkeypatch):
    expected, choose = spilling("cpu", spills=False), spill._copy_stream
    for name in ("current_stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(spill, "_copy_stream", lambda a, b, _, native: choose(a, b, CUDA, native))
    assert torch.equal(spilling("cpu"), expected)
    assert torch.cuda.current_stream().wait_event.called


@pytest.mark.gpu
def test_torchs_back_end_needs_no_driver_on_a_gpu(spilling, no_driver):
    torch.testing.assert_close(spilling(CUDA), spilling(CUDA, spills=False), rtol=0, atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [-1, OTHERS + MIB, 1 << 32])
def test_a_run_gives_back_what_it_pinned(spilling, management, pinning, limit):
    backend, counts = select(CUDA, torch.float16).name, []
    management.MAX_PINNED_MEMORY = limit
    result = spilling(
        CUDA,
        backend,
        pinning=pinning,
        on_progress=lambda done: counts.append(management.TOTAL_PINNED_MEMORY),
    )
    assert OTHERS < max(counts) <= limit if limit > 0 else max(counts) == OTHERS
    pinned_pool.clear()
    assert management.TOTAL_PINNED_MEMORY == OTHERS
    assert torch.equal(result, spilling(CUDA, backend, spills=False))


@pytest.mark.gpu
def test_a_refused_registration_harms_neither_the_call_nor_later_ones(
    spilling, management, pinning, monkeypatch
):
    backend, runtime, errors = select(CUDA, torch.float16).name, torch.cuda.cudart(), []
    expected = spilling(CUDA, backend)

    def register_nothing(address, size, flags):
        """The real runtime refuses a null address, and keeps the error for the thread."""
        errors.append(int(runtime.cudaHostRegister(0, size, flags)))
        return errors[-1]

    with monkeypatch.context() as refusing:
        refuser = mock.Mock(wraps=runtime, cudaHostRegister=register_nothing)
        refusing.setattr(torch.cuda, "cudart", lambda: refuser)
        assert torch.equal(spilling(CUDA, backend, pinning=pinning), expected)
        # That was on the pinning threads. This thread must come through one as well.
        assert not pinned._register(0, MIB, CUDA)
    assert len(errors) > 3 and all(errors)
    assert torch.ones(4, device=CUDA).sum().item() == 4
    assert torch.equal(spilling(CUDA, backend, pinning=pinning), expected)
    pinned_pool.clear()
    assert management.TOTAL_PINNED_MEMORY == OTHERS
