"""The outcome of a comparison, as figures, as a table and as a picture."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ...kernels_native.util import GIB

IDENTICAL_DB = 200.0  #: stands for infinity, which JSON lacks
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

    def score(self, frames: torch.Tensor | None, reference: torch.Tensor | None) -> None:
        if frames is not None and reference is not None:
            psnr = (-10 * frame_errors(frames, reference).log10()).clamp(max=IDENTICAL_DB)
            self.mean_psnr, self.worst_psnr = psnr.mean().item(), psnr.min().item()

    def cells(self) -> list[str]:
        def cell(value: float | None, form: str) -> str:
            return "-" if value is None else form.format(value)

        return [
            self.name,
            cell(self.seconds, "{:.2f} s"),
            cell(self.speedup, "{:.2f}x"),
            cell(self.peak_bytes and self.peak_bytes / GIB, "{:.2f} GiB"),
            cell(self.mean_psnr, "{:.1f} dB"),
            cell(self.worst_psnr, "{:.1f} dB"),
        ]

    def notes(self) -> list[str]:
        notes = [f"{self.name}: {fallback}" for fallback in self.fallbacks]
        if self.out_of_memory:
            notes.append(f"{self.name} ran out of memory.")
        if self.ran_stock:
            notes.append(f"{self.name} ran ComfyUI's own code.")
        return notes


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
        return asdict(self)

    def __str__(self) -> str:
        table = [["", "time", "speed", "peak VRAM", "mean PSNR", "worst PSNR"]]
        table += [row.cells() for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [f"{self.width}x{self.height}, {self.frames} frames, on {self.device}"]
        for name, *figures in table:
            cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
            lines.append("  ".join(cells))
        lines += [note for row in self.rows for note in row.notes()]
        if self.reference:
            lines.append(f"PSNR is against {self.reference}; rounding to 8 bits alone gives 59 dB.")
        if self.worst_frame is not None:
            lines.append(
                f"Picture: frame {self.worst_frame} from stock, from Halo, "
                f"and their difference x{self.difference_gain}."
            )
        return "\n".join(lines)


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
