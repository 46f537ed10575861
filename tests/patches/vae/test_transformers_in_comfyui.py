"""MiniMax H3 from a file, in a real server, under each way in which ComfyUI holds weights."""

from pathlib import Path

import pytest
from halo_support import seeded_latent, transformers, worst_frame_psnr
from halo_support.server import Server, link, node

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

FLAGS = {"dynamic": [], "offloaded": ["--novram", "--disable-dynamic-vram"]}
#: Against stock with the same file, in dB.
LEAST_PSNR = {"fp16": 70, "int8": 55}


@pytest.fixture(scope="module", params=FLAGS)
def server(request, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("comfyui"), FLAGS[request.param])
    loader = Path(__file__).with_name("shallow_h3_loader.py")
    link(server.directory / "custom_nodes" / loader.name, loader)
    for form in LEAST_PSNR:
        server.add_vae(f"{form}.safetensors", transformers.h3_state(3, 16, int8=form == "int8"))
    with server:
        assert ("DynamicVRAM support detected" in server.log) == (request.param == "dynamic")
        yield server


@pytest.mark.parametrize(("lora", "crowded"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("form", LEAST_PSNR)
def test_halo_gives_stocks_picture(server, form, lora, crowded):
    graph = {
        "loader": node("ShallowH3Loader", name=f"{form}.safetensors", lora=lora, crowded=crowded),
        "halo": node("HaloPatchVAE", vae=["loader", 0], precision="full", vram_budget_gb=0),
        "latent": server.load(seeded_latent(8, 17, 20, channels=24)),
    }
    pictures = []
    for vae in ("halo", "loader"):
        graph["decode"] = node("VAEDecode", samples=["latent", 1], vae=[vae, 0])
        run = server.run(graph | {"save": server.save("decode")})
        pictures.append(server.tensor(run, "save"))
        assert [r["fallbacks"] for r in server.records(run) if r["ran_stock"]] == []
        assert len(server.records(run)) == (vae == "halo")
    assert worst_frame_psnr(*pictures) > LEAST_PSNR[form]
