"""Parameter structs: how they are packed, and that a header which disagrees does not compile."""

import ctypes
import dataclasses
import re
import shutil
import sys

import pytest
import torch
from build_support import NVCC, needs_nvcc, run

from comfy_halo.kernels_native.catalog import abi, sources
from comfy_halo.kernels_native.catalog.params import (
    EXTERNAL_POINTER,
    F32,
    I8,
    I32,
    POINTER,
    U16,
    Array,
    Struct,
)
from comfy_halo.kernels_native.catalog.variants import MODULATE, VARIANTS
from comfy_halo.kernels_native.runtime import loader, nvrtc

needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

INNER = Struct("Inner", flag=I8, start=POINTER, count=U16)
OUTER = Struct(
    "Outer", size=I32, parts=Array(INNER, 3), kept=EXTERNAL_POINTER, matrix=Array(F32, 3, 1)
)
VALUES = {"matrix": [0.5, 2], "kept": 2**63, "parts": [], "size": -7}


class Inner(ctypes.Structure):
    _fields_ = (("flag", ctypes.c_int8), ("start", ctypes.c_uint64), ("count", ctypes.c_uint16))


class Outer(ctypes.Structure):
    _fields_ = (
        *(("size", ctypes.c_int32), ("parts", Inner * 3)),
        *(("kept", ctypes.c_uint64), ("matrix", ctypes.c_float * 3)),
    )


def test_fields_lie_where_c_puts_them_in_whatever_order_they_are_given():
    parts = [b"", INNER.pack(count=9, flag=-1, start=4096)]
    expected = Outer(-7, (Inner(), Inner(-1, 4096, 9)), 2**63, (0.5, 2))
    assert OUTER.pack(**VALUES | {"parts": parts}) == bytes(expected)


def test_only_pointers_are_relocated():
    first = Outer.parts.offset + Inner.start.offset
    assert OUTER.pointer_offsets == tuple(first + n * ctypes.sizeof(Inner) for n in range(3))


def test_a_wrong_name_or_too_many_entries_are_refused():
    without_size = {name: value for name, value in VALUES.items() if name != "size"}
    for values, message in (
        (without_size, r"lacks values for \['size'\]"),
        (without_size | {"sise": 1}, r"\['size'\], and has no fields \['sise'\]"),
        (VALUES | {"more": 1}, r"no fields \['more'\]"),
    ):
        with pytest.raises(TypeError, match=message):
            OUTER.pack(**values)
    with pytest.raises(ValueError, match=r"Outer\.matrix cannot hold 4 entries"):
        OUTER.pack(**VALUES | {"matrix": [0] * 4})


def test_every_struct_is_checked_by_some_kernel():
    assert all(variant.params for variant in VARIANTS.values())
    checked = {each for variant in VARIANTS.values() for each in variant.params.with_nested()}
    modules = [each for name, each in sys.modules.items() if name.startswith(abi.__package__)]
    declared = [each for module in modules for each in vars(module).values()]
    assert checked == {each for each in declared if isinstance(each, Struct)}


#: A header, a change to it, and what the compiler then says.
MISTAKES = {
    "swapped": ("norm/modulate.cuh", "i32 height, width", "i32 width, height", "::height is i32"),
    "shifted": ("norm/modulate.cuh", "i32 side;", "i32 first, side;", "::side is i32 at 44"),
    "retyped": ("norm/modulate.cuh", "i32 side;", "u32 side;", "::side is i32"),
    "in the padding": ("norm/modulate.cuh", "i32 top;", "i32 top, left;", "binding names"),
    "shorter": ("norm/modulate.cuh", "by[48]", "by[47]", "::by is u64[48]"),
    "nested": ("common.cuh", "pixel_stride;\n  i32 dtype", "dtype, pixel_stride", "::dtype is"),
    "threads": ("norm/modulate.cuh", "kThreads = 256", "kThreads = 128", "kThreads is 256"),
    "a size": ("norm/modulate.cuh", "kRows = 4", "kRows = 2", "kRows is 4 in Python"),
    "a code": ("common.cuh", "kHalf = 0, kBFloat = 1", "kHalf = 1, kBFloat = 0", "kHalf is 0"),
}


def edited(mistake):
    header, right, wrong, _ = MISTAKES[mistake]
    texts = sources.headers(MODULATE.source())
    assert texts[header].count(right) == 1
    return texts | {header: texts[header].replace(right, wrong)}


@needs_nvrtc
@pytest.mark.parametrize("mistake", MISTAKES)
def test_nvrtc_refuses_a_header_that_disagrees(monkeypatch, mistake):
    monkeypatch.setattr(sources, "_read", edited(mistake).__getitem__)
    with pytest.raises(nvrtc.NvrtcError, match=re.escape(MISTAKES[mistake][3])):
        loader.compiler().compile(MODULATE, "sm_86")


@needs_nvrtc
def test_nvrtc_refuses_a_kernel_declared_with_anothers_parameters():
    assert loader.compiler().compile(MODULATE, "sm_86").image
    with pytest.raises(nvrtc.NvrtcError, match="Kernel::Params, FrameLayout"):
        loader.compiler().compile(dataclasses.replace(MODULATE, params=abi.FRAME_LAYOUT), "sm_86")


@needs_nvcc
def test_nvcc_refuses_swapped_fields(tmp_path):
    folder = shutil.copytree(sources.DIRECTORY, tmp_path / "csrc")
    (tmp_path / "unit.cu").write_text(MODULATE.source())
    command = NVCC, *sources.OPTIONS, "-arch=sm_86", "--ptx", f"-I{folder}", "unit.cu"
    assert run(*command, cwd=tmp_path) == ""
    (folder / "norm/modulate.cuh").write_text(edited("swapped")["norm/modulate.cuh"])
    assert "ModulateParams::height is i32 at 32" in run(*command, cwd=tmp_path, status=1)
