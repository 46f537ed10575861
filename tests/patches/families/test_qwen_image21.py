"""Qwen-Image 2.1, which the ComfyUI under test may lack, put together from Wan 2.2's classes."""

import pytest
import torch

from comfy_halo.engine.ir.target import Target
from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.patches.families import recognise
from comfy_halo.patches.vae import parity_check


def _model():
    """Five levels, one time tap, RGBA without patches, and 4-D tensors."""
    from comfy.ldm.wan.vae2_2 import CausalConv3d, WanVAE

    levels = {"dim_mult": [1, 2, 4, 8, 8], "temperal_downsample": [False, True, True, True]}
    model = WanVAE(dim=8, dec_dim=16, z_dim=64, **levels)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, CausalConv3d):
            inputs = 4 if name == "encoder.conv1" else layer.in_channels
            outputs = 4 if name == "decoder.head.2" else layer.out_channels
            kernel = (1, *layer.kernel_size[1:])
            flat = CausalConv3d(inputs, outputs, kernel, layer.stride, layer.padding)
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, flat)
    generator = torch.Generator().manual_seed(0)
    for value in model.parameters():
        value.normal_(std=value.shape[1:].numel() ** -0.5, generator=generator)

    def first_frame(network, x, **options):
        return network(x, feat_cache=[None] * 99, feat_idx=[0], **options)

    def encode(x):
        return model.conv1(first_frame(model.encoder, x.unsqueeze(2)))[:, :64, 0]

    def decode(z):
        return first_frame(model.decoder, model.conv2(z.unsqueeze(2)), first_chunk=True)[:, :, 0]

    model.encode, model.decode = encode, decode
    return model


@pytest.mark.usefixtures("as_comfyuis_own")
@pytest.mark.parametrize("operation", ["decode", "encode"])
def test_it_is_read_as_wan_22s_first_frame(operation, monkeypatch):
    monkeypatch.setitem(parity_check._TOLERANCES, torch.float32, 1e-5)
    model = _model()
    family = recognise(model)
    assert family.name == "Qwen-Image 2.1"
    network, target = getattr(family, operation), Target(Backend("torch"), *[torch.float32] * 2)
    assert getattr(model, operation)(torch.ones(1, *network.probe)).isfinite().all()
    assert parity_check.disagreement(model, operation, network, target, torch.device("cpu")) is None
