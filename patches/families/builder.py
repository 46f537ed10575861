"""Builds a program from a module tree, and accounts for every parameter on the way."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...engine.ir import (
    Attention,
    ChannelMap,
    ChannelMaps,
    Conv,
    DepthToSpace,
    Epilogue,
    FirstFrame,
    History,
    Input,
    Modulate,
    Norm,
    Output,
    Padding,
    Pool,
    Program,
    Prologue,
    Skip,
    Span,
    Stage,
    TimeRule,
    Upsample,
    Window,
    depth,
    rewrite,
)
from ...kernels_native.norm import Border, NormShape
from .assumptions import check_conv, check_network
from .reader import Derivation, Tree, Unrecognised

#: Padding after the last row and column only, as strided convolutions have it.
TRAILING = ((0, 1), (0, 1))
_WIDEST_NORM = 2048
_NO_SHUFFLE = DepthToSpace()


def channel_major(time_factor: int, side: int, repeat: int = 1) -> ChannelMaps:
    """Channels, each repeated, are read as (channel, time, row, column)."""
    phases = time_factor * side**2

    def of_phase(phase: int) -> ChannelMap:
        # In lowest terms, so that phases with the same channels share a filter.
        if phases % repeat == 0:
            return ChannelMap(phase // repeat, phases // repeat)
        return ChannelMap(phase, phases, repeat)

    return tuple(
        tuple(of_phase(t * side**2 + p) for p in range(side**2)) for t in range(time_factor)
    )


def phase_major(time_factor: int, side: int, channels: int, repeat: int = 1) -> ChannelMaps:
    """Channels, each repeated, are read as (time, row, column, channel)."""
    return tuple(
        tuple(ChannelMap((t * side**2 + p) * channels, 1, repeat) for p in range(side**2))
        for t in range(time_factor)
    )


class Builder:
    """Each method adds stages and returns the index of the last."""

    def __init__(
        self, tree: Tree, first: Input, history: History, border: Border = "zero", ahead: int = 0
    ) -> None:
        self.tree, self.history, self.border, self.ahead = tree, history, border, ahead
        self.stages: list[Stage] = [first]
        #: The frames that share statistics, in the group norms that are made from now on.
        self.span: Span | None = None
        self.derived: dict[str, Derivation] = {}
        self._derived_shapes: dict[str, tuple[int, ...]] = {}
        self._used: set[str] = set()

    def channels(self, index: int) -> int:
        return depth(self.stages[index])

    def derive(self, layer: str, shape: tuple[int, ...], derivation: Derivation, *uses: str) -> str:
        """Names a layer that is computed, from the parameters ``uses``, rather than stored."""
        self.derived[layer], self._derived_shapes[layer] = derivation, shape
        for name in uses:
            self.tree.shape(name)
        self._used.update(uses)
        return layer

    def ignore(self, layer: str) -> None:
        """For a layer that ComfyUI builds and never runs."""
        self._used.update((f"{layer}.weight", f"{layer}.bias"))

    def norm(self, layer: str | None, source: int, shape: NormShape, gain: str = "weight") -> Norm:
        channels = self.channels(source)
        found = (channels,) if layer is None else self._take(layer, gain)
        if found[0] != channels or any(size != 1 for size in found[1:]):
            raise Unrecognised(f"{layer}.{gain} is {list(found)}, for {channels} channels")
        if channels % 8 or channels % shape.groups or channels > _WIDEST_NORM:
            raise Unrecognised(
                f"{layer or 'a norm'} has {channels} channels, not a multiple of 8 and its groups "
                f"up to {_WIDEST_NORM}"
            )
        return Norm(shape, layer, self.span)

    def group_norm(self, layer: str, source: int, silu: bool = True) -> Norm:
        if not isinstance(module := self.tree.modules.get(layer), nn.GroupNorm):
            raise Unrecognised(f"{layer} is a {type(module).__name__}, not a GroupNorm")
        eps = float(self.tree.setting(layer, "eps"))
        return self.norm(layer, source, NormShape("group", silu, groups=32, eps=eps))

    def conv(
        self,
        source: int,
        *layers: str,
        channels: int | None = None,
        stride: tuple[int, int] = (1, 1),
        padding: Padding | None = None,
        ahead: int | None = None,
        restart: Span | None = None,
        first_frame: FirstFrame = "convolve",
        shuffle: DepthToSpace = _NO_SHUFFLE,
        norm: Norm | None = None,
        residual: int | None = None,
        skip: Skip | None = None,
    ) -> int:
        """Kernel and channels come from the weights; the padding keeps the size unless given."""
        layers = tuple(map(self.tree.unwrapped, layers))
        shapes = [self._take(layer) for layer in layers]
        time_taps, height, width = kernel = (1, 1, 1, *shapes[0][2:])[-3:]
        for layer, shape in zip(layers, shapes, strict=True):
            if shape[1:] != (self.channels(source), *shapes[0][2:]) or max(kernel) > 3:
                raise Unrecognised(
                    f"{layer} is {list(shape)}, after {self.channels(source)} channels"
                )
        if channels is None:
            channels = sum(shape[0] for shape in shapes) // (shuffle.time_factor * shuffle.side**2)
        if ahead is None:
            ahead = self.ahead if time_taps > 1 else 0
        window = Window(
            (time_taps, height, width),
            stride,
            padding or ((height // 2, height // 2), (width // 2, width // 2)),
            self.border if height > 1 else "zero",
        )
        time = TimeRule(self.history, ahead, restart, first_frame)
        conv = Conv(
            source,
            layers,
            channels,
            window,
            time,
            shuffle,
            Prologue(norm),
            Epilogue(residual, skip),
        )
        for layer in layers:
            check_conv(self.tree, layer, conv)
        if residual is not None and self.channels(residual) != channels:
            raise Unrecognised(f"{layers[0]} does not match the width of its skip connection")
        if skip and self.channels(skip.source) % 8:
            raise Unrecognised(f"the skip around {layers[0]} is not a multiple of 8 channels")
        return self._add(conv)

    def mean(self, source: int, layer: str, **fields: Any) -> int:
        """An encoder's last layer, less the log-variance, which is never used."""
        return self.conv(source, layer, channels=self.tree.outputs(layer) // 2, **fields)

    def upsample(self, source: int, time_factor: int = 1, expansion: str | None = None) -> int:
        channels = (
            self.channels(source)
            if expansion is None
            else self._take(expansion)[0] // (4 * time_factor)
        )
        return self._add(Upsample(source, channels, time_factor, expansion))

    def pool(
        self, source: int, time_factor: int, side: int, onto: int | None = None, **fields: Any
    ) -> int:
        """Space to depth; with ``onto``, averaged down to that stage's width and added to it."""
        values = self.channels(source) * time_factor * side**2
        groups = fields.pop("groups", values if onto is None else self.channels(onto))
        channels = groups if onto is None else self.channels(onto)
        if self.channels(source) % 8 or channels % 8 or values % groups:
            raise Unrecognised(f"it pools {values} channels into {groups}")
        return self._add(Pool(source, channels, groups, time_factor, side, residual=onto, **fields))

    def modulate(self, source: int, norm: Norm, by: int, time_factor: int, side: int) -> int:
        if self.channels(by) != 2 * self.channels(source):
            raise Unrecognised(f"{norm.layer} is modulated by {self.channels(by)} channels")
        return self._add(Modulate(source, self.channels(source), norm, by, time_factor, side))

    def attention(
        self, source: int, norm: Norm, qkv: tuple[str, ...], out: str, whole_clip: bool = False
    ) -> int:
        projected = self.conv(source, *qkv, norm=norm)
        attended = self._add(Attention(projected, self.channels(source), whole_clip))
        return self.conv(attended, out, residual=source)

    def finish(self, last: int, prefixes: tuple[str, ...], patch: int = 1) -> Program:
        """Every parameter under ``prefixes`` must have been read."""
        for name in self.tree.shapes:
            if name.startswith(prefixes) and name not in self._used:
                raise Unrecognised(f"Halo does not know what its parameter {name} does")
        check_network(self.tree, prefixes)
        output = Output(last, self.channels(last) // patch**2, patch)
        return rewrite(Program(tuple(self.stages), output))

    def _take(self, layer: str, weight: str = "weight") -> tuple[int, ...]:
        self._used.update((f"{layer}.{weight}", f"{layer}.bias"))
        return self._derived_shapes.get(layer) or self.tree.shape(f"{layer}.{weight}")

    def _add(self, stage: Stage) -> int:
        self.stages.append(stage)
        return len(self.stages) - 1
