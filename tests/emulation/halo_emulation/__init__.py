"""Runs the portable kernels on the CPU, under the real launchers. See docs/testing.md."""

from .build import unavailable
from .card import EmulatedCard, KernelFault
from .hooks import plug_in, skip_first_use

__all__ = ["EmulatedCard", "KernelFault", "plug_in", "skip_first_use", "unavailable"]
