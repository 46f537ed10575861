"""The demo's `--vae` takes a file, or else a name on Hugging Face."""

import argparse
import runpy
from pathlib import Path

import pytest
from halo_support import ROOT


@pytest.fixture
def vae_file(tmp_path, monkeypatch):
    def download(repository, file):
        if repository == "nobody/nothing":
            raise OSError("404")
        return f"/cache/{repository}/{file}"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    (tmp_path / "vaes").mkdir()
    (tmp_path / "vaes" / "mine").touch()
    return runpy.run_path(str(ROOT / "scripts" / "demo.py"))["vae_file"]


def test_a_name_is_downloaded_and_a_file_is_not(vae_file):
    assert vae_file("vaes/mine") == Path("vaes/mine").absolute()
    assert vae_file("a/sdxl-vae") == Path("/cache/a/sdxl-vae/diffusion_pytorch_model.safetensors")
    assert vae_file("a/b/split/wan.safetensors") == Path("/cache/a/b/split/wan.safetensors")


@pytest.mark.parametrize("text", ["absent", "vaes/absent", "/a/b", "./a/b", "nobody/nothing"])
def test_what_is_neither_is_named(vae_file, text):
    with pytest.raises(argparse.ArgumentTypeError, match=f"there is no file {text}") as error:
        vae_file(text)
    assert ("Hugging Face" in str(error.value)) == (text == "nobody/nothing")
