"""api_examples/client.py, as a process against a real server."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
from halo_support import ROOT, seeded_latent
from halo_support.server import node

pytestmark = pytest.mark.slow
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}


def client(url, folder, content, *flags, **variables):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    (folder / "graph.json").write_bytes(content)
    command = [sys.executable, ROOT / "api_examples/client.py", "graph.json", "--server", url]
    options = {"cwd": folder, "env": os.environ | variables, "capture_output": True, "text": True}
    return subprocess.run([*command, *flags], timeout=300, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_fetches_every_kind_of_output_in_an_ascii_locale(cpu_server, tmp_path, encoding):
    def saving(kind, folder, **inputs):
        return node(kind, filename_prefix=f"{encoding}/{folder}/vidéo 猫", **inputs)

    graph = {
        "dark": cpu_server.load(torch.zeros(1, 4, 4, 3)),
        "light": cpu_server.load(torch.ones(1, 4, 4, 3)),
        "silence": node("EmptyAudio", duration=0.1, sample_rate=8000, channels=1),
        "1": saving("SaveImage", "a", images=["dark", 0]),
        "2": saving("SaveImage", "b", images=["light", 0]),
        "3": saving("SaveLatent", "c", samples=["dark", 1]),
        "4": saving("SaveAudio", "d", audio=["silence", 0]),
        "words": node("PrimitiveString", value="é猫"),
        "5": node("PreviewAny", source=["words", 0]),
    }
    content = json.dumps(graph, ensure_ascii=False).encode(encoding)
    result = client(cpu_server.url, tmp_path, content, **ASCII)

    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "halo_results").iterdir()
    assert json.loads((folder / "outputs.json").read_bytes())["5"] == {"text": ["é猫"]}
    made = [path.read_bytes() for path in (cpu_server.output / encoding).rglob("*.*")]
    assert len(made) == 4
    assert sorted(path.read_bytes() for path in folder.glob("vid*")) == sorted(made)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((ROOT / "example_workflows/compare.json").read_bytes(), "in the editor's format"),
        (b"[1]", "not a workflow in API format"),
        (b"\x89PNG\r\n", "not JSON"),
        (b"", "not JSON"),
    ],
    ids=["editor", "list", "picture", "empty"],
)
def test_it_names_a_file_that_it_cannot_queue(cpu_server, tmp_path, content, message):
    result = client(cpu_server.url, tmp_path, content)
    assert result.returncode == 1 and message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_timeout_cancels_the_prompt(cpu_server, tmp_path):
    graph = {
        "vae": node("VAELoader", vae_name="wan21.safetensors"),
        "halo": node("HaloPatchVAE", vae=["vae", 0]),
        "latent": cpu_server.load(seeded_latent(40, 32, 32)),
        "decode": node("VAEDecode", vae=["halo", 0], samples=["latent", 1]),
        "save": cpu_server.save("decode"),
    }
    result = client(cpu_server.url, tmp_path, graph, "--timeout", "2")
    assert result.returncode == 1 and "raise --timeout" in result.stderr
    while cpu_server.get("/queue")["queue_running"]:
        time.sleep(0.1)
    assert cpu_server.get("/halo/prompts?limit=1")[0]["status"] == "cancelled"


def test_a_server_that_never_answers_is_given_up(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = client(url, tmp_path, {}, "--timeout", "0.2")
    assert result.returncode == 1 and "Gave up after 0.2 s" in result.stderr
