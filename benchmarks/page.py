"""Fills the tables of docs/benchmarks.md from benchmarks/results/. It needs no GPU.

A table stands between `<!-- name -->` and `<!-- end -->`. The text around it is left as it is.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"

#: A cell is text, None for a blank, or a number with its decimal places.
Cell = str | tuple[float | None, int] | None
Row = dict[str, Cell]

_FAMILIES = {
    "wan21": "Wan 2.1",
    "wan22": "Wan 2.2",
    "seedvr2": "SeedVR2",
    "ltx": "LTX",
    "hunyuan": "HunyuanVideo",
    "hunyuan15": "HunyuanVideo 1.5",
    "flux": "Flux",
    "cogvideox": "CogVideoX",
    "mochi": "Mochi",
    "minimax": "MiniMax H3",
}
_RUNNERS = {"stock": "stock", "cudnn": "library baseline", "wgmma": "`wgmma`", "mma": "`mma`"}
_FORMATS = {"int8": "int8", "convrot": "int8 ConvRot", "int8_one_scale": "int8, one scale"}
#: The first pattern that a kernel's name matches.
_KINDS_OF_WORK = {
    "Winograd convolutions": r"halo_conv_.*_f[24]",
    "Direct convolutions": r"halo_conv_w?g?mma",
    "Norms": r"halo_norm_f",
    "Attention": r"halo_attention",
    "No kernel running": r"no kernel",
    "Other kernels": r"",
}

#: By name: the suite that it comes from, and what makes its rows from that suite's results.
TABLES: dict[str, tuple[str, Callable[[Any], Iterable[Row]]]] = {}


def table(name: str, suite: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rows: Callable[..., Any]) -> Callable[..., Any]:
        TABLES[name] = suite or name, rows
        return rows

    return register


def _case(row: dict[str, Any]) -> str:
    family, size = row["case"].split()
    return f"{_FAMILIES[family]} {row.get('operation', 'decode')}, {size}"


def _waiting(row: dict[str, Any]) -> Cell:
    found = re.search(r"([\d.]+) GiB waiting", row["plan"])
    return float(found[1]) if found else 0, 1


@table("calls")
def _calls(results: Any) -> Iterator[Row]:
    for row in results:
        yield {
            "Case": _case(row),
            "Runner": _RUNNERS[row["runner"]],
            "Time, s": (row["seconds"], 2),
            "Speed-up": (row.get("speedup"), 1),
            "First call, s": (row["first_call_seconds"], 1),
            "Peak VRAM, GiB": (row["peak_gib"], 1),
            "PSNR, dB": (row["psnr_db"], 1),
        }


@table("profile", "calls")
def _profile(results: Any) -> Iterator[Row]:
    for row in (row for row in results if row["runner"] == "wgmma"):
        spent = dict.fromkeys(_KINDS_OF_WORK, 0.0)
        for kernel, milliseconds in row["gpu_milliseconds"].items():
            kind = next(kind for kind, name in _KINDS_OF_WORK.items() if re.match(name, kernel))
            spent[kind] += milliseconds
        yield {"Case": _case(row), **{kind: (total, 0) for kind, total in spent.items()}}


@table("small")
def _small(results: Any) -> Iterator[Row]:
    for row in results:
        yield {
            "Case": _case(row),
            "Runner": _RUNNERS[row["runner"]],
            "Time, ms": (1000 * row["seconds"], 0),
            "Speed-up": (row.get("speedup"), 1),
            "At a new size, ms": (1000 * row["new_size_seconds"], 0),
        }


@table("families")
def _families(results: Any) -> Iterator[Row]:
    for row in results:
        yield {
            "Case": _case(row),
            "Stock, s": (row["stock"]["seconds"], 2),
            "Halo, s": (row["halo"]["seconds"], 2),
            "Speed-up": (row["speedup"], 1),
            "Stock, GiB": (row["stock"]["peak_gib"], 1),
            "Halo, GiB": (row["halo"]["peak_gib"], 1),
            "Budget, GiB": (row["budgeted"]["budget_gib"], 1),
            "In it, s": (row["budgeted"]["seconds"], 2),
            "Stock, dB": (row["small"]["stock_psnr_db"], 1),
            "Halo, dB": (row["small"]["halo_psnr_db"], 1),
        }


@table("budgets")
@table("budgets-async")
def _budgets(results: Any) -> Iterator[Row]:
    for row in (row for row in results if "budget_gib" in row):
        yield {
            "Case": _case(row),
            "Budget, GiB": (row["budget_gib"], 1),
            "Time, s": (row["seconds"], 2),
            "First call, s": (row["first_call_seconds"], 1),
            "Baseline": row.get("baseline"),
            "Time over it": (row.get("time_over_baseline"), 2),
            "Reserved, GiB": (row["peak_reserved_gib"], 2),
            "In RAM, GiB": _waiting(row),
            "PCIe, GB/s": (row["pcie_gb_per_second"], 0),
        }


@table("lengths", "budgets")
def _lengths(results: Any) -> Iterator[Row]:
    for row in (row for row in results if "ram_range_gib" in row):
        yield {
            "Case": _case(row),
            "Time, s": (row["seconds"], 2),
            "Peak VRAM, GiB": (row["peak_gib"], 1),
            "RAM varies by, MiB": (1024 * row["ram_range_gib"], 0),
        }


@table("scarce")
def _scarce(results: Any) -> Iterator[Row]:
    for row in results:
        stock = row.get("stock", {})
        yield {
            "Case": _case(row),
            "VRAM, GiB": (row["vram_gib"], 0),
            "RAM, GiB": (row["ram_gib"], 0),
            "Tiles": (row["tiles"], 0),
            "Halo, s": (row["halo"]["seconds"], 2),
            "First call, s": (row["halo"]["first_call_seconds"], 1),
            "Stock, s": (stock.get("seconds"), 2),
            "Speed-up": (row.get("speedup"), 1),
            "Stock, GiB": (stock.get("peak_gib"), 1),
            "Halo, dB": (row["halo"].get("psnr_db"), 1),
            "Stock, dB": (stock.get("psnr_db"), 1),
        }


@table("conv_norm")
def _conv_norm(results: Any) -> Iterator[Row]:
    for row in results["layers"]:
        height, width, channels = row["shape"].split("x")
        times = row["milliseconds"]
        yield {
            "Layer": f"{width}x{height}x{channels}",
            "`wgmma`": (times["wgmma"], 2),
            "cuDNN": (times["cudnn"], 2),
            "Gain over cuDNN": (row["best_over_cudnn"], 2),
            "`mma`": (times["mma"], 2),
            "kitchen": (times["kitchen"], 2),
            "Gain over kitchen": (row["mma_over_kitchen"], 2),
            "GroupNorm, %": (100 * row["group_norm_share_of_copy"], 0),
            "RMS norm, %": (100 * row["rms_norm_share_of_copy"], 0),
        }
    means = results["geometric_means"]
    yield {
        "Layer": "geometric mean",
        "Gain over cuDNN": (means["best_over_cudnn"], 2),
        "Gain over kitchen": (means["mma_over_kitchen"], 2),
    }


@table("precision")
def _precision(results: Any) -> Iterator[Row]:
    for name, psnr in results["psnr_db"].items():
        yield {"Convolutions": name, "PSNR, dB": (psnr, 1)}


def _shape(row: dict[str, Any]) -> str:
    return "x".join(map(str, row["shape"]))


@table("int8", "linears")
def _int8(results: Any) -> Iterator[Row]:
    for key, name in _FORMATS.items():
        for row in results["layers_top_per_second"]:
            rates = {_RUNNERS[runner]: (rate, 0) for runner, rate in row[key].items()}
            yield {"Weights": name, "MxNxK": _shape(row), "bf16": (row["bf16"], 0), **rates}
        gains = {_RUNNERS[r]: (gain, 2) for r, gain in results["geometric_mean_gain"][key].items()}
        yield {"Weights": name, "MxNxK": "mean gain", **gains}


@table("fp8", "linears")
def _fp8(results: Any) -> Iterator[Row]:
    for row in results["layers_top_per_second"]:
        yield {
            "MxNxK": _shape(row),
            "Stock's op": (row["fp8"]["stock"], 0),
            "Halo's op": (row["fp8"]["halo"], 0),
            "Stock's layer": (row["fp8_layer"]["stock"], 0),
            "Halo's layer": (row["fp8_layer"]["halo"], 0),
        }
    op, layer = (results["geometric_mean_gain"][key]["halo"] for key in ("fp8", "fp8_layer"))
    yield {"MxNxK": "mean gain", "Halo's op": (op, 2), "Halo's layer": (layer, 2)}


@table("feed_forward", "linears")
def _feed_forward(results: Any) -> Iterator[Row]:
    for row in results["wan_14b"]:
        runners = row["feed_forward"]
        ours = runners["halo"]
        stock = min((v for k, v in runners.items() if k != "halo"), key=lambda each: each["ms"])
        yield {
            "Weights": (_FORMATS | {"int8": _FORMATS["int8_one_scale"]}).get(row["format"], "fp8"),
            "Tokens": (row["tokens"], 0),
            "Stock, ms": (stock["ms"], 1),
            "Halo, ms": (ours["ms"], 1),
            "Gain": (stock["ms"] / ours["ms"], 2),
            "Stock, GiB": (stock["peak_gib"], 2),
            "Halo, GiB": (ours["peak_gib"], 2),
        }


@table("int8_error")
def _int8_error(results: Any) -> Iterator[Row]:
    for row in results:
        yield {
            "Path": row["path"],
            "Median layer": (100 * row["median_layer"], 2),
            "Worst layer": (100 * row["worst_layer"], 2),
            f"Worse than stock fp8, of {row['layers']}": (row["layers_worse_than_stock_fp8"], 0),
            "Whole encoder": (100 * row["whole_encoder"], 2),
            "Seeded layer": (100 * row["median_seeded_layer"], 2),
        }


def _text(cell: Cell) -> str:
    if isinstance(cell, tuple):
        return "" if cell[0] is None else f"{cell[0]:,.{cell[1]}f}"
    return cell or ""


def render(name: str) -> str:
    suite, make_rows = TABLES[name]
    path = f"benchmarks/results/{suite}.json"
    report = json.loads((ROOT / path).read_text(encoding="utf-8"))
    rows = list(make_rows(report["results"]))
    rules = ["--:" if isinstance(cell, tuple) else "---" for cell in rows[0].values()]
    lines = [list(rows[0]), rules, *([_text(row.get(key)) for key in rows[0]] for row in rows)]
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"{body}\n\n{report['card']}, commit {report['commit']}: [`{suite}.json`](../{path}).\n"


def filled(page: str) -> str:
    def fill(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{render(found[1])}<!-- end -->"

    return re.sub(r"<!-- (?!end )(\S+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
