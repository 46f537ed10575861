import pytest
import torch

from comfy_halo.kernels_native._select import select


@pytest.fixture
def select_on_gpu():
    """How `backend` checks that these tests get the one that it forces."""
    return lambda: select(torch.device("cuda", 0), torch.float16)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """A test that lists its own back ends is emulated too, if it lists mma."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        if mark.args[0] == "backend" and "emulated" not in (listed := mark.args[1]):
            names = [each if isinstance(each, str) else each.values[0] for each in listed]
            if "mma" in names and isinstance(listed, list):
                listed.append("emulated")
