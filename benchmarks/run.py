"""Runs the benchmark's suites, and saves each one's rows. docs/benchmarks.md gives the method.

A suite is a module whose `run()` yields rows. It may also have `FACTS` for its file, a `KEY` that
names the fields that tell its rows apart, and `PARTS`, any of which `run` takes as arguments.
"""

import argparse
import datetime
import importlib
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
#: "step_work" is the last that times this process, because its profiler slows later launches.
SUITES = (
    "sampling",
    "calls",
    "budgets",
    "trained",
    "conv_norm",
    "attention",
    "token_kernels",
    "trial_cost",
    "step_work",
    "planning",
    "prompt",
)
_MODULES = {"sampling": "sampling_suite"}
#: What a row takes along from its file when a later run keeps it.
ORIGIN = ("card", "commit")

Row = dict[str, Any]


def commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    return found.stdout.strip() or "unknown"


def machine_facts(given_commit: str | None, allocator: str) -> dict[str, Any]:
    import torch

    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "commit": given_commit or commit(),
        "date": datetime.date.today().isoformat(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "allocator": allocator,
        "weights": "seeded",
    }


def recorded_rows(path: Path) -> list[Row]:
    """Returns a results file's rows, each with its card and commit."""
    report = json.loads(path.read_text(encoding="utf-8"))
    origin = {name: report[name] for name in ORIGIN if name in report}
    return [origin | row for row in report["results"]]


def record(
    run: Callable[[], Iterable[Row]],
    facts: dict[str, Any],
    path: Path,
    key: Sequence[str] = (),
    is_whole: bool = True,
) -> bool:
    """Saves the rows that `run` gives, and returns whether all went well.

    A whole run without an error replaces the file. Until then, each row is saved as it comes and
    replaces the earlier rows with its `key`. Without a key, the file stays as it was.
    """
    earlier = recorded_rows(path) if key and path.exists() else []
    rows: list[Row] = []
    errors: list[Row] = []
    began = time.perf_counter()

    def save(finished: bool) -> None:
        new = [[*map(row.get, key)] for row in rows]
        kept = [row for row in earlier if [*map(row.get, key)] not in new]
        report = facts | {"seconds": round(time.perf_counter() - began), "finished": finished}
        report |= {"errors": errors, "results": rows if finished and is_whole else kept + rows}
        if key or finished:
            path.write_text(json.dumps(report, indent=1) + "\n")

    try:
        for row in run():
            print(row, flush=True)
            (errors if "error" in row else rows).append(row)
            save(finished=False)
    except Exception:
        traceback.print_exc()
        errors.append({"error": traceback.format_exc(0).strip()})
    save(finished=not errors)
    print(f"{path.stem}: {time.perf_counter() - began:.0f} s, {len(errors)} errors", flush=True)
    return not errors


def _rows(suite: Any, parts: Sequence[str]) -> Iterable[Row]:
    import timing
    import torch

    with torch.inference_mode():
        timing.empty_card()
        yield from suite.run(*parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    words = f"any of {', '.join(SUITES)}; sampling:wan,h3 and prompt:wan,h3 run only those models"
    parser.add_argument("suites", nargs="*", metavar="suite", help=words)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--commit", help="what to record, in a copy that has no git history")
    parser.add_argument("--allocator", choices=("native", "cudaMallocAsync"), default="native")
    arguments = parser.parse_args()
    asked = [each.replace(":", ",").split(",") for each in arguments.suites or SUITES]
    if unknown := {name for name, *_ in asked} - set(SUITES):
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"backend:{arguments.allocator}"

    import torch

    if not torch.cuda.is_available() and arguments.suites != ["planning"]:
        parser.error("every suite but planning needs a CUDA GPU")
    folders = "tests/support", "benchmarks/suites", "benchmarks/suites/model"
    sys.path[:0] = (str(ROOT / folder) for folder in folders)
    import halo_support

    halo_support.load_pack()
    halo_support.use_comfyui_on_demand()
    suites = {name: importlib.import_module(_MODULES.get(name, name)) for name, *_ in asked}
    for name, *parts in asked:
        if unknown := set(parts) - set(known := getattr(suites[name], "PARTS", ())):
            choice = f"choose from {', '.join(known)}" if known else "it has no parts"
            parser.error(f"{name} has no part {', '.join(unknown)}; {choice}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    suffix = "" if arguments.allocator == "native" else "-async"
    facts, failed = machine_facts(arguments.commit, arguments.allocator), []
    for name, *parts in asked:
        suite, path = suites[name], arguments.out / f"{name}{suffix}.json"
        own = facts | getattr(suite, "FACTS", {})
        if not record(
            partial(_rows, suite, parts), own, path, getattr(suite, "KEY", ()), not parts
        ):
            failed.append(name)
    if failed:
        sys.exit(f"These suites had errors: {', '.join(failed)}")


if __name__ == "__main__":
    main()
