"""Measures how much of a small model Halo fuses, and how far the result is from stock's."""

from typing import NamedTuple

from .diffusion import worst_token
from .zoo import Model


class Coverage(NamedTuple):
    #: Of the multiply-adds of the linear layers in its blocks.
    share: float
    #: By the worst token, in fp32.
    error: float
    #: What keeps a block from being one plan.
    remarks: list[str]


def coverage(model: Model) -> Coverage:
    from comfy_halo.patches import patch_model

    stock = model.load()
    want, patched = model.sample(stock), patch_model(stock)
    error, report = worst_token(model.sample(patched), want, 1), patched.get_attachment("halo")
    blocks = (
        each
        for each in report.blocks.values()
        if each.fallback_reason or each.around or each.disagrees
    )
    share = report.inside.fused / (report.inside.total or 1)
    return Coverage(share, error, list(dict.fromkeys(map(str, blocks))))
