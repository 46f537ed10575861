"""From `filename_prefix` to a name inside the output folder that Windows allows too."""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import PurePath
from typing import Any

from .sound import Warn

_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]')
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³])(?= *(\.|$))", re.I)
_SUFFIX = len("_000001_.partial.mp4")
_LONGEST_PATH = 259  # UTF-16 units, on Windows as it is installed
_LONGEST_NAME = 255  # bytes of UTF-8, on Linux
_SHORT_NAME = 32  # what is left of a name however deep its folder is


def expand(prefix: str, prompt: Mapping[str, Any], now: datetime) -> str:
    """Fill in `%date:yyyy-MM-dd%` and `%Node.widget%` by the editor's rules.

    The editor has done so already, unless the prompt came through the API or the prefix through a
    link. `%width%` and its like are left to ComfyUI, and anything unknown stays as it is written.
    """

    def fill(match: re.Match[str]) -> str:
        if match[1].startswith("date:"):
            return _date(match[1].removeprefix("date:"), now)
        value = _widget_value(prompt, *match[1].split(".")) if match[1].count(".") == 1 else None
        return match[0] if value is None else _FORBIDDEN.sub("_", value)

    return re.sub(r"%([^%]+)%", fill, prefix)


def _date(pattern: str, now: datetime) -> str:
    numbers = {"M": now.month, "d": now.day, "h": now.hour, "m": now.minute, "s": now.second}
    fields = {"yyyy": f"{now:%Y}", "yyy": "yyy", "yy": f"{now:%y}"}
    for letter, number in numbers.items():
        fields |= {letter * 2: f"{number:02}", letter: str(number)}
    return re.sub("|".join(fields), lambda match: fields[match[0]], pattern)


def _widget_value(prompt: Mapping[str, Any], name: str, widget: str) -> str | None:
    nodes = [node for node in prompt.values() if node.get("class_type") == name]
    nodes += [node for node in prompt.values() if (node.get("_meta") or {}).get("title") == name]
    value = nodes[0].get("inputs", {}).get(widget) if nodes else None
    if isinstance(value, int | float):
        return str(value).lower().removesuffix(".0")  # as JavaScript prints it
    return value if isinstance(value, str) else None  # a link has no value until it is run


def portable(prefix: str, output: str, warn: Warn) -> str:
    """The prefix, relative to the folder `output`, less what Windows or Linux would refuse."""
    root = PurePath(os.path.abspath(output))
    prefix = prefix.replace("\\", "/")
    absolute = prefix.startswith("/") or os.path.isabs(prefix)  # Windows' isabs wants a drive
    # Joined as text, because os.path.join on Windows reads "a:b" as a path on another drive.
    path = PurePath(os.path.normpath(prefix if absolute else f"{root}/{prefix}"))
    if not path.is_relative_to(root):
        raise ValueError(
            f"filename_prefix is {prefix!r}, which is outside the output folder. "
            "Give a path inside it, such as video/Halo."
        )
    wanted = path.relative_to(root).parts or ("Halo",)

    folders = [_allowed(part) for part in wanted[:-1]]
    name = _allowed(f"{wanted[-1]}_")[:-1]  # a counter follows, so "con" alone names no device
    room = max(_LONGEST_PATH - _units(str(root)) - len("//") - _SUFFIX, 2 * _SHORT_NAME)
    folder = "/".join(_cut(part, "utf-8", _LONGEST_NAME) for part in folders)
    # Cutting can uncover a device name, whose repair takes one more unit.
    folder = _cut(folder, "utf-16-le", 2 * (room - min(_units(name), _SHORT_NAME) - 1))
    folders = [_allowed(re.sub(r"[. ]$", "_", part)) for part in folder.split("/") if part]
    name = _cut(name, "utf-16-le", 2 * (room - _units("/".join(folders))))
    name = _cut(name, "utf-8", _LONGEST_NAME - _SUFFIX)
    name = re.sub(r"\.(?=\.)", "_", name)  # ComfyUI's /view refuses a name with two dots in a row

    result = "/".join([*folders, name])
    if result != "/".join(wanted):
        warn(f"filename_prefix was changed to {result!r}, so that the name is valid on any system.")
    return result


def _allowed(part: str) -> str:
    part = _FORBIDDEN.sub("_", part)
    device = _DEVICE.match(part)
    return f"{device[0]}_{part[device.end() :]}" if device else part


def _units(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def _cut(text: str, encoding: str, size: int) -> str:
    """The whole characters that fit in `size` bytes."""
    return text.encode(encoding)[:size].decode(encoding, "ignore")
