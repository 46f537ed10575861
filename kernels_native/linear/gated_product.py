"""Describes an activation and its gate to a kernel, as ``scale * activation(a) * b``."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..catalog import abi, linear_abi
from ..runtime import DTYPE_CODES, address
from .spec import Activation

_ACTIVATIONS = abi.codes(linear_abi.ACTIVATIONS)


class GatedProduct(NamedTuple):
    """Where ``head_dim`` is set, ``a`` has one column for that many of ``b``'s."""

    a: Tensor
    b: Tensor | None = None
    activation: str = "none"
    scale: float = 1.0
    head_dim: int = 0

    @staticmethod
    def of(x: Tensor, activation: Activation) -> GatedProduct | None:
        """Returns None where that form cannot hold the activation and its gate."""
        name, gate = activation.name, activation.gate
        if gate is None and name == "swiglu":
            return GatedProduct(x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :], "silu")
        if gate is None:
            return GatedProduct(x, None, name)
        values, columns = gate.values, gate.values.shape[1]
        if name == "swiglu" or (values.stride(1) != 1 and columns > 1):
            return None
        if columns != x.shape[1]:
            head_dim = x.shape[1] // columns
            is_readable = name == "none" and head_dim % 8 == 0 and values.dtype in DTYPE_CODES
            return (
                GatedProduct(values, x, gate.activation, gate.scale, head_dim)
                if is_readable
                else None
            )
        if values.dtype != x.dtype or "none" not in (name, gate.activation):
            return None
        if name == "none":
            return GatedProduct(values, x, gate.activation, gate.scale)
        return GatedProduct(x, values, name, gate.scale)

    @property
    def matrices(self) -> list[Tensor]:
        """The factors that have a column for each of the result's."""
        return [each for each in (None if self.head_dim else self.a, self.b) if each is not None]

    def pack(self) -> bytes:
        a, b = self.a, self.b
        return linear_abi.GATED_PRODUCT.pack(
            a=a.data_ptr(),
            b=address(b),
            a_stride=a.stride(0) * a.element_size(),
            b_stride=0 if b is None else b.stride(0) * b.element_size(),
            activation=_ACTIVATIONS[self.activation],
            head_dim=self.head_dim,
            head_dtype=DTYPE_CODES[a.dtype],
            scale=self.scale,
        )
