"""The module built in this checkout, if there is one, against the source beside it."""

from pathlib import Path

import architectures
import pytest
from build_support import images_in

from comfy_halo.kernels_native.catalog import sources
from comfy_halo.kernels_native.catalog.variants import VARIANTS
from comfy_halo.kernels_native.runtime import prebuilt


@pytest.fixture
def module():
    try:
        return prebuilt.library()
    except prebuilt.BuiltModuleError as error:
        pytest.skip(f"{error}; scripts/build_module.py makes one")


def test_its_digests_are_those_of_the_source(module):
    digests = {name: digest for name, (digest, _) in module.kernels.items()}
    assert digests == {name: sources.digest(VARIANTS[name].source()) for name in digests}


def test_it_holds_each_kernel_for_each_architecture(module):
    expected = {
        name: set(images)
        for name, variant in VARIANTS.items()
        if variant.group in module.families
        and (
            images := architectures.images(
                module.architectures, variant.min_capability, variant.architecture_specific
            )
        )
    }
    assert {name: set(images) for name, (_, images) in module.kernels.items()} == expected
    assert images_in(Path(module.__file__)) == expected
