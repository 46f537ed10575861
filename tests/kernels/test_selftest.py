import pytest

from comfy_halo.kernels_native import _selftest
from comfy_halo.kernels_native._variants import VARIANTS


def test_the_self_test_covers_every_variant():
    assert set(_selftest._CASES) == set(VARIANTS)


@pytest.mark.gpu
def test_the_self_test_passes():
    outcomes = _selftest.run(0)
    assert outcomes and not any(outcomes.values()), outcomes
