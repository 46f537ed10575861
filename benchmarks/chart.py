"""Draws docs/chart.svg from benchmarks/results/calls.json."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FAMILIES = {"wan21": "Wan 2.1", "seedvr2": "SeedVR2"}
RUNNERS = {
    "stock": ("Stock ComfyUI", "#8b949e"),
    "mma": ("Halo, mma.sync kernels", "#79b8ff"),
    "wgmma": ("Halo, Hopper kernels", "#1f6feb"),
}
#: The figure, its title and unit, and where its bars start.
PANELS = (("seconds", "Time", "s", 190), ("peak_gib", "Peak VRAM beyond the weights", "GiB", 560))
BAR_LENGTH, ROW, GROUP, TOP = 260, 18, 72, 44


def _text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{words}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="14" fill="{colour}"/>'


def draw(report: dict[str, Any]) -> str:
    rows = [row for row in report["results"] if row["runner"] in RUNNERS]
    groups = list(dict.fromkeys((row["case"], row["operation"]) for row in rows))
    parts = [_text(left, 26, title, "bold") for _, title, _, left in PANELS]
    for index, (case, operation) in enumerate(groups):
        family, size = case.split()
        parts.append(_text(16, TOP + index * GROUP + 20, f"{FAMILIES[family]} {operation}", "bold"))
        parts.append(_text(16, TOP + index * GROUP + 38, size))
    for row in rows:
        y = TOP + GROUP * groups.index((row["case"], row["operation"]))
        y += ROW * list(RUNNERS).index(row["runner"])
        for key, _, unit, left in PANELS:
            length = BAR_LENGTH * row[key] / max(other[key] for other in rows)
            gain = f" ({row['speedup']:.1f}x)" if key == "seconds" and "speedup" in row else ""
            parts.append(_bar(left, y, length, RUNNERS[row["runner"]][1]))
            parts.append(_text(left + length + 6, y + 12, f"{row[key]:.2f} {unit}{gain}"))

    foot = TOP + GROUP * len(groups)
    for index, (name, colour) in enumerate(RUNNERS.values()):
        parts += [
            _bar(190 + 200 * index, foot, 14, colour),
            _text(210 + 200 * index, foot + 12, name),
        ]
    parts.append(_text(16, foot + 12, report["card"]))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 910 {foot + 30}" '
        'font-family="sans-serif" font-size="13" fill="#24292f">\n'
        '<rect width="100%" height="100%" fill="#ffffff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    measured = json.loads((ROOT / "benchmarks" / "results" / "calls.json").read_text())
    (ROOT / "docs" / "chart.svg").write_text(draw(measured))
