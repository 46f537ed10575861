"""LTX 2.5's decoder in plain torch, for a ComfyUI that lacks it. It holds the whole clip, and
scores every pair of tokens. Its classes and parameters have the names that ComfyUI gives them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD, _PATCH, _TIME_WIDTH, _LATENT = 64, 4, 384, 128


def _inside_window(length: int, window: int) -> Tensor:
    """[query, key]"""
    at = torch.arange(length)
    first = (at - window // 2).clamp(0, max(length - window, 0))[:, None]
    return (at >= first) & (at < first + window)


class NeighborhoodAttention3D(nn.Module):
    def __init__(self, width: int, window: list[int]) -> None:
        super().__init__()
        self.kernel_size, self.rope_split, self.rope_base = tuple(window), (16, 24, 24), 1e4
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = nn.RMSNorm(_HEAD, 1e-6), nn.RMSNorm(_HEAD, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        grid = x.shape[1:4]
        positions = torch.cartesian_prod(*map(torch.arange, grid)).T
        speeds = (self.rope_base ** (torch.arange(0, n, 2) / -n) for n in self.rope_split)
        angles = torch.cat(list(map(torch.outer, positions, speeds)), 1)
        turns = torch.polar(torch.ones_like(angles), angles)

        def turned(values: Tensor) -> Tensor:
            pairs = torch.view_as_complex(values.unflatten(-1, (-1, 2)).contiguous())
            return torch.view_as_real(pairs * turns).flatten(-2)

        q, k, v = self.qkv(x.flatten(1, 3)).unflatten(-1, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
        frames, rows, columns = map(_inside_window, grid, self.kernel_size)
        seen = torch.kron(frames, torch.kron(rows, columns))
        q, k = turned(self.q_norm(q)), turned(self.k_norm(k))
        mixed = F.scaled_dot_product_attention(q, k, v, seen)
        return self.proj(mixed.transpose(1, 2).reshape(x.shape))


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_gate, self.w_up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.w_down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_down(F.silu(self.w_gate(x)) * self.w_up(x))


class NABlock(nn.Module):
    def __init__(self, width: int, window: list[int]) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.attn, self.mlp = NeighborhoodAttention3D(width, window), SwiGLU(width)

    def forward(self, x: Tensor, rows: Any = (0,) * 7) -> Tensor:
        x = x + self.attn(self.norm1(x) * (1 + rows[0]) + rows[1])
        return x + self.mlp(self.norm2(x) * (1 + rows[3]) + rows[4])


class DiffusionNABlock(NABlock):
    def __init__(self, width: int, window: list[int]) -> None:
        super().__init__(width, window)
        self.context_proj = nn.Linear(width, width)
        self.scale_shift_table = nn.Parameter(torch.zeros(7, width))


class LinearPixelShuffleUpsample(nn.Module):
    def __init__(self, width: int, stride: list[int], narrowing: int) -> None:
        super().__init__()
        self.stride = tuple(stride)
        self.proj = nn.Linear(width, math.prod(stride) * width // narrowing)

    def forward(self, x: Tensor) -> Tensor:
        cells = self.proj(x).unflatten(-1, (-1, *self.stride)).permute(0, 1, 5, 2, 6, 3, 7, 4)
        return cells.flatten(5, 6).flatten(3, 4).flatten(1, 2)[:, self.stride[0] - 1 :]


class TimestepEmbedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(256, _TIME_WIDTH), nn.SiLU(), nn.Linear(_TIME_WIDTH, _TIME_WIDTH)
        self.mlp = nn.Sequential(*layers)


class AdaLNZero(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(_TIME_WIDTH, 7 * width)


class NADiffusionDecoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        *widths, last = config["stage_channels"]
        *depths, last_depth = config["stage_depths"]
        self.patch_size, self.out_channels, self.timestep_scale_multiplier = _PATCH, 3, 1000.0
        self.trailing_pad_latent_frames = 2
        self.register_buffer("default_inference_timesteps", torch.ones(1), persistent=False)
        self.conv_in = nn.Linear(_LATENT, widths[0])
        self.det_stages, self.upsamples = nn.ModuleList(), nn.ModuleList()
        for n, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            blocks = [NABlock(width, config["stage_kernels"][n]) for _ in range(depth)]
            self.det_stages.append(nn.ModuleList(blocks))
            self.upsamples.append(LinearPixelShuffleUpsample(width, *config["upsamples"][n]))
        self.t_embedder, self.shared_adaln = TimestepEmbedder(), AdaLNZero(last)
        self.conv_in_x_t = nn.Linear(3 * _PATCH**2, last)
        window = config["stage5_kernel"]
        self.diff_blocks = nn.ModuleList(DiffusionNABlock(last, window) for _ in range(last_depth))
        self.norm_out, self.conv_out = nn.RMSNorm(last, 1e-6), nn.Linear(last, 3 * _PATCH**2)

    def forward(self, latent: Tensor) -> Tensor:
        context = self.conv_in(F.pad(latent, (0, 0, 0, 0, 0, 2), "replicate").movedim(1, -1))
        for blocks, up in zip(self.det_stages, self.upsamples, strict=True):
            for block in blocks:
                context = block(context)
            context = up(context)
        context = context[:, : 8 * latent.shape[2] - 7]

        clips, frames, rows, columns, _ = context.shape
        shape = clips, 3, frames, rows, _PATCH, columns, _PATCH
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        x = self.conv_in_x_t(noise.permute(0, 2, 3, 5, 1, 6, 4).flatten(4))
        angles = self.timestep_scale_multiplier * torch.exp(
            torch.arange(128) * -math.log(1e4) / 128
        )
        time = self.t_embedder.mlp(torch.cat((angles.cos(), angles.sin())))
        shared = self.shared_adaln.proj(F.silu(time)).view(7, -1)
        for block in self.diff_blocks:
            x = block(x + block.context_proj(context), shared + block.scale_shift_table)
        patches = self.conv_out(self.norm_out(x)).unflatten(-1, (3, _PATCH, _PATCH))
        return patches.permute(0, 4, 1, 2, 6, 3, 5).flatten(5, 6).flatten(3, 4)


class PlainLTX25(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.decoder, self.per_channel_statistics = NADiffusionDecoder(config), nn.Module()
        for name in ("mean-of-means", "std-of-means"):
            self.per_channel_statistics.register_buffer(name, torch.empty(_LATENT))

    def decode(self, latent: Tensor) -> Tensor:
        mean, deviation = (v.view(-1, 1, 1, 1) for v in self.per_channel_statistics.buffers())
        return self.decoder(latent * deviation + mean)
