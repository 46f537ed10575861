"""What an op tells dispatch: the ways in which it can run, and the cases that test them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from .runtime import driver
from .selftest_case import Case


@dataclass(frozen=True, eq=False)
class Kernels:
    """One way to run an op. A subclass adds the op's functions, and types ``problem``, which is
    any hashable description of a call."""

    #: The slowest value of ``HALO_BACKEND`` that allows them.
    tier: str
    #: Compiled and self-tested together, on first use. The torch reference has none.
    variants: tuple[str, ...]

    @cached_property
    def is_native(self) -> bool:
        return bool(self.variants)

    def unsupported(self, problem: Any) -> str | None:
        """Why they do not take this problem on any card, if they do not."""
        return None

    def broken(self, problem: Any, card: driver.Card, failed: Mapping[str, str]) -> str | None:
        """The reason, out of ``failed``, of a variant that this problem needs. With None for
        ``problem``, one that makes them useless."""
        return next(iter(failed.values()), None)


K_co = TypeVar("K_co", bound=Kernels, covariant=True)


@dataclass(frozen=True, eq=False)
class Op(Generic[K_co]):
    #: For messages.
    name: str
    #: Fastest first.
    native: tuple[K_co, ...]
    #: Takes every problem on every device.
    reference: K_co
    cases: Sequence[Case]
