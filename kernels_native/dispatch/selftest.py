"""Runs every path through the kernels, on small ragged cases, against the torch reference.

The reference runs on the CPU, so a verdict owes nothing to cuDNN, cuBLAS or their settings. Only a
wrong result or a launch that the driver refuses is a verdict. Any other error, such as a lack of
memory, is raised, and the test runs again the next time.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from ..catalog import VARIANTS
from ..log import warn_once
from ..runtime import DriverError, disk_cache, loader
from ..selftest_case import Case
from .registry import OPS

#: The project's GPU tests have been run on these cards, with machine code compiled for them.
TESTED_CAPABILITIES = (90,)

CASES = tuple(dict.fromkeys(case for op in OPS for case in op.cases))

_verdicts: dict[tuple[object, ...], dict[str, str]] = {}


def check(case: Case, device: torch.device) -> str | None:
    """What the kernels get wrong in one case, if anything."""
    try:
        ours = case.outputs(device, native=True)
    except DriverError as error:
        return f"{case.label}: {error}"
    return case.difference(ours, case.outputs(torch.device("cpu"), native=False))


def run(device_index: int, among: Collection[str] = tuple(VARIANTS)) -> dict[str, str | None]:
    """Tests each of these variants that the card can load: its name, then what is wrong or None."""
    choices = loader.choices(device_index)
    usable = {name for name in among if choices[name].route}
    device = torch.device("cuda", device_index)
    found: dict[str, str | None] = {}
    passed: set[str] = set()
    with torch.cuda.device(device), torch.no_grad():
        for case in CASES:
            if usable.issuperset(case.kernels) and not found.get(case.kernels[0]):
                problem = check(case, device)
                found |= {name: found.get(name) or problem for name in case.kernels}
                passed.update(() if problem else case.kernels)
    # One that only assists in others' cases is not to blame if any of them passes.
    return found | dict.fromkeys(passed - {case.kernels[0] for case in CASES})


def failures(device_index: int, among: tuple[str, ...]) -> dict[str, str]:
    """Which of these loaded variants to switch off, and why. They are tested once on each card."""
    card, choices = loader.usable_card(device_index), loader.choices(device_index)
    images = tuple((choices[name].route, choices[name].architecture) for name in among)
    question = (device_index, card, among, images)
    if question not in _verdicts:
        own_code = (f"sm_{card.capability}", f"sm_{card.capability}a")
        if card.capability in TESTED_CAPABILITIES and all(a in own_code for _, a in images):
            return _verdicts.setdefault(question, {})
        key = f"self-test/{loader.identity(among, device_index)}"
        with disk_cache.lock(key):
            if question not in _verdicts:
                _verdicts[question] = _recall_or_run(key, device_index, among)
    return _verdicts[question]


def _recall_or_run(key: str, device_index: int, among: tuple[str, ...]) -> dict[str, str]:
    if disk_cache.recall(key) is True:
        return {}
    failed = {name: problem for name, problem in run(device_index, among).items() if problem}
    for name, problem in failed.items():
        warn_once(f"{name} is off, because it failed its self-test ({problem})")
    # A failure is not stored: after a restart it is looked for again.
    if not failed:
        disk_cache.remember(key, True)
    return failed
