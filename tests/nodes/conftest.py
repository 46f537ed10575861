"""Real ComfyUI servers, each started once and shared by the tests that name it."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from halo_support import seeded_state_dict
from halo_support.server import Event, Server, link


def _server(directory: pytest.TempPathFactory, flags: list[str]) -> Iterator[Server]:
    server = Server(directory.mktemp("comfyui"), flags)
    server.add_vae("wan21.safetensors", seeded_state_dict("wan21", dim=None if server.gpu else 16))
    server.add_vae("seedvr2.safetensors", seeded_state_dict("seedvr2"))
    loader = Path(__file__).with_name("small_seedvr2_loader.py")
    link(server.directory / "custom_nodes" / loader.name, loader)
    with server:
        yield server


@pytest.fixture(scope="session")
def cpu_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    yield from _server(tmp_path_factory, ["--cpu"])


@pytest.fixture(scope="session")
def gpu_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """With ComfyUI's defaults, which include dynamic VRAM."""
    yield from _server(tmp_path_factory, [])


@pytest.fixture
def lowvram_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    # --lowvram does nothing while dynamic VRAM is on.
    yield from _server(tmp_path_factory, ["--lowvram", "--disable-dynamic-vram"])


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
