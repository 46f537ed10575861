"""Fills the tables and draws the charts of the README and docs/ from benchmarks/results/.

A table stands between `<!-- name -->` and `<!-- end -->`. The text around it is left as it is.
"""

import re
from pathlib import Path
from typing import Any

import chart
import geforce_tables  # noqa: F401
import kernel_tables  # noqa: F401
import prompt_tables  # noqa: F401
import sampling_tables  # noqa: F401
from run import RESULTS, ROOT, recorded_rows
from tables import TABLES, Cell, Row

PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "geforce.md")


def _text(cell: Cell) -> str:
    if isinstance(cell, tuple):
        return "" if cell[0] is None else f"{cell[0]:,.{cell[1]}f}"
    return cell or ""


def _markdown(rows: list[Row]) -> str:
    """Leaves out a column that is blank, and the card's if there is only one."""
    texts = {title: [_text(row.get(title)) for row in rows] for title in rows[0]}
    titles = [x for x in texts if any(texts[x]) and (x != "Card" or len({*texts[x]}) > 1)]
    rules = ["--:" if isinstance(rows[0][title], tuple) else "---" for title in titles]
    lines = [titles, rules, *zip(*map(texts.__getitem__, titles), strict=True)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _caption(results: list[dict[str, Any]], suite: str, page: Path) -> str:
    commits: dict[str, dict[str, None]] = {}
    for row in results:
        commits.setdefault(row["card"], {})[row["commit"]] = None
    origin = "; ".join(
        f"{card}, commit{'s' * (len(own) > 1)} {', '.join(own)}" for card, own in commits.items()
    )
    link = "../" * (page.parent != ROOT) + f"benchmarks/results/{suite}.json"
    return f"{origin}: [`{suite}.json`]({link})."


def render(name: str, page: Path, folder: Path = RESULTS) -> str:
    suite, make_rows, shows = TABLES[name]
    results = [*filter(shows, recorded_rows(folder / f"{suite}.json"))]
    made = make_rows(results) if results else ""
    if not (rows := made if isinstance(made, str) else [*made]):
        return "No run of this suite is recorded."
    return (
        rows if isinstance(rows, str) else f"{_markdown(rows)}\n\n{_caption(results, suite, page)}"
    )


def filled(page: Path) -> str:
    def fill(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{render(found[1], page)}\n<!-- end -->"

    text = page.read_text(encoding="utf-8")
    return re.sub(r"<!-- (?!end )(\S+) -->\n.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(filled(each), encoding="utf-8")
    chart.main()
