"""Describes what Halo offers its users, as JSON, through public names alone.

`python tests/support/public_surface.py record COMMIT` writes tests/compatibility from that commit,
which tests/test_compatibility.py then holds the checkout to. Do so only for a new release.

`halo_support` and the pack are imported late, since they may be that commit's.
"""

import argparse
import ast
import importlib
import inspect
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

DATA = Path(__file__).resolve().parents[1] / "compatibility"
PACKAGES = ("kernels_native", "patches")
SCRIPTS = (
    "api_examples/client.py",
    "benchmarks/run.py",
    "scripts/build_check.py",
    "scripts/build_inventory.py",
    "scripts/build_module.py",
    "scripts/demo.py",
    "scripts/diagnose.py",
)
_INPUT_OPTIONS = ("default", "min", "max", "options", "forceInput", "control_after_generate")


def functions():
    """Each name in an `__all__`, with its parameters."""

    def parameter(each):
        default = {} if each.default is each.empty else {"default": repr(each.default)}
        return {"name": each.name, "kind": each.kind.name} | default

    described = {}
    for package in PACKAGES:
        module = importlib.import_module(f"comfy_halo.{package}")
        for name in module.__all__:
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            described[f"{package}.{name}"] = [parameter(each) for each in parameters]
    return described


def operators():
    import torch

    for package in PACKAGES:
        importlib.import_module(f"comfy_halo.{package}")
    schemas = torch._C._jit_get_all_schemas()
    return dict(sorted((s.name, str(s)) for s in schemas if s.name.startswith("halo::")))


def variables(root):
    """The HALO_* names that the pack, the set-up script and the CMake project read."""
    runtime = {
        node.value
        for folder in ("kernels_native", "engine", "patches", "nodes")
        for path in (root / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and re.fullmatch(r"HALO_\w+", str(node.value))
    }
    setup = (root / "scripts" / "_setup.sh").read_text(encoding="utf-8")
    cmake = (root / "CMakeLists.txt").read_text(encoding="utf-8")
    options = re.findall(r"^(?:option\(|set\((?=.*CACHE STRING))(HALO_\w+)", cmake, re.MULTILINE)
    return {
        "runtime": sorted(runtime),
        "setup": sorted(set(re.findall(r"\$\{(HALO_\w+)", setup))),
        "cmake": sorted(options),
    }


def flags(root):
    """Each script's arguments. In another process, since scripts change `sys.path` and more."""
    command = [sys.executable, __file__, "flags", str(root)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


class _Parsing(BaseException):
    """Stops a script when it is about to read its arguments, and carries its parser."""


def _flags_of(root, script):
    def stop(parser, *args, **kwargs):
        raise _Parsing(parser)

    def argument(action):
        default = action.default
        if isinstance(default, Path):
            default = (default.relative_to(root) if default.is_absolute() else default).as_posix()
        return {
            "name": action.option_strings[0] if action.option_strings else action.dest,
            "nargs": action.nargs,
            "required": action.required and action.nargs != "*",
            "default": default,
            "choices": action.choices and list(action.choices),
        }

    path = root / script
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except _Parsing as stopped:
            return [argument(a) for a in stopped.args[0]._actions if a.dest != "help"]
    raise RuntimeError(f"{script} reads no arguments")


def nodes(server):
    def inputs(info):
        for group in ("required", "optional"):
            for name in info["input_order"].get(group, ()):
                kind, options = info["input"][group][name]
                kept = {key: options[key] for key in _INPUT_OPTIONS if key in options}
                yield {"name": name, "type": kind, "optional": group == "optional"} | kept

    return {
        node_id: {
            "inputs": list(inputs(info)),
            "outputs": [
                {"name": name, "type": kind, "is_list": is_list}
                for name, kind, is_list in zip(
                    info["output_name"], info["output"], info["output_is_list"], strict=True
                )
            ],
            "is_output_node": info["output_node"],
        }
        for node_id, info in server.get("/object_info").items()
        if node_id.startswith("Halo")
    }


def run_saved_prompt(server):
    """Decodes a small latent to a file, with the saved prompt for that."""
    import safetensors.torch
    import torch
    from halo_support import seeded_latent, seeded_state_dict

    server.add_vae("small.safetensors", seeded_state_dict("wan21", dim=16))
    latent = {"latent_tensor": seeded_latent(2, 4, 6), "latent_format_version_0": torch.tensor([])}
    safetensors.torch.save_file(latent, server.input / "small.latent")
    graph = json.loads((DATA / "prompts" / "long_clip_to_file.json").read_text())
    graph["1"]["inputs"]["vae_name"] = "small.safetensors"
    graph["3"]["inputs"]["latent"] = "small.latent"
    return server.run(graph)


def reports(server, run):
    """What a client learns of `run`: the type of each field of a record, and how it is sent."""
    (record,) = server.get("/halo/records")[run.prompt_id]
    return {
        "record": {name: type(value).__name__ for name, value in record.items()},
        "events": sorted({event.type for event in run.events if event.data == record}),
        "history": {node_id: sorted(shown) for node_id, shown in sorted(run.outputs.items())},
    }


def _write(name, described):
    """One line for each innermost entry, so that a change reads well."""
    text = json.dumps(described, indent=2)
    innermost = r"\{[^{}]*\}" if name in ("flags", "functions", "nodes") else r"\[\s[^\[\]]*\]"
    text = re.sub(innermost, lambda match: json.dumps(json.loads(match[0])), text)
    (DATA / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def _record(commit, scratch):
    root = scratch / "release"
    archive = ["git", "archive", f"--output={scratch / 'release.zip'}", commit]
    subprocess.run(archive, cwd=DATA.parents[1], check=True)
    shutil.unpack_archive(scratch / "release.zip", root)
    for source, target in (("example_workflows", "workflows"), ("api_examples", "prompts")):
        (DATA / target).mkdir(parents=True, exist_ok=True)
        for path in (root / source).glob("*.json"):
            shutil.copyfile(path, DATA / target / path.name)

    sys.path.insert(0, str(root / "tests" / "support"))
    import halo_support
    from halo_support.server import Server

    assert root == halo_support.ROOT
    halo_support.load_pack()
    halo_support.use_comfyui()
    _write("functions", functions())
    _write("operators", operators())
    _write("variables", variables(root))
    _write("flags", flags(root))
    with (
        mock.patch.dict("os.environ", HALO_BACKEND="torch"),
        Server(scratch / "comfyui", ["--cpu"]) as server,
    ):
        _write("nodes", nodes(server))
        _write("reports", reports(server, run_saved_prompt(server)))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["flags", folder]:
            sys.path.remove(str(Path(__file__).resolve().parent))
            print(json.dumps({script: _flags_of(Path(folder), script) for script in SCRIPTS}))
        case ["record", commit]:
            with tempfile.TemporaryDirectory() as scratch:
                _record(commit, Path(scratch).resolve())
        case _:
            sys.exit(__doc__)
