"""Draws docs/chart.svg: each family's decode, from the calls and families suites."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tables import FAMILIES

ROOT = Path(__file__).resolve().parents[1]
RUNNERS = {"wgmma": ("Hopper's kernels", "#1f6feb"), "mma": ("mma, as on GeForce", "#79b8ff")}
#: The figure, its title, and where its bars start.
PANELS = (
    ("seconds", "Times as fast as stock", 200),
    ("first_call_seconds", "The same, in the first call at a size", 560),
)
UNIT, ROW, GROUP, TOP = 42, 16, 42, 40


def _text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{words}</text>'


def _bar(x: float, y: float, length: float, colour: str, height: int = 14) -> str:
    size = f'width="{length:.0f}" height="{height}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{colour}"/>'


def _decodes(calls: Any, families: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each case, and its figures by runner."""
    rows = [row for row in calls if row["operation"] == "decode"]
    for case in dict.fromkeys(row["case"] for row in rows):
        yield case, {row["runner"]: row for row in rows if row["case"] == case}
    for row in families:
        if row["operation"] == "decode":
            yield row["case"], row | {"wgmma": row["halo"]}


def draw(calls: dict[str, Any], families: dict[str, Any]) -> str:
    parts, top = [_text(left, 26, title, "bold") for _, title, left in PANELS], TOP
    for case, runs in _decodes(calls["results"], families["results"]):
        family, size = case.split()
        parts += [_text(16, top + 12, FAMILIES[family], "bold"), _text(16, top + ROW + 12, size)]
        for key, _, left in PANELS:
            for index, (runner, (_, colour)) in enumerate(RUNNERS.items()):
                gain, y = runs["stock"][key] / runs[runner][key], top + ROW * index
                parts.append(_bar(left, y, UNIT * gain, colour))
                parts.append(_text(left + UNIT * gain + 6, y + 12, f"{gain:.1f}"))
        top += GROUP

    parts += [_bar(left + UNIT, TOP - 4, 1, "#24292f", top - TOP) for _, _, left in PANELS]
    for index, (name, colour) in enumerate(RUNNERS.values()):
        left = 200 + 180 * index
        parts += [_bar(left, top + 6, 14, colour), _text(left + 20, top + 18, name)]
    cards = " and ".join(dict.fromkeys((calls["card"], families["card"])))
    parts.append(_text(560, top + 18, f"{cards}. The line is stock."))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 910 {top + 36}" '
        'font-family="sans-serif" font-size="13" fill="#24292f">\n'
        '<rect width="100%" height="100%" fill="#ffffff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    paths = (ROOT / "benchmarks" / "results" / f"{suite}.json" for suite in ("calls", "families"))
    (ROOT / "docs" / "chart.svg").write_text(draw(*(json.loads(p.read_text()) for p in paths)))
