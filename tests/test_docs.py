"""The manual's tables are the recorded results, and what it points to exists."""

import importlib
import json
import re
import shutil

import pytest
from halo_support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("kernels_native", "engine", "patches", "nodes", "scripts", "benchmarks", "tests")


@pytest.fixture
def manual(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("page")


def test_the_readme_and_the_benchmark_page_show_the_recorded_results(manual):
    texts = {path: path.read_text(encoding="utf-8") for path in manual.PAGES}
    assert {path: manual.filled(path) for path in texts} == texts, "run benchmarks/page.py"
    charts = dict(manual.chart.charts())
    assert {path: path.read_text(encoding="utf-8") for path in charts} == charts

    everything = "".join(texts.values())
    assert all(f"{path.name})" in everything for path in charts)
    assert all(f"<!-- {name} -->" in everything for name in manual.TABLES)


def test_the_lead_has_each_variants_fastest_seed_and_weights_the_mean_by_use(manual, tmp_path):
    def row(case, uses, variant, prompt, seconds, small=False):
        stages = dict.fromkeys(("load", "text", "encode", "sample", "decode", "save"), 1)
        names = {"case": case, "uses": uses, "variant": variant, "prompt": prompt, "size": "8x8"}
        return names | {"seconds": seconds, "stages": stages, "small": small, "blocks": None}

    rows = [
        *(row("Rare", 1, "halo", "seed", seconds) for seconds in (3, 2, 4)),
        row("Rare", 1, "stock", "seed", 8),
        row("Rare", 1, "fast", "seed", 1),
        row("Rare", 1, "halo", "seed", 0.1, small=True),
        row("Usual", 3, "stock", "seed", 12),
        row("Usual", 3, "stock_cudnn", "seed", 9),
        row("Usual", 3, "halo", "seed", 6),
        row("Usual", 3, "fast", "seed", 3),
        row("Usual", 3, "stock", "first", 18),
        row("Usual", 3, "halo", "first", 20),
        row("Without stock", 9, "halo", "seed", 1),
    ]
    report = {"card": "NVIDIA H100", "commit": "abc", "results": rows}
    (tmp_path / "prompt.json").write_text(json.dumps(report))
    shutil.copy(manual.RESULTS / "calls.json", tmp_path)

    def rendered(name):
        return manual.render(name, ROOT / "README.md", tmp_path)

    assert rendered("lead").splitlines()[2:5] == [
        "| Usual, 8x8 | 12.0 | 6.0 | 2.00 | 1.50 | 4.00 | 0.90 |",
        "| Rare, 8x8 | 8.0 | 2.0 | 4.00 |  | 8.00 |  |",
        "| Mean, weighted by use |  |  | 2.50 |  | 5.00 |  |",
    ]
    assert re.findall(r"\d[\d.]*", rendered("lead_sentence")) == ["2", "2.0", "4.0", "2.5", "5.0"]
    assert "| Usual | new seed | 12.0 | 1.33 | 2.00 | 4.00 |" in rendered("prompt")
    assert "| Rare | new seed | 1.0 / 1.0 |" in rendered("prompt_stages")
    chart = dict(manual.chart.charts(tmp_path))[ROOT / "docs" / "prompts.svg"]
    assert re.findall(r">(\d\.\d)<", chart) == ["2.0", "4.0", "1.3", "0.9", "4.0", "8.0"]


def test_the_readmes_other_figures_are_the_recorded_ones(manual):
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    calls = manual.recorded_rows(manual.RESULTS / "calls.json")
    decodes = [
        row["stock"]["seconds"] / row[kernels]["seconds"]
        for row in calls
        if row["operation"] == "decode" and not row["case"].endswith("x1")
        for kernels in ("wgmma", "mma")
    ]
    assert f"{min(decodes):.1f} to {max(decodes):.1f} times" in readme
    rows = manual.recorded_rows(manual.RESULTS / "sampling.json")
    steps = [row["exact"]["speedup"] for row in filter(manual.sampling_tables.is_roomy, rows)]
    assert f"a sampling step is {min(steps):.1f} to {max(steps):.1f} times as fast" in readme
    limited = manual.recorded_rows(manual.RESULTS / "budgets.json")[0]
    stock = next(row["stock"] for row in calls if row["case"] == limited["case"])
    assert f"{limited['limit']}, where stock takes {stock['peak_gib']:.0f}" in readme
    prompts = manual.recorded_rows(manual.RESULTS / "prompt.json")
    others = [row for row in prompts if row["template"] != "ltx23"]
    assert (
        f"without LTX-2.3 the mean is {manual.prompt_tables.mean_speed_up(others, 'halo'):.1f}"
        in readme
    )
    calculated = (ROOT / "docs" / "geforce.md").read_text(encoding="utf-8")
    gains = [
        *map(float, re.findall(r"\| RTX \d+ (?:\| [\d.]+ ){2}\| ([\d.]+) \| 1\.\d+, m", calculated))
    ]
    assert f"is then {min(gains):.1f} to {max(gains):.1f} times as fast" in readme


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in _anchors(target), f"{path}#{anchor}"
    for path in re.findall(rf"`((?:{'|'.join(FOLDERS)})/[\w/]+(?:\.\w+)?)`", text):
        assert (ROOT / path).exists() or path.endswith("/_C"), path
