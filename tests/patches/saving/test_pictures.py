"""The stand-ins for ComfyUI's picture savers, held to the files that those write themselves."""

import errno
import io
import threading
import zlib
from pathlib import Path
from unittest import mock

import av
import folder_paths
import pytest
import torch
from comfy.cli_args import args
from comfy_api.internal import make_locked_method_func
from comfy_api.latest import io as comfy_io
from comfy_extras import nodes_images
from halo_support import synthetic_clip
from PIL import Image, PngImagePlugin

import nodes
from comfy_halo.patches import records
from comfy_halo.patches.saving import png, threaded_node

CLASSES = {
    "SaveImage": nodes.SaveImage,
    "PreviewImage": nodes.PreviewImage,
    "SaveImageAdvanced": nodes_images.SaveImageAdvanced,
}
HIDDEN = {"prompt": {"1": {"text": "naïve 雪 🎬"}}, "extra_pnginfo": {"wörkflow": {"id": "مرحبا"}}}


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    monkeypatch.setattr(png, "threads", lambda: 4)
    monkeypatch.setattr(records, "_save_history", {})


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Runs a node as the executor does, and returns its UI output and its files' bytes."""
    for name in ("output_directory", "temp_directory"):
        monkeypatch.setattr(folder_paths, name, str(tmp_path))

    def run(node, images, file_format="png", bit_depth="8-bit"):
        inputs = {"images": images, "filename_prefix": "雪/%width%_%batch_num%"}
        if isinstance(node, comfy_io.ComfyNode):
            hidden = {getattr(comfy_io.Hidden, name): value for name, value in HIDDEN.items()}
            type(node).GET_SCHEMA()
            clone = type(node).PREPARE_CLASS_CLONE({"hidden_inputs": hidden})
            method = make_locked_method_func(type(node), node.FUNCTION, clone)
            ui = method(**inputs, format={"format": file_format, "bit_depth": bit_depth}).ui
        else:
            ui = getattr(node, node.FUNCTION)(**inputs, **HIDDEN)["ui"]
        paths = [Path(tmp_path, each["subfolder"], each["filename"]) for each in ui["images"]]
        files = [path.read_bytes() for path in paths]
        for path in paths:
            path.unlink()
        return ui, files

    return run


def pictures(count=1, height=331, width=477, channels=3):
    clip = synthetic_clip(count, height, width) * 1.2 - 0.1
    return torch.cat([clip, clip.flip(1)], -1)[..., :channels]


def contents(file):
    """What Pillow and FFmpeg each read, and every chunk but the pixels'."""
    Image.open(io.BytesIO(file)).verify()  # the chunks' checksums
    chunks = [*png._chunks(file)]
    zlib.decompress(png._stream(chunks))  # the stream's own
    image = Image.open(io.BytesIO(file))
    with av.open(io.BytesIO(file)) as container:
        pixels = next(container.decode()).to_ndarray(format="rgba64le").tobytes()
    return image.tobytes(), image.text, pixels, [each for each in chunks if each[0] != b"IDAT"]


def bytes_with_zlib(file, kind):
    """The size of stock's file with zlib's deflate. From 13.1 Pillow has zlib-ng's, whose files
    are a few percent larger or smaller."""
    if kind == "SaveImageAdvanced":
        return len(file)
    stream = png._stream([*png._chunks(file)])
    deflate = zlib.compressobj(CLASSES[kind]().compress_level, memLevel=9, strategy=zlib.Z_FILTERED)
    again = deflate.compress(zlib.decompress(stream)) + deflate.flush()
    return len(file) - len(stream) + len(again)


