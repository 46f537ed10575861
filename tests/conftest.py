"""Make `comfy_halo`, `halo_support` and ComfyUI importable, and skip GPU tests without a GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent / "support"))

import halo_support

# With no GPU the patch would step aside for stock code; the tests are about the engine.
if not torch.cuda.is_available():
    os.environ.setdefault("HALO_BACKEND", "torch")

halo_support.load_pack()
halo_support.use_comfyui_on_demand()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
