"""C structs with named fields: packs them, and writes the C++ that holds the headers to them.

This module imports nothing but the standard library, so the build can load it without torch.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any


class Scalar:
    def __init__(self, c_type: str, code: str, *, relocated: bool = False) -> None:
        self.c_type, self.code = c_type, code
        self.size = self.alignment = struct.calcsize(f"<{code}")
        self.pointer_offsets: tuple[int, ...] = (0,) if relocated else ()


I8, U8, U16 = Scalar("i8", "b"), Scalar("u8", "B"), Scalar("u16", "H")
I32, U32, I64 = Scalar("i32", "i"), Scalar("u32", "I"), Scalar("i64", "q")
F32, F64 = Scalar("float", "f"), Scalar("double", "d")
#: An address, or zero. In a recorded launch it lies in the tape's allocation, and moves with that.
POINTER = Scalar("u64", "Q", relocated=True)
#: An address outside that allocation, which a recorded launch keeps as it is.
EXTERNAL_POINTER = Scalar("u64", "Q")


class Opaque:
    """A type whose bytes come from elsewhere."""

    def __init__(self, c_type: str, size: int, alignment: int) -> None:
        self.c_type, self.size, self.alignment, self.code = c_type, size, alignment, f"{size}s"
        self.pointer_offsets: tuple[int, ...] = ()


class Array:
    """Its value is one flat sequence. Where that is short, zeros follow."""

    def __init__(self, element: Scalar | Opaque, *shape: int) -> None:
        self.element, self.length = element, math.prod(shape)
        self.c_type = element.c_type + "".join(f"[{extent}]" for extent in shape)
        self.size, self.alignment = self.length * element.size, element.alignment
        self.code = f"{self.size}s"
        self.pointer_offsets: tuple[int, ...] = tuple(
            index * element.size + offset
            for index in range(self.length)
            for offset in element.pointer_offsets
        )

    def packers(self) -> list[Callable[..., bytes]]:
        """One for each count of values, so that unused entries cost nothing."""
        return [struct.Struct(f"<{self.element.code * n}").pack for n in range(self.length + 1)]


class Struct(Opaque):
    """Fields in the header's order, laid out as C does. Inside another, its value is its bytes."""

    def __init__(self, c_type: str, /, **fields: Scalar | Opaque | Array) -> None:
        self.fields = fields
        self.offsets: dict[str, int] = {}
        layout, end = "<", 0
        for name, field in fields.items():
            padding = -end % field.alignment
            self.offsets[name] = end + padding
            layout += f"{padding}x{field.code}"
            end += padding + field.size
        alignment = max(field.alignment for field in fields.values())
        padding = -end % alignment
        super().__init__(c_type, end + padding, alignment)
        self.pointer_offsets = tuple(
            self.offsets[name] + offset
            for name, field in fields.items()
            for offset in field.pointer_offsets
        )
        self._pack = struct.Struct(f"{layout}{padding}x").pack
        self._in_order = itemgetter(*fields)
        self._arrays = [(n, f.packers()) for n, f in fields.items() if isinstance(f, Array)]

    def pack(self, /, **values: Any) -> bytes:
        """Takes every field by name. ``b""`` is a struct of zeros."""
        if len(values) != len(self.fields):
            raise self._refusal(values)
        try:
            for name, packers in self._arrays:
                entries = values[name]
                values[name] = packers[len(entries)](*entries)
            return self._pack(*self._in_order(values))
        except KeyError:
            raise self._refusal(values) from None
        except IndexError:
            raise ValueError(f"{self.c_type}.{name} cannot hold {len(entries)} entries") from None

    def _refusal(self, values: dict[str, Any]) -> TypeError:
        missing = [name for name in self.fields if name not in values]
        unknown = [name for name in values if name not in self.fields]
        return TypeError(f"{self.c_type} lacks values for {missing}, and has no fields {unknown}")

    def with_nested(self) -> Iterator[Struct]:
        yield self
        for field in self.fields.values():
            inner = field.element if isinstance(field, Array) else field
            if isinstance(inner, Struct):
                yield from inner.with_nested()


def checks(params: Struct, constants: Mapping[str, int]) -> list[str]:
    """Statements that compile only if the headers agree (csrc/abi_checks.cuh)."""
    lines = [f"HALO_CHECK_VALUE({value}, {what});" for what, value in constants.items()]
    for each in dict.fromkeys(params.with_nested()):
        lines += [
            f"HALO_CHECK_FIELD({each.c_type}, {name}, {each.offsets[name]}, {field.c_type});"
            for name, field in each.fields.items()
        ]
        lines.append(f"HALO_CHECK_STRUCT({each.c_type}, {each.size}, {', '.join(each.fields)});")
    return lines
