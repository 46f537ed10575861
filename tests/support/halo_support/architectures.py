"""ComfyUI's own classes at a chosen width.

Each function takes the narrowest width and is a context. Inside it ComfyUI builds that width, and
what it yields builds the bare model. ComfyUI takes most widths from constants, so a narrowed file
cannot go through VAELoader.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

Build = Iterator[Callable[[], torch.nn.Module]]

_KL = "comfy.ldm.modules.diffusionmodules.model"
_GAUSSIAN = {"target": "comfy.ldm.models.autoencoder.DiagonalGaussianRegularizer"}


@contextlib.contextmanager
def _overridden(module: str, *classes: str, **overrides: Any) -> Iterator[Any]:
    """Forces some of the classes' constructor arguments, and yields their module."""

    def forcing(construct: Callable[..., None]) -> Callable[..., None]:
        return lambda self, *values, **keywords: construct(self, *values, **keywords | overrides)

    found = importlib.import_module(module)
    with contextlib.ExitStack() as patches:
        for cls in (getattr(found, name) for name in classes):
            patches.enter_context(mock.patch.object(cls, "__init__", forcing(cls.__init__)))
        yield found


def _engine(module: str, config: dict[str, Any]) -> torch.nn.Module:
    from comfy.ldm.models.autoencoder import AutoencodingEngine

    return AutoencodingEngine(
        regularizer_config=_GAUSSIAN,
        encoder_config={"target": f"{module}.Encoder", "params": config},
        decoder_config={"target": f"{module}.Decoder", "params": config},
    )


@contextlib.contextmanager
def wan21(dim: int) -> Build:
    from comfy.ldm.wan.vae import WanVAE

    yield lambda: WanVAE(dim=dim, z_dim=16, temperal_downsample=[False, True, True])


@contextlib.contextmanager
def seedvr2(dim: int) -> Build:
    from comfy.ldm.seedvr import vae

    if dim % 32:
        raise ValueError(f"dim is {dim}, but SeedVR2's 32 norm groups need a multiple of 32")
    with mock.patch.object(vae, "BYTEDANCE_BLOCK_OUT_CHANNELS", (dim, 2 * dim, 4 * dim, 4 * dim)):
        yield vae.VideoAutoencoderKLWrapper


@contextlib.contextmanager
def wan22(dim: int) -> Build:
    widths = {"dim": dim, "dec_dim": dim * 8 // 5 // 8 * 8}
    with _overridden("comfy.ldm.wan.vae2_2", "WanVAE", **widths) as vae:
        yield lambda: vae.WanVAE(z_dim=48, temperal_downsample=[False, True, True])


@contextlib.contextmanager
def ltx(dim: int, version: int = 2, **changes: Any) -> Build:
    """One of ComfyUI's default configurations, with what a file's metadata might change."""
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    config = VideoVAE.get_default_config(None, version) | changes
    config |= {"encoder_base_channels": dim, "decoder_base_channels": dim}
    with _overridden(VideoVAE.__module__, "VideoVAE", config=config):
        yield VideoVAE


@contextlib.contextmanager
def hunyuan15(dim: int) -> Build:
    module = "comfy.ldm.hunyuan_video.vae_refiner"
    config = {"in_channels": 3, "out_channels": 3, "z_channels": 32, "num_res_blocks": 2}
    config |= {"ffactor_spatial": 16, "ffactor_temporal": 4}
    widths = [dim * factor for factor in (1, 2, 4, 8, 8)]
    with _overridden(module, "Encoder", "Decoder", block_out_channels=widths):
        yield lambda: _engine(module, config)


@contextlib.contextmanager
def kl(dim: int, z_channels: int, quant_convs: bool = True, **more: Any) -> Build:
    from comfy.ldm.models.autoencoder import AutoencoderKL

    config = {"z_channels": z_channels, "in_channels": 3, "out_ch": 3, "ch_mult": [1, 2, 4, 4]}
    config |= {"double_z": True, "resolution": 256, "num_res_blocks": 2, "attn_resolutions": []}
    with _overridden(_KL, "Encoder", "Decoder", ch=dim):
        if quant_convs:
            yield lambda: AutoencoderKL(ddconfig=config | more, embed_dim=z_channels)
        else:
            yield lambda: _engine(_KL, config)


@contextlib.contextmanager
def cogvideox(dim: int) -> Build:
    name, widths = "AutoencoderKLCogVideoX", (dim, 2 * dim, 2 * dim, 4 * dim)
    with _overridden("comfy.ldm.cogvideo.vae", name, block_out_channels=widths) as vae:
        yield getattr(vae, name)


@contextlib.contextmanager
def mochi(dim: int) -> Build:
    """The encoder, which Halo leaves to ComfyUI, is always narrow and shallow."""
    module = "comfy.ldm.genmo.vae.model"
    with (
        _overridden(module, "Encoder", base_channels=32, num_res_blocks=[1] * 5),
        _overridden(module, "Decoder", base_channels=dim) as vae,
    ):
        yield vae.VideoVAE


@contextlib.contextmanager
def minimax(dim: int, layers: int = 1, heads: int = 1) -> Build:
    """`dim` is the encoder's. The released decoder has 36 layers of 32 heads."""
    module = "comfy.ldm.minimax.vae"
    with (
        _overridden(module, "ViT3DDecoder", num_layers=layers, heads=heads),
        _overridden(module, "MiniMaxH3VideoVAE", ch=dim) as vae,
    ):
        yield vae.MiniMaxH3VideoVAE
