"""Helpers for the tests of the build and of the two routes to a kernel."""

import ctypes
import json
from pathlib import Path
from typing import Any


class FakeDriver:
    """The controls and the record of one private copy of fake_driver.c."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.library = ctypes.CDLL(str(path))

    def set(self, **values: int) -> None:
        """Sets the C file's variables; ``capabilities`` sets that of device 0."""
        for name, value in values.items():
            ctypes.c_int.in_dll(self.library, name).value = value

    def calls(self, kind: str) -> list[dict[str, Any]]:
        text = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self.library, "calls")))
        records = map(json.loads, text.splitlines())
        return [record for record in records if record.pop("call") == kind]

    def has_context(self) -> bool:
        context = ctypes.c_void_p()
        self.library.cuCtxGetCurrent(ctypes.byref(context))
        return bool(context)
