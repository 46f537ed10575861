"""The shared servers, on which a user turns automatic mode on for the length of a test."""

import pytest


def switched_on(server):
    server.switch(True)
    yield server
    server.switch(False)


@pytest.fixture(scope="session")
def bf16_server(new_server):
    with new_server("--bf16-unet") as server:
        yield server


@pytest.fixture(params=["cpu", pytest.param("bf16", marks=pytest.mark.gpu, id="gpu")])
def server(request):
    yield from switched_on(request.getfixturevalue(f"{request.param}_server"))


@pytest.fixture
def auto(cpu_server):
    yield from switched_on(cpu_server)
