"""Installs by the real ComfyUI Manager and from the Registry's archive, each run in a server."""

import ast
import re
import shutil
import zipfile

import pytest
import torch
from build_support import copy_checkout, make_venv, needs_linux, run
from halo_support import ROOT, comfyui_path, seeded_state_dict, worst_frame_psnr
from halo_support.server import Server, node

from comfy_halo._version import __version__

TOOLS = ("comfyui-manager==4.3", "comfy-cli==1.23.0")
FORBIDDEN_CALLS = {"eval", "exec", "__import__", "import_module", "system", "popen"}
FORBIDDEN_MODULES = {"subprocess", "pip", "ensurepip"}
ENVIRONMENT = re.compile(r"\b(environb?|getenvb?|putenv|expandvars)\b")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """The bin folder of an environment that has Manager and comfy-cli."""
    python = make_venv(tmp_path_factory.mktemp("tools") / "venv")
    run(python, "-m", "pip", "install", "--quiet", *TOOLS)
    return python.parent


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("source") / "ComfyUI-Halo")


def comfy_cli(tools, folder, *arguments):
    private = {"HOME": str(folder.parent), "XDG_CONFIG_HOME": None, "DO_NOT_TRACK": "1"}
    return run(tools / "comfy", "--skip-prompt", "node", *arguments, cwd=folder, **private)


@pytest.fixture(scope="module")
def unpacked_archive(tools, checkout, tmp_path_factory):
    comfy_cli(tools, checkout, "pack")
    folder = tmp_path_factory.mktemp("archive") / "comfyui-halo"
    with zipfile.ZipFile(checkout / "node.zip") as archive:
        archive.extractall(folder)
    return folder


def check_workflow(pack, directory):
    """Boots ComfyUI with this copy of the pack, and decodes through stock and patched VAEs."""
    server = Server(directory, ["--cpu"], pack=False)
    shutil.copytree(pack, directory / "custom_nodes" / pack.name)
    server.add_vae("wan.safetensors", seeded_state_dict("wan21", dim=32))
    latent = torch.randn(1, 16, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    graph = {
        "vae": node("VAELoader", vae_name="wan.safetensors"),
        "patch": node("HaloPatchVAE", vae=["vae", 0]),
        "latent": server.load(latent),
        "ours": node("VAEDecode", vae=["patch", 0], samples=["latent", 1]),
        "stock": node("VAEDecode", vae=["vae", 0], samples=["latent", 1]),
        "keep ours": server.save("ours"),
        "keep stock": server.save("stock"),
    }
    with server:
        result = server.run(graph)
        assert any(f"/{pack.name}/" in script for script in server.get("/extensions"))
    assert [record["ran_stock"] for record in result.messages("halo.record")] == [False]
    ours, stock = (server.tensor(result, name) for name in ("keep ours", "keep stock"))
    assert worst_frame_psnr(ours, stock) > 80


@pytest.mark.slow
@needs_linux
def test_manager_installs_from_a_git_url(tools, checkout, tmp_path):
    host = tmp_path / "ComfyUI"
    unwanted = shutil.ignore_patterns(".*", "venv", "custom_nodes", "user", "input", "output")
    source = comfyui_path()
    shutil.copytree(
        source,
        host,
        ignore=lambda folder, names: (
            {"models", *unwanted(folder, names)} if folder == str(source) else set()
        ),
    )
    (host / "custom_nodes").mkdir()
    (host / "user/__manager").mkdir(parents=True)
    (host / "user/__manager/config.ini").write_text("[default]\nnetwork_mode = offline\n")

    packages = run(tools / "python", "-m", "pip", "freeze")
    url = f"file://localhost{checkout}"
    log = run(tools / "cm-cli", "install", "--exit-on-fail", url, cwd=host, COMFYUI_PATH=str(host))
    assert "[INSTALLED]" in log
    assert run(tools / "python", "-m", "pip", "freeze") == packages
    check_workflow(host / "custom_nodes" / checkout.name, tmp_path / "server")


@pytest.mark.slow
@needs_linux
def test_the_registrys_archive_runs(unpacked_archive, tools, tmp_path):
    check_workflow(unpacked_archive, tmp_path / "server")
    diagnosis = run(tools / "python", unpacked_archive / "scripts/diagnose.py", "--no-self-test")
    assert "there is no built module" in diagnosis


@pytest.mark.slow
@needs_linux
def test_the_archive_obeys_the_registrys_rules(unpacked_archive, tools):
    def headers(root):
        return {path.relative_to(root) for path in root.glob("kernels_native/csrc/**/*.cuh")}

    assert headers(unpacked_archive) == headers(ROOT)
    assert "All validation checks passed" in comfy_cli(tools, unpacked_archive, "validate")
    version = (
        "from comfy_cli.registry import extract_node_configuration as read;"
        "print(read().project.version)"
    )
    assert run(tools / "python", "-c", version, cwd=unpacked_archive).split()[-1] == __version__

    sources = sorted(unpacked_archive.rglob("*.py"))
    readers = [path for path in sources if ENVIRONMENT.search(path.read_text(encoding="utf-8"))]
    assert readers == [unpacked_archive / "kernels_native/settings.py"]
    for path in sources:
        for item in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(item, ast.Import):
                assert not {name.name.split(".")[0] for name in item.names} & FORBIDDEN_MODULES, (
                    path
                )
            elif isinstance(item, ast.ImportFrom):
                assert item.module not in FORBIDDEN_MODULES, path
            elif isinstance(item, ast.Call):
                name = re.sub(r"^(os|importlib)\.", "", ast.unparse(item.func))
                assert name not in FORBIDDEN_CALLS, path


def test_requirements_leave_comfyuis_packages_alone():
    lines = (ROOT / "requirements.txt").read_text().lower().splitlines()
    assert not [line for line in lines if re.match(r"\s*(torch|comfy|nvidia|-)", line)]
