"""Inputs, poisoned outputs and an element-by-element check for the ops' tests."""

import torch


def channels_last(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Gaussian ``[N, C, T, H, W]``, laid out NDHWC."""
    batch, channels, *rest = shape
    return torch.randn(batch, *rest, channels, device=device, dtype=dtype).movedim(-1, 1)


def poisoned_window(
    shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor of NaN, and a view of ``shape`` inside it with a margin on every axis."""
    batch, channels, frames, height, width = shape
    size = (batch, frames + 2, height + 3, width + 2, channels + 16)
    whole = torch.full(size, torch.nan, dtype=dtype, device=device).movedim(-1, 1)
    return whole, whole[:, 8 : 8 + channels, 2:, 1 : 1 + height, 1 : 1 + width]


def assert_only_view_written(whole: torch.Tensor, view: torch.Tensor) -> None:
    assert not view.isnan().any()
    assert (~whole.isnan()).sum() == view.numel()


def assert_rounded(actual: torch.Tensor, exact: torch.Tensor, noise: float = 2e-5) -> None:
    """Each value is ``exact`` rounded to its dtype, give or take ``noise`` of the typical size."""
    assert actual.shape == exact.shape
    allowed = (
        exact.abs() * torch.finfo(actual.dtype).eps * 0.51 + noise * exact.square().mean().sqrt()
    )
    excess = (actual.to(exact.dtype) - exact).abs() / allowed
    wrong = ~(excess <= 1)
    assert not wrong.any(), (
        f"{wrong.sum().item()} of {wrong.numel()} values are off, by up to "
        f"{excess.max().item():.3g} times the allowance; first at {wrong.nonzero()[0].tolist()}"
    )
