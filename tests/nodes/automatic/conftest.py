"""One server on which a user has turned automatic mode on, with small seeded models."""

from pathlib import Path

import pytest
import safetensors.torch
from halo_support import seeded_state_dict
from halo_support.server import Server, link


class AutomaticServer(Server):
    def __init__(self, directory, flags):
        super().__init__(directory, flags)
        probes = Path(__file__).with_name("automatic_probes.py")
        link(directory / "custom_nodes" / probes.name, probes)
        self.add_vae("wan21.safetensors", seeded_state_dict("wan21", dim=None if self.gpu else 16))

    def add_model(self, name, state, metadata=None):
        path = self.directory / "models" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(state, path, metadata)

    def switch(self, is_on):
        self.fetch("/settings/Halo.Automatic", is_on)

    def report(self, run):
        (report,) = self.get(f"/halo/prompts?prompt_id={run.prompt_id}")
        return report


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    return lambda *flags: AutomaticServer(tmp_path_factory.mktemp("comfyui"), flags)


@pytest.fixture(scope="session")
def cpu_server(start):
    # The default cache keeps little of earlier runs on a machine with little RAM to spare.
    with start("--cpu", "--supports-fp8-compute", "--cache-lru", "50") as server:
        yield server


@pytest.fixture(scope="session")
def gpu_server(start):
    with start("--bf16-unet") as server:
        yield server


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def server(request):
    server = request.getfixturevalue(f"{request.param}_server")
    server.switch(True)
    return server


@pytest.fixture
def auto(cpu_server):
    cpu_server.switch(True)
    return cpu_server
