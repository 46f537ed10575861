"""The shared server, and one page of headless Chromium for each frontend that a file's tests use.

The frontends are the installed one and later ones, which are fetched on first use. A file's
`SETUPS` names the frontends and canvases that it runs on, and EDITOR_SETUPS=all runs it on all of
them. A test that fails leaves a screenshot in pytest's temporary folder.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from halo_support import seeded_latent
from halo_support.diffusion import FORMS, quantized_state, small_wan_state
from halo_support.host import cache_directory
from halo_support.server import link, node

LATER_VERSIONS = {"1.58": "1.58.1", "1.62": "1.62.3"}
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.VersionCompatibility.DisableWarnings": True,  # they would cover buttons
    "Comfy.Minimap.Visible": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # the CPU draws
}


def pytest_generate_tests(metafunc):
    setups = metafunc.module.SETUPS
    if os.environ.get("EDITOR_SETUPS") == "all":
        setups = list(itertools.product(["installed", *LATER_VERSIONS], ["classic", "nodes2"]))
    metafunc.parametrize(("shared_editor", "canvas"), setups, indirect=True, scope="module")


def later_frontend(version):
    folder = cache_directory() / f"frontend-{version}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", scratch]
            subprocess.run([*command, f"comfyui-frontend-package=={version}"], check=True)
            Path(scratch, "comfyui_frontend_package", "static").rename(folder)
    return folder


@pytest.fixture(scope="session")
def editor_server(cpu_server):
    state = quantized_state(small_wan_state(), FORMS["int8"], within="blocks.")
    cpu_server.add_model("diffusion_models/int8.safetensors", state)
    cpu_server.fetch("/settings", SETTINGS)
    (cpu_server.directory / "frontends").mkdir()
    return cpu_server


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright.sync_api").expect.set_options(timeout=30_000)
    from halo_support.editor import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_editor(request, browser, editor_server):
    from halo_support.editor import Editor

    viewport = {"width": 1500, "height": 900}
    with browser.new_context(viewport=viewport, reduced_motion="reduce") as context:
        if version := LATER_VERSIONS.get(request.param):
            if not (served := editor_server.directory / "frontends" / version).exists():
                link(served, later_frontend(version))
            context.add_cookies([{"name": "frontend", "value": version, "url": editor_server.url}])
        else:
            pytest.importorskip("comfyui_frontend_package")
        page = context.new_page()
        page.set_default_timeout(30_000)
        page.on("dialog", lambda dialog: dialog.accept())
        editor = Editor(page, editor_server)
        editor.load()
        assert not version or page.evaluate("__COMFYUI_FRONTEND_VERSION__") == version
        yield editor


@pytest.fixture
def canvas(request, shared_editor):
    shared_editor.set("Comfy.VueNodes.Enabled", request.param == "nodes2")
    return request.param


@pytest.fixture
def editor(request, shared_editor, canvas, tmp_path):
    """Fails the test if one of the pack's scripts raises."""
    page, errors, failed = shared_editor.page, [], request.session.testsfailed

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
    if request.session.testsfailed > failed:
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
