"""One server and one headless Chromium for each frontend, shared by a file's tests.

The frontends are the installed one and a later one, which is fetched on first use. A file's
`SETUPS` names the frontends and canvases that it runs on, and EDITOR_SETUPS=all runs it on all
four. Each test leaves a screenshot in pytest's temporary folder.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
from halo_support import ROOT, seeded_latent, seeded_state_dict
from halo_support.diffusion import FORMS, quantized_state, small_wan_state
from halo_support.host import cache_directory
from halo_support.server import PACK_FOLDER, Server, link, node

LATER_VERSION = "1.58.1"
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.VersionCompatibility.DisableWarnings": True,  # they would cover buttons
    "Comfy.Minimap.Visible": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # the CPU draws
}


def pytest_generate_tests(metafunc):
    setups = metafunc.module.SETUPS
    if os.environ.get("EDITOR_SETUPS") == "all":
        setups = list(itertools.product(["installed", "later"], ["classic", "nodes2"]))
    metafunc.parametrize(("frontend_server", "canvas"), setups, indirect=True, scope="module")


def later_frontend():
    folder = cache_directory() / f"frontend-{LATER_VERSION}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", scratch]
            subprocess.run([*command, f"comfyui-frontend-package=={LATER_VERSION}"], check=True)
            Path(scratch, "comfyui_frontend_package", "static").rename(folder)
    return folder


@pytest.fixture(scope="module")
def frontend_server(request, chromium, tmp_path_factory):
    flags = ["--cpu", "--cache-lru", "50"]  # the default cache keeps little of earlier runs
    if request.param == "installed":
        pytest.importorskip("comfyui_frontend_package")
    else:
        flags += ["--front-end-root", str(later_frontend())]
    server = Server(tmp_path_factory.mktemp("comfyui"), flags)
    packs = server.directory / "custom_nodes"
    # The editor finds no help pages in a folder whose name has a dot.
    (packs / PACK_FOLDER).rename(packs / "ComfyUI-Halo")
    server.add_vae("wan21.safetensors", seeded_state_dict("wan21", dim=16))
    conditioning = ROOT / "tests" / "patches" / "model" / "seeded_conditioning.py"
    link(packs / conditioning.name, conditioning)
    (models := server.directory / "models" / "diffusion_models").mkdir()
    state = quantized_state(small_wan_state(), FORMS["int8"], within="blocks.")
    safetensors.torch.save_file(state, models / "int8.safetensors")
    with server:
        server.fetch("/settings", SETTINGS)
        yield server


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        installed = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        executable = next(filter(None, installed), driver.chromium.executable_path)
        if not Path(executable).exists():
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        with driver.chromium.launch(executable_path=executable) as browser:
            yield browser


@pytest.fixture(scope="module")
def shared_editor(chromium, frontend_server):
    from halo_support.editor import Editor

    viewport = {"width": 1500, "height": 900}
    with chromium.new_context(viewport=viewport, reduced_motion="reduce") as context:
        page = context.new_page()
        page.set_default_timeout(30_000)
        page.route(lambda url: not url.startswith(frontend_server.url), lambda route: route.abort())
        page.on("dialog", lambda dialog: dialog.accept())
        editor = Editor(page, frontend_server)
        editor.load()
        yield editor


@pytest.fixture
def canvas(request, shared_editor):
    shared_editor.set("Comfy.VueNodes.Enabled", request.param == "nodes2")
    return request.param


@pytest.fixture
def editor(shared_editor, canvas, tmp_path):
    """Fails the test if one of the pack's scripts raises."""
    page, errors = shared_editor.page, []

    def on_error(error):
        if "/extensions/" in (error.stack or ""):
            errors.append(error.stack)

    def on_console(message):
        if message.text.startswith("Halo could not") and "Failed to fetch" not in message.text:
            errors.append(message.text)

    page.on("pageerror", on_error)
    page.on("console", on_console)
    yield shared_editor
    page.remove_listener("pageerror", on_error)
    page.remove_listener("console", on_console)
    page.screenshot(path=tmp_path / "end.png")
    shared_editor.server.fetch("/interrupt", {})
    assert not errors


@pytest.fixture
def sampling_graph(editor):
    """Samples an int8 model in node 4, by way of Halo Patch Model in node 2."""
    sampling = {"seed": 0, "steps": 1, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    text = {"positive": ["6", 0], "negative": ["6", 0]}
    return {
        "1": node("UNETLoader", unet_name="int8.safetensors", weight_dtype="default"),
        "2": node("HaloPatchModel", model=["1", 0]),
        "3": editor.server.load(seeded_latent(2, 8, 12)),
        "4": node("KSampler", model=["2", 0], latent_image=["3", 1], **text, **sampling),
        "5": editor.server.save("4"),
        "6": node("SeededConditioning", width=4096),
    }
