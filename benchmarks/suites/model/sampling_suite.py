"""The rows of the sampling suite, as options of sampling.py.

Dynamic VRAM and its allocator must start before torch does, so workers do the sampling, and this
module imports torch late. This process writes the files, and never while a model is timed.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import sampling
from sampling_files import written

_ROOMY = "--variants stock stock_cudnn exact"
_SMALL_CARD = "--lora --free 11 --variants stock fast exact"
_COLD = f"{_SMALL_CARD} --cold"
_ONE_SAMPLING = "--cold --turns 1"
_GGUF = f"{_COLD} --turns 3"
#: Two blocks make the card's one-time tests and timings, which a first sampling leaves out.
_WARM_UP = "--blocks 2 --variants exact fast --turns 1 --steps 2"

PARTS = {
    "sdxl": (_ROOMY,),
    "z_image": (_ROOMY, _COLD, f"--free 7 --variants stock exact {_ONE_SAMPLING}"),
    "krea2": (_ROOMY, _COLD, f"--formats Q4_K {_GGUF}", f"--formats Q8_0 --reserve 1.5 {_GGUF}"),
    "qwen_image_edit": (
        _ROOMY,
        _COLD,
        f"--lora --free 11 --disable-dynamic-vram --variants exact {_ONE_SAMPLING}",
        f"--free 11 --ram 16 --variants stock exact {_ONE_SAMPLING}",
        "--lora --rank 128 --variants exact --cold --turns 4",
    ),
    "ltx23": (
        f"{_ROOMY} --turns 1",
        _COLD,
        f"--lora --free 7 0 --variants exact {_ONE_SAMPLING}",
    ),
    "h3": (f"{_ROOMY} --turns 1", _COLD),
    "wan": (f"{_ROOMY} --turns 1 --steps 2", f"{_SMALL_CARD} --turns 1 --steps 2"),
}
KEY = ("case", "format", "scale", "lora_rank", "free_gib", "ram_gib", "dynamic_vram")
FACTS = {"allocator": "cudaMallocAsync"}
#: The models whose files are in RAM together, which is 55 GiB at most.
_TOGETHER = (("sdxl", "z_image", "krea2"), ("qwen_image_edit", "ltx23"), ("h3", "wan"))


def _start(is_dynamic: bool) -> None:
    import dynamic_vram

    dynamic_vram.start(is_dynamic)
    import comfy.sd  # noqa: F401
    import comfy_extras.nodes_torch_compile  # noqa: F401

    import comfy_halo.patches  # noqa: F401


def _measured(case: Any, folder: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Runs in a worker."""
    if options.cold and "fast" in options.variants:
        logging.disable(logging.WARNING)  # which would list the other blocks' weights as unused
        few = sampling.parser().parse_args([*_WARM_UP.split(), "--lora"])
        few.gguf_pack = options.gguf_pack
        _ = [*sampling.rows(case, folder, few)]
        logging.disable(logging.NOTSET)
    return [*sampling.rows(case, folder, options)]


class _Workers(contextlib.ExitStack):
    """There is one with dynamic VRAM and one without. One that has failed is replaced."""

    def __init__(self, kinds: set[bool]) -> None:
        super().__init__()
        self._pools = {is_dynamic: self._started(is_dynamic) for is_dynamic in kinds}

    def _started(self, is_dynamic: bool) -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (is_dynamic,))
        self.enter_context(pool).submit(int)
        return pool

    def rows(self, case: Any, folder: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
        for pool in self._pools.values():  # so that none starts during a timing
            pool.submit(int).result()
        is_dynamic = not options.disable_dynamic_vram
        job = self._pools[is_dynamic].submit(_measured, case, folder, options)
        if error := job.exception():
            logging.error("%s failed", case.title, exc_info=error)
            self._pools[is_dynamic].shutdown()
            self._pools[is_dynamic] = self._started(is_dynamic)
            return [{"case": case.title, "format": case.form, "error": repr(error)}]
        return job.result()


def _options(models: Sequence[str]) -> Iterator[argparse.Namespace]:
    pack = os.environ.get("HALO_TEST_GGUF_PACK")
    for model in models:
        for words in PARTS[model]:
            options = sampling.parser().parse_args(["--models", model, *words.split()])
            if _GGUF in words and not pack:
                print("A GGUF file is not timed, because HALO_TEST_GGUF_PACK is not set.")
                continue
            options.gguf_pack = pack and Path(pack)
            yield options


def run(*models: str) -> Iterator[dict[str, Any]]:
    groups = [[*_options([x for x in group if x in (models or PARTS)])] for group in _TOGETHER]
    with _Workers({not x.disable_dynamic_vram for group in groups for x in group}) as workers:
        for group in filter(None, groups):
            cases = [case for options in group for case in sampling.cases(options)]
            with written(cases) as folders:
                for job in zip(cases, folders, group, strict=True):
                    yield from workers.rows(*job)
