"""Thins the grids of tests marked `pairwise`, so that every two values still meet in some case."""

import itertools
from collections import defaultdict

import pytest


def thinned(items: list[pytest.Item]) -> list[pytest.Item]:
    """Returns the items to run. Each back end is covered by itself, and a GPU runs every case."""
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("pairwise") and not item.get_closest_marker("gpu"):
            grids[item.nodeid.partition("[")[0], item.callspec.params.get("backend")].append(item)
    spare = {item for grid in grids.values() for item in _spare(grid)}
    return [item for item in items if item not in spare]


def _spare(grid: list[pytest.Item]) -> list[pytest.Item]:
    """Takes the case with the most new pairs until none has any, and returns the rest."""
    pairs = {}
    for item in grid:
        values = [(name, repr(value)) for name, value in item.callspec.params.items()]
        pairs[item] = set(itertools.combinations_with_replacement(values, 2))
    while covered := max(pairs.values(), key=len, default=None):
        pairs = {item: own - covered for item, own in pairs.items() if own is not covered}
    return list(pairs)
