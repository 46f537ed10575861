"""The cache survives other writers, damage and a folder that cannot be written."""

import errno
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from halo_support import ROOT

from comfy_halo.kernels_native.runtime import disk_cache


def test_the_default_folder_is_the_users_not_the_packs(monkeypatch, tmp_path):
    monkeypatch.delenv("HALO_KERNEL_CACHE")
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    assert not disk_cache.directory().is_relative_to(ROOT)
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    assert disk_cache.directory() == tmp_path / "comfyui-halo" / "kernels"


def test_a_finding_lasts_until_the_source_changes(monkeypatch):
    assert disk_cache.recall("card/a") is None
    disk_cache.remember("card/a", {"faster": [1.5, None]})
    assert disk_cache.recall("card/a") == {"faster": [1.5, None]}
    assert disk_cache.recall("card/b") is None
    monkeypatch.setattr(disk_cache, "_SOURCE_DIGEST", "edited")
    assert disk_cache.recall("card/a") is None


@pytest.mark.parametrize(
    "edited",
    ["runtime/launcher.py", "conv/launch.py", "csrc/conv/params.cuh", "../patches/__init__.py"],
)
def test_any_source_in_the_package_counts_wherever_the_cache_module_lies(tmp_path, edited):
    package = tmp_path / "kernels_native"
    for name in ("runtime/cache.py", edited):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text("height, width")
    before = disk_cache._package_digest(package / "runtime/cache.py")
    (package / "runtime/cache.pyc").write_text("made by running")
    assert disk_cache._package_digest(package / "runtime/cache.py") == before
    (package / edited).write_text("width, height")
    assert disk_cache._package_digest(package / "runtime/cache.py") != before


def test_an_entry_that_another_server_holds_open_is_no_failure(monkeypatch, kernel_cache, caplog):
    def refuse(*arguments):
        raise PermissionError(errno.EACCES, "Access is denied")

    disk_cache.write("key", b"payload")
    monkeypatch.setattr(Path, "replace", refuse)
    assert disk_cache.write("key", b"payload")
    assert len(list(kernel_cache.iterdir())) == 1 and not caplog.text


def test_an_entry_that_is_open_for_a_moment_is_replaced(monkeypatch, caplog):
    replace, refusals = Path.replace, [PermissionError(errno.EACCES, "Access is denied")] * 2

    def replace_later(*paths):
        if refusals:
            raise refusals.pop()
        return replace(*paths)

    disk_cache.write("key", b"old")
    monkeypatch.setattr(Path, "replace", replace_later)
    assert disk_cache.write("key", b"new")
    assert disk_cache.read("key") == b"new" and not caplog.text


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(kernel_cache, caplog, damage):
    disk_cache.write("key", b"payload")
    (entry,) = kernel_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.read("key") is None
    assert "damaged" in caplog.text


def test_readers_never_see_half_of_a_write(kernel_cache, caplog):
    payloads = [bytes([value]) * 2**20 for value in range(4)]
    start = threading.Barrier(len(payloads))
    # Windows may refuse to open a file while it is being replaced, which is a miss.
    whole = [*payloads, None] if sys.platform == "win32" else payloads

    def churn(payload):
        start.wait()
        return all(
            disk_cache.write("key", payload) and disk_cache.read("key") in whole for _ in range(20)
        )

    with ThreadPoolExecutor(len(payloads)) as pool:
        assert all(pool.map(churn, payloads))
    assert len(list(kernel_cache.iterdir())) == 1
    assert not caplog.text


def test_a_read_only_cache_still_serves_and_warns_once(monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    disk_cache.remember("old", 1)
    # Permission bits would not stop root, who runs the tests in a container.
    monkeypatch.setattr(Path, "write_bytes", refuse)
    disk_cache.remember("new", 2)
    disk_cache.remember("newer", 3)
    assert [disk_cache.recall(key) for key in ("old", "new", "newer")] == [1, 2, 3]
    assert caplog.text.count("Set HALO_KERNEL_CACHE") == 1
