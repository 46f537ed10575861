"""The sampler's time on four-block models of the real width, beside stock ComfyUI."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from timing import GIB, backend, timed

BLOCKS = 4
#: Variants take turns, since a host's speed drifts. A turn lasts this long; the fastest run counts.
_TURNS, _SECONDS = 3, 0.25


class Case(NamedTuple):
    title: str
    model: str
    form: str
    #: The latent's frames, height and width.
    size: tuple[int, int, int]
    text: int
    steps: int = 2
    #: Whether to time the same model with 16-bit weights too.
    with_16_bits: bool = True


CASES = (
    Case("Wan 14B, 32,760 tokens", "wan", "fp8", (21, 60, 104), 512),
    Case("Wan 14B, 32,760 tokens", "wan", "convrot", (21, 60, 104), 512, with_16_bits=False),
    Case("MiniMax H3, 16,384 tokens", "h3", "convrot", (16, 48, 84), 128),
    Case("LTX-2, 1280x704x121", "ltx", "fp8", (16, 22, 40), 1024),
    Case("Qwen-Image, 1024x1024", "qwen_image", "fp8", (1, 128, 128), 128, 8),
    Case("Qwen-Image, 1024x1024", "qwen_image", "convrot", (1, 128, 128), 128, 8, False),
)

#: A model, and what is set while it runs.
Variant = tuple[Any, Callable[[], contextlib.AbstractContextManager[Any]]]


def _cudnn_first() -> contextlib.AbstractContextManager[Any]:
    import comfy.ops

    order = [torch.nn.attention.SDPBackend.CUDNN_ATTENTION, *comfy.ops.SDPA_BACKEND_PRIORITY]
    return mock.patch.object(comfy.ops, "SDPA_BACKEND_PRIORITY", list(dict.fromkeys(order)))


def models(case: Case) -> list[Any]:
    from halo_support.samplers import seeded_model

    forms = [case.form, None] if case.with_16_bits else [case.form]
    return [seeded_model(case.model, form, BLOCKS, torch.bfloat16) for form in forms]


def variants(stock: Any, wide: Any = None) -> dict[str, Variant]:
    import comfy.ldm.modules.attention as host

    from comfy_halo.patches import patch_model

    plain = contextlib.nullcontext
    found: dict[str, Variant] = {"stock": (stock, plain), "stock_cudnn": (stock, _cudnn_first)}
    if kitchen := getattr(host, "attention_comfy_kitchen_int8", None):  # from ComfyUI 0.33
        found["stock_kitchen"] = stock.clone(), plain
        found["stock_kitchen"][0].set_model_optimized_attention(kitchen)
    found["exact"] = patch_model(stock), plain
    found["int8"] = patch_model(stock, attention="int8"), plain
    with backend("mma"):
        found["mma"] = patch_model(stock), partial(backend, "mma")
    if wide is not None:
        found["stock_16_bits"] = wide, plain
        found["exact_16_bits"] = patch_model(wide), plain
        found["converted_16_bits"] = patch_model(wide, convert_to_int8=True), plain
    return found


def _short_step(case: Case, model: Any) -> torch.Tensor:
    """fp32 is slow, so a video has only its first frames."""
    from halo_support.samplers import sample

    return sample(model, (min(case.size[0], 6), *case.size[1:]), text=case.text)


def reference(case: Case) -> torch.Tensor:
    from halo_support.samplers import seeded_model

    return _short_step(case, seeded_model(case.model, None, BLOCKS, torch.float32))


def errors(case: Case, found: dict[str, Variant], exact: torch.Tensor) -> dict[str, float]:
    """One step's relative RMS distance from the unquantized model's in fp32."""
    distances = {}
    for name, (model, setting) in found.items():
        with setting():
            result = _short_step(case, model)
        distances[name] = round(float((result - exact).norm() / exact.norm()), 5)
    return distances


def measure(case: Case, variant: Variant) -> dict[str, Any]:
    from halo_support.samplers import sample

    model, setting = variant
    run = partial(sample, model, case.size, text=case.text)
    with setting():
        run(steps=1)
        torch.cuda.reset_peak_memory_stats()
        held, times = torch.cuda.memory_allocated(), []
        while sum(times) < _SECONDS:
            times.append(timed(partial(run, steps=case.steps))[0])
    peak = (torch.cuda.max_memory_allocated() - held) / GIB
    figures = {"seconds": round(min(times), 4), "peak_gib": round(peak, 3)}
    report = model.get_attachment("halo")
    return figures | ({"report": report.summary} if report else {})


def row(case: Case, found: dict[str, Variant], distances: dict[str, float]) -> dict[str, Any]:
    import comfyui_version

    turns = [{name: measure(case, each) for name, each in found.items()} for _ in range(_TURNS)]
    figures = {
        name: min((turn[name] for turn in turns), key=lambda own: own["seconds"]) for name in found
    }
    for name, own in figures.items():
        stock = figures["stock_16_bits" if name.endswith("16_bits") else "stock"]
        own |= {"speedup": round(stock["seconds"] / own["seconds"], 3), "error": distances[name]}
    facts = {"case": case.title, "format": case.form, "blocks": BLOCKS, "steps": case.steps}
    return facts | {"comfyui": comfyui_version.__version__} | figures


def run() -> Iterator[dict[str, Any]]:
    import comfy.model_management

    for case in CASES:
        exact, found = reference(case), variants(*models(case))
        yield row(case, found, errors(case, found, exact))
        del found
        comfy.model_management.unload_all_models()
        gc.collect()
