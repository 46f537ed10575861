"""Draws the speed-ups of the VAEs' decodes and of whole prompts."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from prompt_tables import fastest, is_full_size, new_seeds
from run import RESULTS, ROOT, recorded_rows
from tables import FAMILIES, card, gain

_COLOURS = ("#1f6feb", "#79b8ff", "#8c959f")
#: Where each panel's bars start, and the length of the longest.
_LEFTS, _LONGEST = (200, 560), 290
_ROW, _GAP, _TOP = 16, 10, 40


class Group(NamedTuple):
    title: str
    size: str
    #: For each panel, each runner's speed-up.
    gains: list[list[float | None]]


def _text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(words, False)}</text>'


def _bar(x: float, y: float, length: float, colour: str, height: int = 14) -> str:
    size = f'width="{length:.0f}" height="{height}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{colour}"/>'


def _svg(panels: list[str], runners: list[str], groups: list[Group], results: Any) -> str:
    unit = _LONGEST / max(x or 1 for group in groups for panel in group.gains for x in panel)
    parts = [_text(left, 26, title, "bold") for left, title in zip(_LEFTS, panels, strict=True)]
    top = _TOP
    for title, size, gains in groups:
        parts += [_text(16, top + 12, title, "bold"), _text(16, top + _ROW + 12, size)]
        for left, panel in zip(_LEFTS, gains, strict=True):
            for place, speed_up in ((place, x) for place, x in enumerate(panel) if x):
                y = top + _ROW * place
                parts.append(_bar(left, y, unit * speed_up, _COLOURS[place]))
                parts.append(_text(left + unit * max(speed_up, 1) + 6, y + 12, f"{speed_up:.1f}"))
        top += _ROW * len(runners) + _GAP

    parts += [_bar(left + unit, _TOP - 4, 1, "#24292f", top - _TOP) for left in _LEFTS]
    for place, name in enumerate(runners):
        left = 16 + 184 * place
        parts += [_bar(left, top + 6, 14, _COLOURS[place]), _text(left + 20, top + 18, name)]
    cards = " and ".join(dict.fromkeys(str(card(row)["Card"]) for row in results))
    parts.append(_text(_LEFTS[1], top + 18, f"{cards}, seeded weights. The line is stock."))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 910 {top + 36}" '
        'font-family="sans-serif" font-size="13" fill="#24292f">\n'
        '<rect width="100%" height="100%" fill="#ffffff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _decodes(results: Any) -> str:
    runners, groups = {"wgmma": "Hopper's kernels", "mma": "mma, as on GeForce"}, []
    for row in (row for row in results if row["operation"] == "decode"):
        family, size = row["case"].split()
        gains = [[gain(row, x, key) for x in runners] for key in ("seconds", "first_call_seconds")]
        groups.append(Group(FAMILIES[family], size, gains))
    panels = ["Times as fast as stock", "The same, in the first call at a size"]
    return _svg(panels, [*runners.values()], groups, results)


def _prompts(results: Any) -> str:
    runners = {"halo": "Halo", "fast": "Halo in fast mode", "stock_cudnn": "Stock with cuDNN"}
    groups = []
    for case, runs in new_seeds(results).items():
        both = runs, fastest(results)[case].get("first", {})
        groups.append(
            Group(case, runs["halo"]["size"], [[gain(x, y) for y in runners] for x in both])
        )
    panels = ["Times as fast as stock, with a new seed", "The same, in the first prompt"]
    return _svg(panels, [*runners.values()], groups, results)


def charts(folder: Path = RESULTS) -> Iterator[tuple[Path, str]]:
    yield ROOT / "docs" / "chart.svg", _decodes(recorded_rows(folder / "calls.json"))
    prompts = [*filter(is_full_size, recorded_rows(folder / "prompt.json"))]
    yield ROOT / "docs" / "prompts.svg", _prompts(prompts)


def main() -> None:
    for path, text in charts():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
