"""Dependencies point one way, and only the top layers know ComfyUI."""

import ast

import pytest
from halo_support import ROOT

LAYERS = ("kernels_native", "engine", "patches", "nodes")
HOST = ("comfy", "folder_paths", "server", "nodes", "execution")


def _imports(path):
    """The top-level name of each import; for a relative one, the folder of the pack it reaches."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            parts = (*base, *filter(None, (node.module or "").split(".")))
            yield from ((bool(node.level), (*parts, alias.name)[0]) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    for path in files:
        for is_relative, name in _imports(path):
            if is_relative:
                assert name not in LAYERS[LAYERS.index(layer) + 1 :], f"{path} imports {name}"
            else:
                assert name != "comfy_halo", f"{path} must import the pack relatively"
                is_host = name.split("_")[0] == "comfy" or name in HOST
                assert not is_host or layer in LAYERS[2:], f"{path} imports {name}"
