"""What selection, the self-test and the timings conclude, and for how long, on a fake driver."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import architectures
import pytest
import torch
from halo_support import FAMILIES
from halo_support.kernels import linears_on

from comfy_halo.kernels_native import settings
from comfy_halo.kernels_native.catalog import sources
from comfy_halo.kernels_native.catalog.variants import KERNEL_GROUPS, QUANTIZE_KERNELS, VARIANTS
from comfy_halo.kernels_native.dispatch import (
    autotune,
    rates,
    selection,
    selftest,
    trial_layer,
    tuner,
)
from comfy_halo.kernels_native.norm import NORM
from comfy_halo.kernels_native.runtime import disk_cache, loader, nvrtc, prebuilt
from comfy_halo.kernels_native.runtime import driver as driver_module

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
CARD, SECOND_CARD = torch.device("cuda", 0), torch.device("cuda", 1)
LAYER = replace(autotune.FP16_ACCUMULATE_SHAPE, in_channels=96, out_channels=96)
FP8_QUANTIZERS = [QUANTIZE_KERNELS[True, vectorised] for vectorised in (False, True)]


class Machine:
    """An sm_89 card and an sm_86 one, with a built module. Cases and timings are only counted."""

    def __init__(self, driver, patch):
        self.driver, self.patch = driver, patch
        self.checked, self.timed = [], []
        self.during_check = self.during_timing = lambda *_: None
        self.refusals = 0
        self.tile_seconds = lambda config: 2
        driver.set(capabilities=89)
        for name in ("HALO_BACKEND", "HALO_FORCE_FP16_ACCUMULATE"):
            patch.delenv(name, raising=False)
        patch.setattr(driver_module, "_NVML_NAME", str(driver.path))
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(torch.cuda, "memory_stats", lambda device: {"num_ooms": self.refusals})
        patch.setattr(selftest, "check", self._check)
        patch.setattr(trial_layer, "seconds", self._seconds)
        for name in ("current_stream", "default_stream"):
            patch.setattr(torch.cuda, name, lambda device: 0)
        patch.setattr(nvrtc.Nvrtc, "image", lambda *_: (b"\x7fELF", False))
        self.build(80, 89)
        self.restart()

    def build(self, *capabilities, cuda_version=13000):
        kernels = {
            name: (sources.digest(variant.source()), images)
            for name, variant in VARIANTS.items()
            if (
                images := architectures.images(
                    capabilities, variant.min_capability, variant.architecture_specific
                )
            )
        }
        self.module = SimpleNamespace(
            cuda_version=cuda_version,
            families=KERNEL_GROUPS,
            kernels=kernels,
            function=lambda name: 1,
        )
        self.patch.setattr(prebuilt, "_import", lambda: self.module)

    def restart(self):
        self.patch.setattr(loader, "_devices", {})
        self.patch.setattr(selection, "_backends", {})
        self.patch.setattr(selftest, "_verdicts", {})
        self.patch.setattr(tuner, "_known", {})
        self.patch.setattr(tuner, "_starved", set())
        self.checked.clear()
        self.timed.clear()

    def first_call(self, device=CARD):
        return selection.select(device, torch.float16).name, autotune.cudnn_is_faster(LAYER, device)

    def _check(self, case, device):
        self.checked.append((device.index, case))
        return self.during_check(case)

    def _seconds(self, config, frame, device):
        self.timed.append(device.index)
        self.during_timing()
        if not config.is_native or config.shape.fp16_accumulate:
            return 1
        return self.tile_seconds(config)


@pytest.fixture
def machine(driver, monkeypatch):
    return Machine(driver, monkeypatch)


def raising(error):
    def fail(*arguments):
        raise error

    return fail


CHANGES = {
    "source": lambda m: m.patch.setattr(disk_cache, "_SOURCE_DIGEST", "edited"),
    "card": lambda m: m.driver.set(capabilities=120),
    "driver": lambda m: m.driver.set(driver_version=13010),
    "driver's release": lambda m: m.driver.set(driver_release=581),
    "torch": lambda m: m.patch.setattr(torch, "__version__", "9.0"),
    "route": lambda m: m.patch.setenv("HALO_COMPILE_ROUTE", "nvrtc"),
    "architecture": lambda m: m.build(80),
    "toolkit": lambda m: m.build(80, 89, cuda_version=12080),
}


@pytest.mark.parametrize("change", CHANGES)
def test_findings_outlive_a_restart_but_no_change_to_what_was_tested(machine, change):
    assert machine.first_call() == ("mma", True) and machine.checked and machine.timed
    machine.restart()
    assert machine.first_call() == ("mma", True) and not machine.checked and not machine.timed
    CHANGES[change](machine)
    machine.restart()
    assert machine.first_call() == ("mma", True) and machine.checked and machine.timed


def test_another_route_in_the_same_process_is_tested_anew(machine):
    machine.first_call()
    machine.during_check = lambda case: "wrong" if "halo_conv_pack" in case.kernels else None
    assert selection.select(CARD, torch.float16).name == "mma"
    CHANGES["route"](machine)
    backend = selection.select(CARD, torch.float16)
    assert backend.name == "cudnn" and "failed its self-test on this card (wrong)" in backend.reason


def test_a_failure_lasts_until_a_restart(machine):
    machine.during_check = lambda case: "wrong"
    assert selection.select(CARD, torch.float16).name == "torch"
    machine.during_check = lambda case: None
    assert selection.select(CARD, torch.float16).name == "torch"
    machine.restart()
    assert selection.select(CARD, torch.float16).name == "mma"


@pytest.mark.parametrize(("built", "is_tested"), [(90, False), (80, True)])
def test_hopper_is_spared_the_self_test_only_on_its_own_machine_code(machine, built, is_tested):
    machine.driver.set(capabilities=90)
    machine.build(built)
    assert selection.select(CARD, torch.float16).name == "wgmma"
    assert bool(machine.checked) == is_tested


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: out of memory"),
        MemoryError(),
    ],
)
def test_a_passing_error_is_no_verdict(machine, error):
    def calls():
        yield lambda: selection.select(CARD, torch.float16).name == "mma"
        yield lambda: linears_on(CARD, True).name == "mma"
        yield lambda: autotune.cudnn_is_faster(LAYER, CARD)

    machine.during_check = machine.during_timing = raising(error)
    for call in calls():
        with pytest.raises(type(error)):
            call()
    machine.during_check = machine.during_timing = lambda *_: None
    assert all(call() for call in calls())


def test_only_a_refused_launch_is_an_error_that_fails_a_case():
    def check(error):
        return selftest.check(selftest.CASES[0]._replace(run=raising(error)), CARD)

    assert "too many resources" in check(driver_module.DriverError("too many resources"))
    with pytest.raises(RuntimeError, match="out of memory"):
        check(RuntimeError("CUDA error: out of memory"))


def test_a_module_that_finds_no_memory_to_load_into_is_asked_again(machine):
    machine.module.function = raising(RuntimeError("cudaErrorMemoryAllocation"))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        selection.select(CARD, torch.float16).select(NORM)
    machine.module.function = lambda name: 1
    assert selection.select(CARD, torch.float16).name == "mma"
    assert loader.route(0) == "built module"


def test_a_timing_is_taken_only_where_there_is_room(machine):
    for ask in (
        lambda room: autotune.cudnn_is_faster(LAYER, CARD, room=room),
        lambda room: autotune.fp16_accumulate_pays(CARD, room=room),
    ):
        assert ask(0) is None and ask(40 << 20) is None and not machine.timed
        assert ask(400 << 20) is True and machine.timed
        machine.restart()
        assert ask(0) is True and not machine.timed


def test_a_timing_in_which_cudnn_was_refused_memory_is_not_kept(machine):
    machine.during_timing = lambda: setattr(machine, "refusals", machine.refusals + 1)
    autotune.cudnn_is_faster(LAYER, CARD)
    assert autotune.cudnn_is_faster(LAYER, CARD, room=0) is None
    machine.during_timing = lambda: None
    assert autotune.cudnn_is_faster(LAYER, CARD) is True
    machine.restart()
    assert autotune.cudnn_is_faster(LAYER, CARD, room=0) is None


@pytest.mark.parametrize(("rows_seconds", "wins"), [(1.5, True), (1.98, False), (3, False)])
def test_a_tile_that_clearly_wins_its_timing_runs_every_layer_like_it(machine, rows_seconds, wins):
    machine.tile_seconds = lambda config: rows_seconds if config.tile.row_winograd else 2
    usual, like = selection.select(CARD), replace(LAYER, out_channels=192, skip_channels=48)
    timed = autotune.with_timed_tiles(usual, [LAYER], CARD)
    assert timed.convolution(like).tile.row_winograd is wins
    for other in (replace(LAYER, in_channels=512), replace(LAYER, winograd_m=1)):
        assert timed.convolution(other) == usual.convolution(other)
    machine.restart()
    again = autotune.with_timed_tiles(selection.select(CARD), [LAYER], CARD, room=0)
    assert again.convolution(like) == timed.convolution(like) and not machine.timed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_only_a_bf16_vae_takes_winograd_along_rows(machine, dtype):
    from comfy_halo.patches.families import recognise
    from comfy_halo.patches.vae import targets

    machine.tile_seconds = lambda config: 0.5 if config.tile.row_winograd else 0.8
    with FAMILIES["wan21"].architecture(96) as build, torch.device("meta"):
        program = recognise(build()).decode.program
    choice = targets.choose(program, CARD, dtype, "full", room=1 << 30)
    assert choice.is_settled and not choice.notes
    assert choice.target.backend.convolution(LAYER).tile.row_winograd == (dtype == torch.bfloat16)


def test_a_tile_that_fails_its_self_test_is_not_chosen(machine):
    machine.tile_seconds = lambda config: 1 if config.tile.row_winograd else 2
    machine.during_check = lambda case: "wrong" if "_rows" in case.kernels[0] else None
    timed = autotune.with_timed_tiles(selection.select(CARD), [LAYER], CARD)
    assert timed.name == "mma" and not timed.convolution(LAYER).tile.row_winograd


def test_timings_that_never_agree_are_not_kept(machine):
    machine.tile_seconds = lambda config: 1.2 ** len(machine.timed)
    assert autotune.with_timed_tiles(selection.select(CARD), [LAYER], CARD)
    machine.restart()
    assert autotune.with_timed_tiles(selection.select(CARD), [LAYER], CARD, room=0) is None


@pytest.mark.parametrize("agrees", [True, False])
def test_the_cards_rates_are_measured_once_and_stored_if_they_agree(machine, agrees):
    machine.tile_seconds = lambda config: 1 if agrees else 1.2 ** len(machine.timed)
    machine.patch.setattr(rates, "_copy_seconds", lambda device: 2**-10)
    machine.patch.setattr(rates, "_bus_seconds", lambda device: 2**-9)
    assert rates.measured_rates(CARD, 0) is None
    found = rates.measured_rates(CARD, 1 << 30)
    assert found[1:] == (192 << 30, 8 << 30) and rates.measured_rates(CARD, 0) == found
    machine.restart()
    assert rates.measured_rates(CARD, 0) == (found if agrees else None)


@pytest.mark.parametrize(
    ("rival", "drift", "winner"), [(0.8, 1, "rival"), (0.95, 1, "usual"), (0.1, 1.2, "rival")]
)
def test_a_choice_is_stored_for_its_version_if_its_timings_agree(machine, rival, drift, winner):
    def seconds(work, device, kernels_only):
        machine.timed.append(device)
        return work() * drift ** len(machine.timed)

    def choose(version):
        contenders = {"usual": lambda: 1, "rival": lambda: rival}
        return tuner.choose("work", contenders, CARD, margin=0.9, version=version)

    machine.patch.setattr(tuner.stopwatch, "best_seconds", seconds)
    machine.patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert choose("0.30") == "usual" and not machine.timed
    machine.patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert choose("0.30") == winner
    machine.timed.clear()
    assert choose("0.30") == winner and not machine.timed
    for version, is_timed in (("0.30", drift != 1), ("0.33", True)):
        machine.restart()
        assert choose(version) == winner and bool(machine.timed) == is_timed


def test_a_contender_may_take_a_timing_of_its_own(machine):
    def inner():
        return tuner.measure("inner", lambda: {"only": lambda: 2}, CARD)["only"]

    found = []
    outer = threading.Thread(
        target=lambda: found.append(tuner.measure("outer", lambda: {"nested": inner}, CARD)),
        daemon=True,
    )
    outer.start()
    outer.join(20)
    assert found == [{"nested": 2}]


def test_a_timing_beside_other_work_waits_for_a_quiet_card(machine):
    sampler = SimpleNamespace(query=lambda: False)
    machine.patch.setattr(torch.cuda, "default_stream", lambda device: sampler)
    assert autotune.cudnn_is_faster(LAYER, CARD) is None and not machine.timed

    sampler.query = lambda: True
    machine.during_timing = lambda: setattr(sampler, "query", lambda: False)
    assert autotune.cudnn_is_faster(LAYER, CARD) is None and machine.timed

    sampler.query, machine.during_timing = lambda: True, lambda: None
    assert autotune.cudnn_is_faster(LAYER, CARD) is True


def test_a_module_for_sm_80_never_quantizes_to_fp8_on_hopper(machine):
    machine.driver.set(capabilities=90)
    machine.build(80)
    assert linears_on(CARD, True).name == "wgmma"
    tested = {name for _, case in machine.checked for name in case.kernels}
    for name in FP8_QUANTIZERS:
        assert loader.choices(0)[name].route.startswith("NVRTC") and name in tested
        assert loader.choices(0)[name].architecture == "sm_90"

    machine.patch.setenv("HALO_COMPILE_ROUTE", "module")
    fp8 = linears_on(CARD, True)
    assert fp8.name == "torch" and "the built module lacks" in fp8.reason
    assert linears_on(CARD, False).name == "mma"


def test_a_wrong_fp8_quantizer_costs_only_fp8(machine):
    machine.during_check = lambda case: "wrong" if FP8_QUANTIZERS[0] in case.kernels else None
    assert [linears_on(CARD, fp8).name for fp8 in (False, True)] == [
        "mma",
        "torch",
    ]


def test_plain_cuda_is_the_calling_threads_card(machine):
    assert linears_on(torch.device("cuda"), True).name == "mma"
    machine.patch.setattr(torch.cuda, "current_device", lambda: 1)
    assert "Card 1 is sm_86" in linears_on(torch.device("cuda"), True).reason


@pytest.mark.parametrize("platform", ["ROCm", "ZLUDA"])
def test_other_makers_cards_never_reach_nvidias_libraries(machine, platform):
    patch = machine.patch
    if platform == "ROCm":
        patch.setattr(torch.version, "hip", "6.4")
    else:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_name", lambda _: "AMD Radeon RX 7900 XTX [ZLUDA]")
    patch.setattr(driver_module.ctypes, "CDLL", raising(AssertionError("a library was opened")))
    patch.setattr(prebuilt, "_import", raising(AssertionError("the module was imported")))
    for backend in (
        selection.select(CARD, torch.float16),
        linears_on(CARD, False),
    ):
        assert backend.name == "torch" and platform in backend.reason
    with pytest.raises(driver_module.DriverError, match=platform):
        driver_module.version()
    with pytest.raises(nvrtc.NvrtcError, match=platform):
        loader.compiler.__wrapped__()


def test_two_cards_make_their_first_calls_at_once(machine):
    """Each has two threads. The cards' self-tests overlap, and their timings do not."""
    both_testing, timing = threading.Barrier(2, timeout=20), threading.Lock()
    first = next(case for case in selftest.CASES if VARIANTS[case.kernels[0]].runs_on(86))

    def meet(case):
        if case is first:
            both_testing.wait()

    def time_alone():
        assert timing.acquire(blocking=False)
        threading.Event().wait(0.02)
        timing.release()

    machine.during_check, machine.during_timing = meet, time_alone
    machine.patch.setenv("HALO_COMPILE_ROUTE", "nvrtc")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(machine.first_call, [CARD, SECOND_CARD] * 2)) == {("mma", True)}
    assert len(machine.checked) == len(set(machine.checked))
    assert machine.timed.count(0) == machine.timed.count(1) > 0
    loads = [call["device"] for call in machine.driver.calls("load")]
    assert loads.count(0) == loads.count(1) == len(loader._device(0).functions)

    machine.restart()
    assert machine.first_call() == machine.first_call(SECOND_CARD) == ("mma", True)
    assert not machine.checked and not machine.timed


@pytest.mark.parametrize(("text", "is_on"), [("1", True), ("0 ", False), ("False", False)])
def test_variables_are_read_as_people_type_them(monkeypatch, text, is_on):
    monkeypatch.setenv("HALO_DISABLE_KERNELS", text)
    monkeypatch.setenv("HALO_BACKEND", "MMA ")
    assert (settings.kernels_disabled(), settings.backend()) == (is_on, "mma")
    monkeypatch.setenv("HALO_BACKEND", text)
    with pytest.raises(ValueError, match=f"HALO_BACKEND is '{text}'; use wgmma, mma, cudnn or"):
        selection.select(CARD, torch.float16)
