"""A thinned grid still pairs every two values."""

import itertools
from types import SimpleNamespace

from halo_support import grids


class Case:
    nodeid = "test_file.py::test_grid[case]"

    def __init__(self, **params):
        self.callspec = SimpleNamespace(params=params)

    def get_closest_marker(self, name):
        return name == "pairwise" or self.callspec.params["backend"] == "on the card"


def test_every_pair_is_left_on_each_back_end_and_a_gpu_keeps_every_case():
    values = list(itertools.product(range(2), range(3), range(4), range(2)))
    backends = "torch", "emulated", "on the card"
    cases = [Case(backend=b, w=w, x=x, y=y, z=z) for b in backends for w, x, y, z in values]
    kept = grids.thinned(cases)

    def pairs(among):
        return {
            pair for c in among for pair in itertools.combinations(c.callspec.params.items(), 2)
        }

    for backend in backends:
        whole, left = (
            [c for c in each if c.callspec.params["backend"] == backend] for each in (cases, kept)
        )
        assert pairs(left) == pairs(whole)
        assert left == whole if backend == "on the card" else len(left) < len(whole) / 2
