"""Weights as narrow codes times a scale, for each row or for each group of a row's columns.

A row's scale is float32 [out], and groups have [out, groups]. int4 is held as uint8 [out, in / 2]: each half of a byte
is a code plus 8, and the low half is the even column's. fp4 is held likewise as uint16 [out, in / 4]. What pdecode
quantises itself has bfloat16 scales for its `GROUPS`. A quantised checkpoint keeps its own format.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.native.calls import GROUPS as GROUPS

PACKED = {"uint8": 2, "uint16": 4}  # An element of these types holds so many weights.
# The code that a group's largest weight may get. Its sign goes into the scale, since the codes reach further below 0.
_PEAKS = {"int8": (-127.0,), "int4": (-8.0, -7.5, -8.5, -7.0, -9.0, 7.0)}
_STORED = {"int4": "uint8", "fp4": "uint16", "fp8": "float8_e4m3fn"}


class QuantizationConfig(NamedTuple):
    """How one linear layer is quantised."""

    kind: str  # It is int4, int8, fp4 or fp8.
    group: int  # So many columns share a scale. With 0, a whole row has one.
    scale: str = "float32"
    zero: bool = False  # Whether each group has a zero point, as an int8 code.
    order: bool = False  # Whether the columns are stored in another order than the input's, as under GPTQ's act-order.


class Weights(NamedTuple):
    """The arrays of a linear layer, as kernels take them."""

    values: Array  # [out, in] holds float32, bfloat16 or codes.
    scale: Array | None = None  # [out] float32, or [out, groups]
    bias: Array | None = None
    zero: Array | None = None  # [out, groups] int8

    @property
    def grouped(self) -> bool:
        return self.scale is not None and self.scale.ndim == 2

    @property
    def group(self) -> int:
        """The number of columns that share a scale."""
        return full_shape(self.values)[1] // (self.scale.shape[1] if self.scale is not None and self.grouped else 1)

    @property
    def kind(self) -> tuple[Any, ...]:
        """A key that is equal for matrices which can share one call of a kernel."""
        groups = self.scale is not None and self.grouped and (self.scale.dtype, self.group, self.zero is None)
        return self.values.dtype, groups


def by_rows(weight: Any) -> tuple[Any, Any]:
    """Returns int8 codes [out, in] and a scale [out], as NumPy or JAX arrays like `weight`."""
    xp = weight.__array_namespace__()
    wide = weight.astype(xp.float32)
    scale = xp.maximum(xp.abs(wide).max(1), 1e-30) / 127
    return xp.round(wide / scale[:, None]).astype(xp.int8), scale


@functools.partial(jax.jit, static_argnums=1)
def by_groups(weight: Array, kind: str) -> tuple[Array, Array]:
    """Returns codes and scales. Each group tries a few scales, fitted by least squares, and takes the closest."""
    groups, top = weight.astype(jnp.float32).reshape(-1, GROUPS[kind]), 2 ** (int(kind[3:]) - 1)
    high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)

    def encode(scale: Array) -> Array:
        return jnp.clip(jnp.round(groups * jnp.where(scale == 0, 0, 1 / scale)), -top, top - 1)

    def fit(peak: float) -> tuple[Array, Array]:
        codes = encode(jnp.where(high > -low, high, low) / peak)
        along, square = (codes * groups).sum(1, keepdims=True), jnp.square(codes).sum(1, keepdims=True)
        scale = along / jnp.maximum(square, 1)
        return scale, scale * along  # The latter is how much of the group's squared length it explains.

    scales, explained = map(jnp.stack, zip(*map(fit, _PEAKS[kind])))
    scale = lax.reduce_precision(jnp.take_along_axis(scales, explained.argmax(0)[None], 0, mode="clip")[0], 8, 7)
    codes = encode(scale).reshape(weight.shape)
    if kind == "int4":
        codes = codes[:, 0::2] + 8 + 16 * (codes[:, 1::2] + 8)
    return codes.astype(stored_type(kind)), scale.reshape(len(weight), -1).astype(jnp.bfloat16)


def stored_type(kind: str) -> str:
    return _STORED.get(kind, kind)


def kind_of(weight: Any) -> str:
    return next((kind for kind, stored in _STORED.items() if stored == weight.dtype.name), weight.dtype.name)


def full_shape(weight: Any) -> tuple[int, ...]:
    return (*weight.shape[:-1], weight.shape[-1] * PACKED.get(weight.dtype.name, 1)) if weight.ndim else ()


def dequantize(codes: Array, scale: Array, zero: Array | None = None) -> Array:
    """Returns the weights [..., out, in] in float32."""
    shape, kind = full_shape(codes), kind_of(codes)
    if codes.dtype.name in PACKED:
        codes = (codes[..., None] >> 4 * jnp.arange(PACKED[codes.dtype.name], dtype=codes.dtype) & 15).astype(jnp.int8)
    if kind == "fp4":  # a sign, and then one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6
        size = codes & 7
        codes = jnp.where(codes > 7, -0.5, 0.5) * jnp.maximum(jnp.maximum(size, 2 * size - 4), 4 * size - 16)
    scale = scale.reshape(*shape[:-1], -1, 1).astype(jnp.float32)
    values = (codes - 8 if kind == "int4" else codes).reshape(*scale.shape[:-1], -1).astype(jnp.float32)
    return ((values if zero is None else values - zero[..., None]) * scale).reshape(shape)


def dequantize_for(x: Array, codes: Array, scale: Array, zero: Array | None) -> Array:
    """Returns the weights in the type of `x`.

    They are made to depend on `x`. Otherwise XLA would dequantize all the layers before a loop, and keep them.
    """
    one = 1 + 0 * lax.stop_gradient(jnp.nan_to_num(x[(0,) * x.ndim]))
    return dequantize(codes, scale * one, zero).astype(x.dtype)
