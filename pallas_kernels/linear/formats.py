"""Weights as narrow codes times a scale, for each row or for each group of a row's columns.

A row's scale is float32 [out], and groups have [out, groups]. int4 is held as uint8 [out, in / 2]: each half of a byte
is a code plus 8, and the low half is the even column's. fp4 is held likewise as uint16 [out, in / 4].
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

PACKED = {"uint8": 2, "uint16": 4}  # An element of these types holds so many weights.
_STORED = {"int4": "uint8", "fp4": "uint16", "fp8": "float8_e4m3fn"}


class Weights(NamedTuple):
    """The arrays of a linear layer, as kernels take them. A stack of experts has one more axis in front of each."""

    values: Array  # [out, in] holds float32, bfloat16 or codes.
    scale: Array | None = None  # [out] float32, or [out, groups]
    bias: Array | None = None
    zero: Array | None = None  # [out, groups] int8

    @property
    def outs(self) -> int:
        return self.values.shape[-2]

    @property
    def width(self) -> int:
        return full_shape(self.values)[-1]

    @property
    def packing(self) -> int:
        """The number of weights in an element of `values`."""
        return PACKED.get(self.values.dtype.name, 1)

    @property
    def grouped(self) -> bool:
        return self.scale is not None and self.scale.ndim == self.values.ndim

    @property
    def group(self) -> int:
        """The number of columns that share a scale."""
        return self.width // (self.scale.shape[-1] if self.scale is not None and self.grouped else 1)

    @property
    def kind(self) -> tuple[Any, ...]:
        """A key that is equal for matrices which can share one call of a kernel."""
        groups = self.scale is not None and self.grouped and (self.scale.dtype, self.group, self.zero is None)
        return self.values.dtype, groups


def stored_type(kind: str) -> str:
    return _STORED.get(kind, kind)


def kind_of(weight: Any) -> str:
    return next((kind for kind, stored in _STORED.items() if stored == weight.dtype.name), weight.dtype.name)


def full_shape(weight: Any) -> tuple[int, ...]:
    return (*weight.shape[:-1], weight.shape[-1] * PACKED.get(weight.dtype.name, 1)) if weight.ndim else ()


def fp4_sizes(codes: Array) -> Array:
    """Returns 0, 1, 2, 3, 4, 6, 8 or 12 for the codes 0 to 7. That is twice the size of an fp4 number."""
    return jnp.maximum(jnp.maximum(codes, 2 * codes - 4), 4 * codes - 16)


def code_planes(codes: Array) -> list[Array]:
    """Returns what the codes stand for, in float32. Plane i of n holds the columns i, i + n, i + 2n and so on."""
    if codes.dtype.name not in PACKED:
        return [(codes.astype(jnp.int32) if codes.dtype == jnp.int8 else codes).astype(jnp.float32)]
    nibbles = [codes.astype(jnp.int32) >> 4 * place & 15 for place in range(PACKED[codes.dtype.name])]
    return [_four_bits(own, kind_of(codes)) for own in nibbles]


def input_planes(x: Array, count: int) -> Array:
    """Returns [count, rows, in / count], the columns of `x` that meet each of the `code_planes`."""
    return jnp.moveaxis(x.reshape(len(x), -1, count), 2, 0)


def _four_bits(codes: Array, kind: str) -> Array:
    if kind == "int4":
        return (codes - 8).astype(jnp.float32)
    return jnp.where(codes > 7, -0.5, 0.5) * fp4_sizes(codes & 7).astype(jnp.float32)


def scaled(values: Array, scale: Array, zero: Array | None) -> Array:
    """Returns the weights that the codes' `values` stand for, in the type of the `scale`."""
    return (values if zero is None else values - zero).astype(scale.dtype) * scale


def dequantize(codes: Array, scale: Array, zero: Array | None = None) -> Array:
    """Returns the weights [..., out, in] in float32."""
    shape, values = full_shape(codes), codes
    if codes.dtype.name in PACKED:
        shifts = 4 * jnp.arange(PACKED[codes.dtype.name], dtype=codes.dtype)
        values = _four_bits((codes[..., None] >> shifts & 15).astype(jnp.int8), kind_of(codes))
    scale = scale.reshape(*shape[:-1], -1, 1).astype(jnp.float32)
    values = values.reshape(*scale.shape[:-1], -1).astype(jnp.float32)
    return scaled(values, scale, None if zero is None else zero[..., None]).reshape(shape)
