"""The one table of compiled kernels, read by both the nvcc build and the NVRTC route.

This module imports nothing but the standard library, so the build can load it by path.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """One entry point: a device header, and the kernel type in it to instantiate.

    A card may run an image built for any earlier one from ``min_capability`` on, so all of those
    must do the same work. A path that needs a later instruction is a variant of its own.
    """

    name: str
    family: str
    header: str
    kernel: str
    min_capability: int
    #: Uses instructions of exactly ``min_capability`` (sm_90a), so it runs on no later card.
    architecture_specific: bool = False

    def runs_on(self, capability: int) -> bool:
        if self.architecture_specific:
            return capability == self.min_capability
        return capability >= self.min_capability

    def source(self) -> str:
        """The whole translation unit."""
        return f'#include "{self.header}"\nHALO_KERNEL({self.name}, {self.kernel})\n'


@dataclass(frozen=True)
class ConvTile:
    """The work of one thread block of a convolution."""

    backend: str
    channels: int
    rows: int
    #: The m of Winograd's F(m,3): output frames computed together, or 1 for a direct convolution.
    #: It is the number after "f" in the names of convolutions and norms alike.
    frames: int
    half_accumulate: bool = False

    @property
    def name(self) -> str:
        suffix = "_half" if self.half_accumulate else ""
        return f"halo_conv_{self.backend}_n{self.channels}_r{self.rows}_f{self.frames}{suffix}"


CONV_TILE_COLUMNS = 16

CONV_TILES = (
    ConvTile("wgmma", 32, 16, 1),
    ConvTile("wgmma", 96, 16, 1),
    ConvTile("wgmma", 128, 16, 1),
    ConvTile("wgmma", 96, 8, 2),
    ConvTile("wgmma", 128, 8, 2),
    ConvTile("wgmma", 96, 8, 4),
    ConvTile("wgmma", 64, 8, 4),
    ConvTile("mma", 32, 24, 1),
    ConvTile("mma", 64, 24, 1),
    ConvTile("mma", 32, 24, 2),
    ConvTile("mma", 32, 24, 4),
    ConvTile("mma", 32, 24, 1, half_accumulate=True),
    ConvTile("mma", 32, 24, 2, half_accumulate=True),
    ConvTile("mma", 32, 16, 4, half_accumulate=True),
)


def _conv_variant(tile: ConvTile) -> Variant:
    shape = f"{tile.channels}, {tile.rows}, {tile.frames}"
    if tile.backend == "wgmma":
        kernel = f"halo::ConvWgmma<{shape}>"
        return Variant(tile.name, "conv_wgmma", "conv/sm90_wgmma.cuh", kernel, 90, True)
    kernel = f"halo::ConvMma<{shape}, {str(tile.half_accumulate).lower()}>"
    return Variant(tile.name, "conv_mma", "conv/sm80_mma.cuh", kernel, 80)


#: By the head's channels. The queries of a wider one would leave its keys no shared memory.
ATTENTION_KERNELS = {channels: f"halo_attention_c{channels}" for channels in (384, 512)}


def _attention_variant(channels: int) -> Variant:
    name, kernel = ATTENTION_KERNELS[channels], f"halo::AttentionWgmma<{channels}>"
    return Variant(name, "attention", "attention/sm90_wgmma.cuh", kernel, 90, True)


@dataclass(frozen=True)
class LinearTile:
    """The work of one thread block of a quantized product, and its ring of stages."""

    backend: str
    is_fp8: bool
    columns: int
    depth: int
    stages: int

    @property
    def name(self) -> str:
        return f"halo_linear_{self.backend}_{'fp8' if self.is_fp8 else 'int8'}"


LINEAR_TILE_ROWS = 128

LINEAR_TILES = (
    LinearTile("wgmma", False, 256, 128, 4),
    LinearTile("wgmma", True, 192, 128, 5),
    LinearTile("mma", False, 256, 128, 2),
    LinearTile("mma", True, 128, 64, 4),
)


def _linear_variant(tile: LinearTile) -> Variant:
    shape = f"{str(tile.is_fp8).lower()}, {tile.columns}, {tile.depth}, {tile.stages}"
    if tile.backend == "wgmma":
        kernel = f"halo::LinearWgmma<{shape}>"
        return Variant(tile.name, "linear_wgmma", "linear/sm90_wgmma.cuh", kernel, 90, True)
    family, capability = ("linear_mma_fp8", 89) if tile.is_fp8 else ("linear_mma", 80)
    kernel = f"halo::LinearMma<{shape}>"
    return Variant(tile.name, family, "linear/sm80_mma.cuh", kernel, capability)


#: By whether the codes are fp8, and whether the rows are 16-bit and aligned.
QUANTIZE_KERNELS = {
    (False, True): "halo_linear_quantize",
    (False, False): "halo_linear_quantize_any",
    (True, True): "halo_linear_quantize_fp8",
    (True, False): "halo_linear_quantize_fp8_any",
}


def _quantize_variant(is_fp8: bool, vectorised: bool) -> Variant:
    family, capability = ("linear_quantize_fp8", 89) if is_fp8 else ("linear_passes", 80)
    kernel = f"halo::LinearQuantize<{str(is_fp8).lower()}, {str(vectorised).lower()}>"
    name = QUANTIZE_KERNELS[is_fp8, vectorised]
    return Variant(name, family, "linear/quantize.cuh", kernel, capability)


VARIANTS: dict[str, Variant] = {
    variant.name: variant
    for variant in (
        *map(_conv_variant, CONV_TILES),
        Variant("halo_conv_pack", "conv_pack", "conv/pack.cuh", "halo::ConvPack", 80),
        *map(_attention_variant, ATTENTION_KERNELS),
        Variant("halo_norm_f1", "norm", "norm/apply.cuh", "halo::Norm<1>", 75),
        Variant("halo_norm_f2", "norm", "norm/apply.cuh", "halo::Norm<2>", 75),
        Variant("halo_norm_f4", "norm", "norm/apply.cuh", "halo::Norm<4>", 75),
        Variant("halo_norm_modulate", "norm", "norm/modulate.cuh", "halo::Modulate", 75),
        Variant("halo_norm_stats_partial", "norm", "norm/stats.cuh", "halo::StatsPartial", 75),
        Variant("halo_norm_stats_finish", "norm", "norm/stats.cuh", "halo::StatsFinish", 75),
        Variant("halo_frame_io_ingest", "frame_io", "frame_io/ingest.cuh", "halo::Ingest", 75),
        Variant("halo_frame_io_copy", "frame_io", "frame_io/copy.cuh", "halo::Copy", 75),
        Variant("halo_frame_io_emit", "frame_io", "frame_io/emit.cuh", "halo::Emit", 75),
        *map(_linear_variant, LINEAR_TILES),
        *(_quantize_variant(*key) for key in QUANTIZE_KERNELS),
        Variant(
            "halo_linear_dequantize",
            "linear_passes",
            "linear/quantize.cuh",
            "halo::LinearDequantize",
            80,
        ),
    )
}

FAMILIES = tuple(dict.fromkeys(variant.family for variant in VARIANTS.values()))
