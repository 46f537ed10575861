"""The RAM that a call may count on."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from comfy_halo.patches.memory import ram

GIB = 2**30
V2 = {
    "memory.max": 8 * GIB,
    "memory.current": 7 * GIB,
    "memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}",
    "memory.swap.max": GIB,
    "memory.swap.current": 0,
}
V1 = {
    "memory.limit_in_bytes": 8 * GIB,
    "memory.usage_in_bytes": 7 * GIB,
    "memory.stat": f"active_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {2 * GIB}",
    "memory.memsw.limit_in_bytes": 9 * GIB,
    "memory.memsw.usage_in_bytes": 7 * GIB,
}


@pytest.mark.parametrize(
    ("membership", "folder", "files", "expected"),
    [
        ("0::/", "", V2, (4, 1)),
        ("0::/pods/one/worker", "pods/one", V2, (4, 1)),
        ("5:cpu:/docker/abc\n4:memory:/docker/abc", "memory", V1, (4, 1)),
        ("0::/", "", V2 | {"memory.max": "max"}, (64, 16)),
        ("0::/", "", V2 | {"memory.swap.max": "max"}, (4, 16)),
    ],
)
def test_a_containers_limit_counts(
    machine, monkeypatch, tmp_path, membership, folder, files, expected
):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (tmp_path / folder / name).write_text(f"{value}\n")
    (tmp_path / "self").write_text(membership)
    monkeypatch.setattr(ram, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(ram, "_CGROUPS", tmp_path)
    machine.swap = 16 * GIB
    assert ram.measure() == tuple(GIB * n for n in expected)


@pytest.mark.parametrize("knows_containers", [False, True])
def test_a_container_loses_only_the_cached_outputs_that_are_needed(
    machine, monkeypatch, tmp_path, knows_containers
):
    """The cache is as ComfyUI's: it drops outputs until its own measure reaches the target."""
    cached = 6

    def account():
        (tmp_path / "memory.current").write_text(f"{(1 + cached) * GIB}")
        machine.ram = (63 - cached) * GIB

    def available():
        return (7 - cached) * GIB if knows_containers else machine.ram

    def release(target):
        nonlocal cached
        before = cached
        while available() < target and cached:
            cached -= 1
            account()
        return (before - cached) * GIB

    account()
    (tmp_path / "memory.max").write_text(f"{8 * GIB}")
    (tmp_path / "self").write_text("0::/")
    monkeypatch.setattr(ram, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(ram, "_CGROUPS", tmp_path)
    monkeypatch.setattr("comfy.memory_management.extra_ram_release", release)
    module = SimpleNamespace(virtual_memory_available=available) if knows_containers else None
    monkeypatch.setitem(sys.modules, "comfy.system_memory", module)
    assert ram.shortfall(ram.Need(resident=3 * GIB, pageable=0)) == 0
    assert cached == 4


def test_swap_that_windows_cannot_measure_is_not_counted_on(machine, monkeypatch):
    def swap_memory():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    machine.ram = 4 * GIB
    assert ram.shortfall(ram.Need(resident=3 * GIB, pageable=GIB)) == 0
    assert ram.shortfall(ram.Need(resident=3 * GIB, pageable=2 * GIB)) == GIB


def test_windows_refuses_no_result_since_its_page_file_grows(machine, monkeypatch):
    machine.ram = GIB
    assert not ram.can_hold(2 * GIB)
    monkeypatch.setattr(ram.management, "WINDOWS", True)
    assert ram.can_hold(2 * GIB)


def test_the_result_may_be_swapped_out_and_the_working_set_may_not(machine):
    machine.ram, machine.swap = 4 * GIB, 8 * GIB
    assert ram.shortfall(ram.Need(resident=3 * GIB, pageable=9 * GIB)) == 0
    assert ram.shortfall(ram.Need(resident=3 * GIB, pageable=10 * GIB)) == GIB
    assert ram.shortfall(ram.Need(resident=6 * GIB, pageable=0)) == 2 * GIB
