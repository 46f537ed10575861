"""One of two ranks that share a model's tokens, as Raylight's workers do. test_ranks.py runs it.

Arguments: the rank, and a folder through which the ranks meet and in which results are saved.
"""

import contextlib
import datetime
import itertools
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as group

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
sys.path.insert(0, str(Path(__file__).parents[2] / "support"))

from halo_support import load_pack  # noqa: E402
from halo_support.zoo import MODELS  # noqa: E402

load_pack()

from comfy.ldm.modules.attention import attention_pytorch  # noqa: E402

from comfy_halo.engine.blocks import Runner  # noqa: E402
from comfy_halo.patches import patch_model  # noqa: E402
from comfy_halo.patches.model.capture.capture import Capture  # noqa: E402

collectives = []


def exchanged(name, x):
    """Adds a little of the other rank's tensor, so that any mismatch shows in the result."""
    collectives.append((name, *x.shape))
    both = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(2)]
    group.all_gather(both, x.contiguous())
    return x + both[1 - RANK] / 4


def with_own_forwards(patcher):
    """Raylight's way with Wan, LTX and Z-Image."""
    for name, module in patcher.model.diffusion_model.named_modules():
        if "attn" in name.rpartition(".")[2] and "blocks." in name and [*module.children()]:

            def forward(self, *args, name=name, **kwargs):
                return exchanged(name, type(self).forward(self, *args, **kwargs))

            module.forward = types.MethodType(forward, module)


def with_other_arguments(patcher):
    """Raylight's way with Qwen-Image, whose attention's own code could not take them."""
    for block in patcher.model.diffusion_model.transformer_blocks:
        heads, block.attn.heads = block.attn.heads, None

        def forward(self, heads=heads, **kwargs):
            with mock.patch.object(self, "heads", heads):
                image, text = type(self).forward(self, **kwargs)
            return exchanged("attn", image), text

        block.attn.forward = types.MethodType(forward, block.attn)


def with_an_override(patcher):
    def attention(function, *args, **kwargs):
        return exchanged("attention", attention_pytorch(*args, **kwargs))

    patcher.model_options["transformer_options"]["optimized_attention_override"] = attention


def with_a_callback(patcher):
    patcher.set_model_patch(lambda given: exchanged("callback", given["x"]), "attn1_patch")


def failing(kind, call, error, is_check=False):
    """On rank 0 alone, this call of the class's `run` raises, after it has done its work."""
    real, calls = kind.run, itertools.count(1)

    def run(*args, **kwargs):
        result = real(*args, **kwargs)
        is_counted = is_check == any(getattr(each, "is_check", False) for each in args)
        if is_counted and next(calls) == call and RANK == 0:
            faults.append(error)
            raise error
        return result

    return mock.patch.object(kind, "run", run)


def sampled(model, patcher):
    collectives.clear()
    return model.sample(patcher, steps=2, seed=RANK), [*collectives]


no_memory = torch.OutOfMemoryError("out of memory")
CASES = {
    "leaves": ("wan", with_own_forwards, contextlib.nullcontext()),
    "unknown results": ("qwen_image", with_other_arguments, contextlib.nullcontext()),
    "a later capture fails": ("qwen_image", with_other_arguments, failing(Capture, 4, no_memory)),
    "one rank on stock": ("wan", with_own_forwards, None),
    "a check fails": ("wan", with_own_forwards, failing(Runner, 4, RuntimeError(), True)),
    "memory runs out": ("wan", with_own_forwards, failing(Runner, 6, no_memory)),
    "a capture fails": ("wan", with_own_forwards, failing(Capture, 1, RuntimeError())),
    "written in place": ("ltx23", with_own_forwards, failing(Runner, 4, no_memory)),
    "override": ("wan", with_an_override, contextlib.nullcontext()),
    "callback": ("wan", with_a_callback, contextlib.nullcontext()),
}

group.init_process_group(
    "gloo", (FOLDER / "store").as_uri(), datetime.timedelta(seconds=120), world_size=2, rank=RANK
)
results = {}
for title, (name, distribute, fault) in CASES.items():
    model, faults = MODELS[name], []
    stock = model.load()
    distribute(stock)
    patched = patch_model(stock)
    with torch.no_grad():
        expected = sampled(model, stock)
        with fault or contextlib.nullcontext():
            got = sampled(model, patched if fault or RANK else stock)
    results[title] = expected, got, patched.get_attachment("halo").summary, len(faults)
torch.save(results, FOLDER / f"{RANK}.pt")
group.destroy_process_group()
