"""Real ComfyUI servers, each started once and shared by the tests that name it."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from halo_support import ROOT, seeded_state_dict
from halo_support.server import Event, Server, link

PACKS = [
    *Path(__file__).with_name("packs").glob("*.py"),
    ROOT / "tests" / "patches" / "model" / "seeded_conditioning.py",
]


@pytest.fixture(scope="session")
def new_server(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Server]:
    """Gives a server, not yet started, with a Wan VAE and the tests' own packs."""

    def make(*flags: str) -> Server:
        # The editor finds no help pages in a folder whose name has a dot.
        server = Server(tmp_path_factory.mktemp("comfyui"), flags, pack_folder="ComfyUI-Halo")
        state = seeded_state_dict("wan21", dim=None if server.gpu else 16)
        server.add_vae("wan21.safetensors", state)
        for pack in PACKS:
            link(server.directory / "custom_nodes" / pack.name, pack)
        return server

    return make


def _with_seedvr2(server: Server) -> Iterator[Server]:
    state = seeded_state_dict("seedvr2", dim=None if server.gpu else 32)
    server.add_vae("seedvr2.safetensors", state)
    with server:
        yield server


@pytest.fixture(scope="session")
def cpu_server(new_server: Callable[..., Server]) -> Iterator[Server]:
    # The default cache keeps little of earlier runs on a machine with little RAM to spare.
    yield from _with_seedvr2(new_server("--cpu", "--supports-fp8-compute", "--cache-lru", "50"))


@pytest.fixture(scope="session")
def gpu_server(new_server: Callable[..., Server]) -> Iterator[Server]:
    """With ComfyUI's defaults, which include dynamic VRAM."""
    yield from _with_seedvr2(new_server())


@pytest.fixture
def lowvram_server(new_server: Callable[..., Server]) -> Iterator[Server]:
    # --lowvram does nothing while dynamic VRAM is on.
    yield from _with_seedvr2(new_server("--lowvram", "--disable-dynamic-vram"))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def server(request: pytest.FixtureRequest) -> Server:
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def cancel_on_progress(server: Server) -> Callable[[Event], None]:
    """An `on_event` that presses Cancel once a twentieth of the work is done."""
    pressed = False

    def on_event(event: Event) -> None:
        nonlocal pressed
        if (
            not pressed
            and event.type == "progress"
            and event.data["value"] * 20 >= event.data["max"]
        ):
            pressed = True
            server.fetch("/interrupt", {})

    return on_event
