"""The outcome of a comparison, as figures, as a table and as a picture."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ...kernels_native.util import GIB
from ..records import picture_text

IDENTICAL_DB = 200.0  #: stands for infinity, which JSON lacks
_ONE_LEVEL_DB = 48.13  #: a root-mean-square error of one level in 255
_MAX_GAIN = 1024


@dataclass
class Row:
    """One way of decoding. A figure that could not be measured is None."""

    name: str
    out_of_memory: bool = False
    seconds: float | None = None
    first_call_seconds: float | None = None
    speedup: float | None = None  #: over stock
    peak_bytes: int | None = None
    mean_psnr: float | None = None
    worst_psnr: float | None = None
    ran_stock: bool = False
    fallbacks: list[str] = field(default_factory=list)
    tiles: int = 0  #: how many were blended

    def score(self, frames: torch.Tensor | None, reference: torch.Tensor | None) -> None:
        if frames is not None and reference is not None:
            psnr = (-10 * frame_errors(frames, reference).log10()).clamp(max=IDENTICAL_DB)
            self.mean_psnr, self.worst_psnr = psnr.mean().item(), psnr.min().item()

    def cells(self) -> list[str]:
        def cell(value: float | None, form: str) -> str:
            return "-" if value is None else form.format(value)

        return [
            f"{self.name} (ran stock)" if self.ran_stock else self.name,
            "out of memory" if self.out_of_memory else cell(self.seconds, "{:.2f} s"),
            cell(self.speedup, "{:.2f}x"),
            cell(self.peak_bytes and self.peak_bytes / GIB, "{:.2f} GiB"),
            cell(self.mean_psnr, "{:.1f} dB"),
            cell(self.worst_psnr, "{:.1f} dB"),
        ]


@dataclass(frozen=True)
class Comparison:
    device: str
    frames: int
    width: int
    height: int
    reference: str | None  #: the row that PSNR is measured against
    worst_frame: int | None  #: where Halo and stock differ most
    difference_gain: int | None  #: by how much the picture amplifies that difference
    rows: list[Row]

    def as_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **asdict(self)}

    @property
    def verdict(self) -> str:
        """Of the precision that the user has chosen, whose row is Halo's first."""
        stock, halo = self.rows[0], next(row for row in self.rows if row.name.startswith("Halo"))
        smaller = "Lower max_size or max_frames on Halo Compare VAE"
        if halo.ran_stock:
            return "Nothing was compared: ComfyUI's own code ran both times."
        if halo.out_of_memory:
            return f"{'Both' if stock.out_of_memory else 'Halo'} ran out of memory. {smaller}."
        if halo.speedup is None:
            return (
                f"Halo took {halo.seconds:.2f} s, where stock ran out of memory. {smaller} to "
                "compare them."
            )
        return f"{_speed(halo.speedup)}; {_picture(halo, stock)}."

    def table(self) -> list[list[str]]:
        heading = ["", "time", "speed", "peak VRAM", "mean PSNR", "worst PSNR"]
        return [heading, *(row.cells() for row in self.rows)]

    def warnings(self) -> list[str]:
        """Each once, with its rows' names unless it holds for all of Halo's."""
        ours = [row.name for row in self.rows if row.name.startswith("Halo")]
        names: dict[str, list[str]] = {}
        for row in self.rows:
            for fallback in dict.fromkeys(row.fallbacks):
                names.setdefault(fallback, []).append(row.name)
        return [
            f"{'Halo' if rows == ours else ', '.join(rows)}: {fallback}"
            for fallback, rows in names.items()
        ]

    def captions(self) -> list[str]:
        lines = [f"{picture_text(self.width, self.height, self.frames, 1)}, on {self.device}."]
        if any(row.worst_psnr is not None for row in self.rows):
            lines.append(f"PSNR is against {self.reference}; rounding to 8 bits alone gives 59 dB.")
        if self.worst_frame is not None:
            lines.append(
                f"Picture: frame {self.worst_frame} from stock, from Halo, "
                f"and their difference x{self.difference_gain}."
            )
        return lines

    def __str__(self) -> str:
        table, lines = self.table(), [self.verdict]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for name, *figures in table:
            cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
            lines.append("  ".join(cells))
        return "\n".join([*lines, *self.warnings(), *self.captions()])


def _speed(speedup: float) -> str:
    if round(speedup, 1) > 1:
        return f"{speedup:.1f} times as fast"
    if round(1 / speedup, 1) > 1:
        return f"Slower than stock, taking {1 / speedup:.1f} times as long"
    return "As fast as stock"


def _picture(halo: Row, stock: Row) -> str:
    """Stock has a PSNR only if both were measured against fp32."""
    psnr = halo.worst_psnr or 0.0
    if halo.tiles:
        return f"the picture differs ({psnr:.0f} dB), because {halo.tiles} tiles were blended"
    if psnr >= _ONE_LEVEL_DB:
        return "the picture is unchanged"
    if stock.worst_psnr is None:
        return (
            f"the picture differs ({psnr:.0f} dB). Turn on against_fp32 to see which is the more "
            "accurate"
        )
    if psnr >= stock.worst_psnr - 1:
        return "the picture is as accurate as stock's"
    return (
        f"the picture is less accurate than stock's ({psnr:.0f} against {stock.worst_psnr:.0f} dB)"
    )


def frame_errors(frames: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Each frame's mean squared error. A NaN pixel counts as wrong by the whole range."""
    pairs = zip(frames, reference, strict=True)
    return torch.stack([_difference(a, b).square().mean() for a, b in pairs]).double()


def _difference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.float() - b.float()).abs().nan_to_num(nan=1.0)


def worst_frame_picture(
    stock: torch.Tensor | None, ours: torch.Tensor | None, index: int
) -> tuple[torch.Tensor, int | None]:
    """Stock, ours and the amplified difference side by side, and the gain. Grey is missing."""
    panels = [None if clip is None else clip[index].float() for clip in (stock, ours)]
    gain, difference = None, None
    if panels[0] is not None and panels[1] is not None:
        difference = _difference(panels[0], panels[1])
        gain = _MAX_GAIN
        while gain > 1 and difference.max() * gain > 1:
            gain //= 2
        difference *= gain
    shape = next((panel.shape for panel in panels if panel is not None), (64, 64, 3))
    filled = [torch.full(shape, 0.5) if p is None else p for p in (*panels, difference)]
    return torch.cat(filled, dim=1).nan_to_num().unsqueeze(0), gain
