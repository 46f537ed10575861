"""Which route a kernel takes and what is said when there is none: real NVRTC, fake driver."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from halo_support.fake_driver import TOY_HEADER

from comfy_halo.kernels_native.catalog import sources as sources_module
from comfy_halo.kernels_native.catalog.variants import Variant
from comfy_halo.kernels_native.runtime import driver as driver_module
from comfy_halo.kernels_native.runtime import loader, nvrtc, prebuilt

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

TOYS = {
    variant.name: variant
    for variant in (
        Variant("one", "plain", "toy.cuh", "Fill<1>", 75),
        Variant("two", "plain", "toy.cuh", "Fill<2>", 75),
        Variant("ampere", "later", "toy.cuh", "Fill<3>", 80),
        Variant("hopper", "exact", "toy.cuh", "Fill<4>", 90, architecture_specific=True),
        Variant("typo", "broken", "toy.cuh", "Fil<5>", 75),
    )
}
BUILT_FUNCTION = 0x7F00_1234_5678


def unavailable(group, index):
    """Why a kernel of this group has no route to a card, if one has none."""
    choices = [each for name, each in loader.choices(index).items() if TOYS[name].group == group]
    assert choices
    return next((each.reason for each in choices if not each.route), None)


@pytest.fixture(autouse=True)
def sources(monkeypatch, driver):
    """The text of each header, for a table of toy kernels. There is no built module."""
    texts = {"common.cuh": sources_module._read("common.cuh"), "toy.cuh": TOY_HEADER}
    monkeypatch.setattr(sources_module, "_read", texts.__getitem__)
    monkeypatch.setattr(loader, "VARIANTS", TOYS)
    monkeypatch.setattr(prebuilt, "_import", lambda: "there is no built module")
    return texts


@pytest.fixture
def module(monkeypatch, sources):
    """A stand-in for a module built for sm_80 and sm_90."""
    kernels = {
        name: (sources_module.digest(toy.source()), ["sm_80", "sm_90", "compute_80"])
        for name, toy in TOYS.items()
    }
    kernels["hopper"] = (kernels["hopper"][0], ["sm_90a"])
    built = SimpleNamespace(
        cuda_version=13000,
        families=[toy.group for toy in TOYS.values()],
        kernels=kernels,
        function=lambda name: BUILT_FUNCTION,
    )
    monkeypatch.setattr(prebuilt, "_import", lambda: built)
    return built


@pytest.fixture
def no_nvrtc(monkeypatch):
    monkeypatch.setattr(loader, "compiler", lambda: nvrtc.Nvrtc(["libnvrtc.so.0"]))


def restart():
    loader._devices.clear()


def test_nvrtc_supplies_a_kernel_once_for_each_card(driver):
    first, second = loader.function("one", 0), loader.function("one", 1)
    assert loader.function("one", 0) == first
    assert driver.calls("load") == [{"device": d, "image": "cubin"} for d in (0, 1)]
    assert driver.calls("get") == [{"name": "one", "function": f} for f in (first, second)]
    assert driver.calls("allow") == [
        {"function": first, "bytes": 232448 - 1024},
        {"function": second, "bytes": 101376 - 1024},
    ]
    assert loader.route(0) == f"NVRTC {loader.compiler().version}"
    assert not driver.has_context()


def test_threads_that_race_share_one_load(driver):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(loader.function, ["one"] * 4, [0] * 4))) == 1
    assert len(driver.calls("load")) == 1


def test_two_cards_of_a_kind_share_one_compile(driver, monkeypatch):
    driver.set(capabilities=86)
    compiled, compile_ = [], nvrtc.Nvrtc.compile
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", lambda *a: compiled.append(a) or compile_(*a))
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(loader.function, ["one"] * 2, (0, 1)))) == 2
    assert len(compiled) == 1
    assert sorted(call["device"] for call in driver.calls("load")) == [0, 1]


@pytest.mark.parametrize(
    ("capability", "known", "expected"),
    [
        (103, (90, 100, 101, 120), "sm_100"),
        (101, (90, 100, 101, 120), "sm_101"),
        (110, (90, 100, 101, 120), "compute_100"),
        (120, (90, 100, 110), "compute_100"),
        (121, (90, 100, 101, 120), "sm_120"),
        (89, (80, 86, 87, 88), "sm_86"),
        (87, (80, 86, 87), "sm_87"),
        (88, (80, 86, 87), "compute_86"),
    ],
)
def test_a_tegra_target_is_for_that_chip_alone(monkeypatch, capability, known, expected):
    monkeypatch.setattr(loader.compiler(), "capabilities", known)
    assert loader.compiler().architecture(TOYS["one"], capability) == expected
    images = [f"sm_{target}" for target in known] + ["compute_80"]
    built = expected if expected.startswith("sm_") else "compute_80"
    assert prebuilt._best_image(images, capability) == built


def test_nvrtc_out_of_memory_switches_nothing_off(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loader.compiler()._library, "nvrtcCompileProgram", lambda *_: 1)
        with pytest.raises(MemoryError, match="NVRTC_ERROR_OUT_OF_MEMORY"):
            loader.function("one", 0)
    assert loader.function("one", 0)


def test_only_a_changed_source_or_card_compiles_again(driver, sources, caplog):
    def compiles():
        restart()
        caplog.clear()
        with caplog.at_level(logging.INFO):
            loader.prepare(["one", "two", "one"], 0)
        return "compiled 2 kernel(s) with NVRTC" in caplog.text

    assert compiles()
    assert "since there is no built module" in caplog.text
    assert not compiles()
    sources["common.cuh"] += "\n// reached only through toy.cuh\n"
    assert compiles()
    driver.set(capabilities=89)
    assert compiles()


def test_a_damaged_entry_is_compiled_again(kernel_cache):
    loader.function("one", 0)
    (entry,) = kernel_cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-100])
    restart()
    loader.function("one", 0)
    assert entry.read_bytes() == whole


def test_an_unwritable_cache_costs_no_kernel(kernel_cache):
    kernel_cache.write_text("a file, where the folder should be")
    assert loader.function("one", 0)


def test_a_card_newer_than_nvrtc_gets_ptx(driver):
    driver.set(capabilities=250)
    loader.function("one", 0)
    assert driver.calls("load") == [{"device": 0, "image": "ptx"}]


@pytest.mark.parametrize(
    ("capability", "available"),
    [(70, []), (75, ["plain"]), (89, ["plain", "later"]), (90, ["plain", "later", "exact"])],
)
def test_groups_follow_the_card(driver, capability, available):
    driver.set(capabilities=capability)
    for group in ("plain", "later", "exact"):
        reason = unavailable(group, 0)
        assert reason is None if group in available else f"Card 0 is sm_{capability}" in reason
    assert not driver.calls("load")


def test_a_compile_error_turns_off_its_own_group_only():
    with pytest.raises(loader.KernelUnavailable, match="did not compile typo for sm_90"):
        loader.prepare(["typo", "one"], 0)
    assert "Fil" in unavailable("broken", 0)
    assert unavailable("plain", 0) is None
    assert loader.function("one", 0)


def test_a_refused_image_is_final_but_lack_of_memory_is_not(driver):
    driver.set(load_result=2)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        loader.function("one", 0)
    assert unavailable("plain", 0) is None
    driver.set(load_result=200)
    with pytest.raises(loader.KernelUnavailable, match=r"INVALID_IMAGE.*update the NVIDIA driver"):
        loader.function("one", 0)
    assert "INVALID_IMAGE" in unavailable("plain", 0)


@pytest.mark.parametrize(
    ("capability", "image"), [(80, "sm_80"), (89, "sm_80"), (90, "sm_90"), (120, "compute_80")]
)
def test_the_built_module_comes_first(driver, module, no_nvrtc, capability, image):
    driver.set(capabilities=capability)
    assert loader.function("one", 0) == BUILT_FUNCTION
    assert loader.choices(0)["one"] == loader.Choice("built module", image)
    assert loader.route(0) == "built module"
    assert [call["function"] for call in driver.calls("allow")] == [BUILT_FUNCTION]


def refuse(name):
    raise RuntimeError("cudaErrorNoKernelImageForDevice")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("stale", "plain kernels are out of date"),
        ("old driver", "needs a driver for CUDA 13"),
        ("old card", "has no plain code for sm_75"),
        ("slim", "leaves out the plain kernels"),
        ("refusal", "cudaErrorNoKernelImageForDevice"),
        ("forced", "HALO_COMPILE_ROUTE is nvrtc"),
    ],
)
def test_nvrtc_covers_for_a_module_that_does_not_fit(
    driver, module, sources, monkeypatch, fault, reason
):
    {
        "stale": lambda: sources.update({"toy.cuh": TOY_HEADER + "// edited\n"}),
        "old driver": lambda: driver.set(driver_version=12080),
        "old card": lambda: driver.set(capabilities=75),
        "slim": lambda: module.families.clear(),
        "refusal": lambda: setattr(module, "function", refuse),
        "forced": lambda: monkeypatch.setenv("HALO_COMPILE_ROUTE", "nvrtc"),
    }[fault]()
    assert loader.function("one", 0) != BUILT_FUNCTION
    choice = loader.choices(0)["one"]
    assert choice.route.startswith("NVRTC")
    assert reason in choice.reason


def test_a_slim_module_without_nvrtc_serves_what_it_has(module, no_nvrtc):
    module.families.remove("later")
    assert unavailable("plain", 0) is None
    reason = unavailable("later", 0)
    assert "leaves out the later kernels, and NVRTC did not load" in reason
    assert "reinstall a CUDA build of torch" in reason


def test_the_switch_turns_off_even_loaded_kernels(monkeypatch):
    loader.function("one", 0)
    monkeypatch.setenv("HALO_DISABLE_KERNELS", "1")
    with pytest.raises(loader.KernelUnavailable, match="HALO_DISABLE_KERNELS"):
        loader.function("one", 0)
    assert "HALO_DISABLE_KERNELS" in unavailable("plain", 0)
    monkeypatch.setenv("HALO_DISABLE_KERNELS", "0")
    assert unavailable("plain", 0) is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("rocm", "ROCm"),
        ("cpu torch", "this torch has no CUDA"),
        ("old torch", "built for CUDA 11.8"),
        ("no driver", "the NVIDIA driver did not load"),
        ("no card", "CUDA_ERROR_NO_DEVICE"),
        ("forced", "there is no built module; unset HALO_COMPILE_ROUTE"),
        ("misspelt", "use module or nvrtc"),
    ],
)
def test_with_no_route_the_reason_is_given(driver, monkeypatch, fault, reason):
    {
        "rocm": lambda: monkeypatch.setattr(torch.version, "hip", "6.4"),
        "cpu torch": lambda: monkeypatch.setattr(torch.version, "cuda", None),
        "old torch": lambda: monkeypatch.setattr(torch.version, "cuda", "11.8"),
        "no driver": lambda: monkeypatch.setattr(driver_module, "_LIBRARY_NAME", "libcuda.so.0"),
        "no card": lambda: driver.set(init_result=100),
        "forced": lambda: monkeypatch.setenv("HALO_COMPILE_ROUTE", "module"),
        "misspelt": lambda: monkeypatch.setenv("HALO_COMPILE_ROUTE", "jit"),
    }[fault]()
    assert reason in unavailable("plain", 0)
    assert loader.route(0) == "none"
    with pytest.raises(loader.KernelUnavailable, match=reason):
        loader.function("one", 0)


@pytest.mark.parametrize(
    ("platform", "major", "folder", "builtins", "library"),
    [
        ("linux", 12, "nvidia/cuda_nvrtc/lib", "libnvrtc-builtins.so.12.8", "libnvrtc.so.12"),
        ("linux", 13, "nvidia/cu13/lib", "libnvrtc-builtins.so.13.0", "libnvrtc.so.13"),
        ("win32", 12, "torch/lib", "nvrtc-builtins64_126.dll", "nvrtc64_120_0.dll"),
        ("win32", 13, "torch/lib", "nvrtc-builtins64_130.dll", "nvrtc64_130_0.dll"),
    ],
)
def test_nvrtc_is_found_in_each_layout(tmp_path, platform, major, folder, builtins, library):
    assert nvrtc.locate(major, [tmp_path], platform) == [library]
    files = [tmp_path / folder / name for name in (builtins, library)]
    files[0].parent.mkdir(parents=True)
    for file in files:
        file.touch()
    assert nvrtc.locate(major, [tmp_path / "other", tmp_path], platform) == [*map(str, files)]
