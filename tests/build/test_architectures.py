"""Which architectures a build is for, and the flags that follow."""

import itertools
import re

import architectures
import pytest

from comfy_halo.kernels_native.catalog import sources
from comfy_halo.kernels_native.catalog.variants import QUANTIZE_KERNELS, VARIANTS
from comfy_halo.kernels_native.runtime import driver as driver_module
from comfy_halo.kernels_native.runtime import prebuilt

CUDA_13 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]
CUDA_12_4 = [75, 80, 86, 87, 89, 90]


def resolve(option="", cards=(), known=CUDA_13, **environment):
    return architectures.resolve(option, environment, known, lambda: list(cards))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("86", [86]),
        ("8.6", [86]),
        ("SM_86", [86]),
        ("sm86,compute_80", [80, 86]),
        ("12.0 10.0", [100, 120]),
        (" 90a; 8.6+PTX;;86-real, ", [86, 90]),
        ('"89 120"', [89, 120]),
        ("all", [75, 80, 86, 89, 90, 100, 120]),
        ("ALL,121", [75, 80, 86, 89, 90, 100, 120, 121]),
    ],
)
def test_spellings(text, expected):
    assert resolve(CUDA_COMPUTE_CAPS=text).capabilities == expected


def test_all_stops_at_what_nvcc_knows():
    assert resolve("all", known=CUDA_12_4).capabilities == [75, 80, 86, 89, 90]


@pytest.mark.parametrize("text", ["120", "85", "8", "61", "ampere", "86,9.0.1", ";"])
def test_an_unknown_one_is_refused_with_the_valid_list(text):
    with pytest.raises(
        ValueError, match=r"CUDA_COMPUTE_CAP names .* 75, 80, 86, 87, 89, 90, or all"
    ):
        resolve(CUDA_COMPUTE_CAP=text, known=CUDA_12_4)


def test_precedence():
    variables = {"CUDA_COMPUTE_CAPS": "86 89", "CUDA_COMPUTE_CAP": "90"}
    assert resolve("75", [120], **variables) == ([75], "from HALO_COMPUTE_CAPS")
    assert resolve("", [120], **variables) == ([86, 89], "from CUDA_COMPUTE_CAPS")
    variables["CUDA_COMPUTE_CAPS"] = " "
    assert resolve("", [120], **variables) == ([90], "from CUDA_COMPUTE_CAP")
    assert resolve("", [120]) == ([120], "the driver reports sm_120")


def test_cards_that_nvcc_does_not_know():
    assert resolve(cards=[120, 61, 86, 86], known=CUDA_12_4).capabilities == [86, 90]


def test_a_tegra_target_is_built_only_for_that_chip():
    cuda_12_8 = [*CUDA_12_4, 100, 101, 120]
    assert resolve(cards=[103], known=cuda_12_8).capabilities == [100]
    assert resolve(cards=[101, 87], known=cuda_12_8).capabilities == [87, 101]
    assert architectures.TEGRA == driver_module.TEGRA_CAPABILITIES


@pytest.mark.parametrize(("cards", "why"), [([], "no driver"), ([61], "no card here is sm_75")])
def test_the_fallback_is_sm_80_and_says_so(cards, why):
    resolved = resolve(cards=cards)
    assert resolved.capabilities == [80]
    assert f"a fallback, since {why}" in resolved.origin


def test_the_driver_library_is_asked(driver):
    assert architectures.ask_driver(str(driver.path)) == [90, 86]
    driver.set(init_result=100)
    assert architectures.ask_driver(str(driver.path)) == []
    assert architectures.ask_driver("libcuda.so.0") == []


def test_nvccs_listing_is_sorted_and_starts_at_turing():
    assert architectures.parse_gpu_codes("sm_61\nsm_75\nsm_110\nsm_103\n") == [75, 103, 110]


@pytest.mark.parametrize(
    ("capabilities", "lowest", "specific", "expected"),
    [
        ([75, 86, 120], 75, False, ["sm_75", "sm_86", "sm_120", "compute_75"]),
        ([75, 86, 120], 80, False, ["sm_86", "sm_120", "compute_86"]),
        ([75], 80, False, []),
        ([80, 90, 100], 90, True, ["sm_90a"]),
        ([80, 100], 90, True, []),
    ],
)
def test_each_kernel_gets_its_own_images(capabilities, lowest, specific, expected):
    assert architectures.images(capabilities, lowest, specific) == expected


def test_gencode_flags():
    assert list(map(architectures.gencode, ["sm_90a", "compute_80"])) == [
        "--generate-code=arch=compute_90a,code=sm_90a",
        "--generate-code=arch=compute_80,code=compute_80",
    ]


def test_no_module_offers_a_card_an_image_from_before_the_kernels_instructions():
    kinds = {(v.min_capability, v.architecture_specific): v for v in VARIANTS.values()}
    lists = [c for n in (1, 2) for c in itertools.combinations(architectures.ALL, n)]
    for built, variant, card in itertools.product(lists, kinds.values(), CUDA_13):
        images = architectures.images(built, variant.min_capability, variant.architecture_specific)
        if image := prebuilt._best_image(images, card):
            assert variant.runs_on(int(re.sub(r"\D", "", image))) and variant.runs_on(card)


@pytest.mark.parametrize(("built", "expected"), [([80], None), ([86], None), ([80, 89], 89)])
def test_fp8_quantizing_on_hopper_comes_only_from_an_image_with_fp8(built, expected):
    for vectorised in (False, True):
        variant = VARIANTS[QUANTIZE_KERNELS[True, vectorised]]
        images = architectures.images(built, variant.min_capability, False)
        assert prebuilt._best_image(images, 90) == (expected and f"compute_{expected}")


def test_no_path_is_left_out_of_an_image():
    """A branch on the architecture has to offer another way to the same result, not a trap."""
    for path in sources.DIRECTORY.rglob("*.cuh"):
        text = path.read_text(encoding="utf-8")
        assert not re.search(r"__trap|\btrap;|__brkpt|\bassert\(", text), path.name
        for branches in re.findall(r"^#if [^\n]*__CUDA_ARCH__.*?^#endif", text, re.M | re.S):
            assert re.search(r"^#else\n\s*[^#\s]", branches, re.M), path.name
