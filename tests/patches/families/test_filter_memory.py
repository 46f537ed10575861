"""Deriving a filter takes no more memory than its plan declares, at the real widths."""

from contextlib import ExitStack

import pytest
import torch
from halo_support import FAMILIES
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from comfy_halo.engine.execute.weights import borrow, derive
from comfy_halo.engine.ir import steps
from comfy_halo.engine.ir.axes import Size
from comfy_halo.engine.ir.steps import derive_bytes
from comfy_halo.engine.ir.target import Target
from comfy_halo.engine.plan.schedule import schedule
from comfy_halo.engine.plan.tiling import Tiling
from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.patches.families import recognise
from comfy_halo.patches.vae.lent_weights import LentWeights


class _Peak(TorchDispatchMode):
    """The most bytes that are alive at once, in tensors other than `known`."""

    def __init__(self, known):
        super().__init__()
        self.known, self.alive, self.bytes = known, {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.alive = {key: size for key, size in self.alive.items() if not key.expired()}
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if (key := StorageWeakRef(storage)) not in self.known:
                self.alive[key] = storage.nbytes()
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("operation", ["decode", "encode"])
@pytest.mark.parametrize("family", ["wan22", "ltx", "hunyuan15", "hunyuan"])
def test_the_widest_layers(family, operation):
    spec, device = FAMILIES[family], torch.device("meta")
    with spec.architecture(spec.dim) as build, device:
        model = build().to(spec.dtype)
    network = getattr(recognise(model), operation)
    weights = LentWeights(model, device, spec.dtype, network.derived)
    known = {StorageWeakRef(value.untyped_storage()) for value in model.parameters()}
    target = Target(Backend("wgmma"), spec.dtype, torch.float16, 4)
    done = schedule(network.program, Size(*network.probe[1:]), 1, target, Tiling())
    packs = [s for s in done if isinstance(s, steps.Pack) and s.config.shape.in_channels >= 512]
    declared = max(derive_bytes(step.conv, step.config.shape) for step in packs)
    for conv, recipe, config, _ in packs:
        with _Peak(known) as peak, ExitStack() as held:
            for _values in derive(conv, recipe, config.shape, borrow(conv, weights, held)):
                pass
        assert peak.bytes <= declared, conv.layers