def assert_saves_as_stock(save, kind, images, **options):
    node, threads = CLASSES[kind](), threading.active_count()
    ui, files = save(threaded_node(node, CLASSES), images, **options)
    assert [each["ran_stock"] for each in records.saves("")] == [False]
    assert threading.active_count() == threads
    stock_ui, stock_files = save(node, images, **options)
    assert ui == stock_ui
    for file, expected in zip(files, stock_files, strict=True):
        assert contents(file) == contents(expected)
        assert len(file) < 1.02 * bytes_with_zlib(expected, kind) + 1000
    return files


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(
    "size",
    [(2, 331, 477, 3), (1, 257, 301, 4), (1, 3, 50001, 3), (1, 20001, 5, 3), (1, 512, 341, 3)],
    ids=["a batch", "alpha", "wide", "tall", "whole bands"],
)
def test_the_file_has_stocks_name_pixels_and_chunks(save, kind, size):
    file, *_ = assert_saves_as_stock(save, kind, pictures(*size))
    assert Image.open(io.BytesIO(file)).text.keys() == {"prompt", "wörkflow"}


@pytest.mark.parametrize("kind", ["SaveImage", "SaveImageAdvanced"])
@pytest.mark.parametrize("content", ["flat", "noise", "grey"])
def test_other_kinds_of_picture_without_metadata(save, monkeypatch, kind, content):
    monkeypatch.setattr(args, "disable_metadata", True)
    noise = torch.rand(1, 600, 500, 3, generator=torch.Generator().manual_seed(0))
    images = {"flat": noise * 0, "noise": noise, "grey": pictures(1, 600, 500)[..., 0]}[content]
    (file,) = assert_saves_as_stock(save, kind, images)
    assert not Image.open(io.BytesIO(file)).text


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits(save, channels):
    images = pictures(channels=channels)
    assert_saves_as_stock(save, "SaveImageAdvanced", images, bit_depth="16-bit")


def test_an_exr_file_and_a_small_picture_are_stocks(save):
    exr = {"file_format": "exr", "bit_depth": "32-bit float"}
    for kind, options in (("SaveImageAdvanced", exr), ("SaveImage", {})):
        node, images = CLASSES[kind](), pictures(1, 32, 48)
        ours = save(threaded_node(node, CLASSES), images, **options)
        assert ours == save(node, images, **options)
    assert not records.saves("")


def test_a_png_that_is_compressed_already_is_kept():
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "PNG")
    assert png.compressed(given := file.getvalue()) is given


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("SaveImage", nodes.SaveImage, "save_images"),
        ("PreviewImage", nodes.SaveImage, "save_images"),
        ("SaveImage", nodes, "Image"),
        ("SaveImage", Image.Image, "save"),
        ("SaveImage", Image, "fromarray"),
        ("SaveImage", PngImagePlugin, "_save"),
        ("SaveImageAdvanced", nodes_images.SaveImageAdvanced, "execute"),
        ("SaveImageAdvanced", nodes_images, "_encode_image"),
        ("SaveImageAdvanced", nodes_images, "av"),
    ],
)
def test_a_node_that_another_pack_has_changed_is_left_alone(kind, owner, name):
    node = CLASSES[kind]()
    with mock.patch.object(owner, name, lambda *given, **named: None):
        assert threaded_node(node, CLASSES) is node
    ((_, summary, ran_stock),) = (each.values() for each in records.saves(""))
    assert ran_stock and "test_pictures" in summary


def test_another_packs_subclass_is_left_alone():
    node = type("Mine", (nodes.SaveImage,), {})()
    assert threaded_node(node, CLASSES) is node


def test_a_full_disk_leaves_no_part_of_a_file(save, tmp_path):
    class Full(io.FileIO):
        def write(self, data):
            super().write(data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

    node = threaded_node(nodes.SaveImage(), CLASSES)
    with mock.patch("builtins.open", Full), pytest.raises(OSError, match="No space"):
        save(node, pictures())
    assert not [*tmp_path.rglob("*.png")]


def test_an_earlier_file_that_cannot_be_written_is_kept(save, tmp_path):
    (earlier := tmp_path / "雪" / "477_0_00001_.png").parent.mkdir()
    earlier.write_bytes(b"earlier")
    node = threaded_node(nodes.SaveImage(), CLASSES)
    with (
        mock.patch("builtins.open", side_effect=PermissionError) as refusing,
        pytest.raises(PermissionError),
    ):
        save(node, pictures())
    assert Path(refusing.call_args.args[0]) == earlier and earlier.read_bytes() == b"earlier"
