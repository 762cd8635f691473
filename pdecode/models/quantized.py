"""Weights as small integers times a scale, for each row or for each group of a row's columns.

A row's scale is float32 [out]. Groups have bfloat16 scales [out, groups]. int4 is held as uint8 [out, in / 2]: each
half of a byte is a code plus 8, and the low half is the even column's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.native import GROUPS as GROUPS

# The code that a group's largest weight may get. Its sign goes into the scale, since the codes reach further below 0.
_PEAKS = {"int8": (-127.0,), "int4": (-8.0, -7.5, -8.5, -7.0, -9.0, 7.0)}


def by_rows(weight: Any) -> tuple[Any, Any]:
    """int8 codes [out, in] and a scale [out], as NumPy or JAX arrays like `weight`."""
    xp = weight.__array_namespace__()
    wide = weight.astype(xp.float32)
    scale = xp.maximum(xp.abs(wide).max(1), 1e-30) / 127
    return xp.round(wide / scale[:, None]).astype(xp.int8), scale


@functools.partial(jax.jit, static_argnums=1)
def by_groups(weight: Array, kind: str) -> tuple[Array, Array]:
    """Codes and scales. Of a few scales, each fitted to its codes by least squares, a group takes the closest."""
    groups, top = weight.astype(jnp.float32).reshape(-1, GROUPS[kind]), 2 ** (int(kind[3:]) - 1)
    high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)

    def encode(scale: Array) -> Array:
        return jnp.clip(jnp.round(groups * jnp.where(scale == 0, 0, 1 / scale)), -top, top - 1)

    def fit(peak: float) -> tuple[Array, Array]:
        codes = encode(jnp.where(high > -low, high, low) / peak)
        along, square = (codes * groups).sum(1, keepdims=True), jnp.square(codes).sum(1, keepdims=True)
        scale = along / jnp.maximum(square, 1)
        return scale, scale * along  # which is what it explains of the group's squared length

    scales, explained = map(jnp.stack, zip(*map(fit, _PEAKS[kind])))
    scale = lax.reduce_precision(jnp.take_along_axis(scales, explained.argmax(0)[None], 0, mode="clip")[0], 8, 7)
    codes = encode(scale).reshape(weight.shape)
    if kind == "int4":
        codes = codes[:, 0::2] + 8 + 16 * (codes[:, 1::2] + 8)
    return codes.astype(stored_type(kind)), scale.reshape(len(weight), -1).astype(jnp.bfloat16)


def stored_type(kind: str) -> str:
    return "uint8" if kind == "int4" else kind


def kind_of(weight: Any) -> str:
    return "int4" if weight.dtype == jnp.uint8 else weight.dtype.name


def full_shape(weight: Any) -> tuple[int, ...]:
    return (weight.shape[0], 2 * weight.shape[1]) if weight.dtype == jnp.uint8 else weight.shape


def widened(codes: Array, scale: Array) -> Array:
    """[out, in] float32."""
    if codes.dtype == jnp.uint8:
        codes = (codes[..., None] >> jnp.array([0, 4], jnp.uint8) & 15).astype(jnp.int8) - 8
    scale = scale.reshape(len(codes), -1, 1).astype(jnp.float32)
    return (codes.reshape(*scale.shape[:2], -1).astype(jnp.float32) * scale).reshape(len(codes), -1)


def widened_for(x: Array, codes: Array, scale: Array) -> Array:
    """In the type of `x`, and made to depend on it, or XLA would widen all the layers before a loop, and keep them."""
    one = 1 + 0 * lax.stop_gradient(jnp.nan_to_num(x[(0,) * x.ndim]))
    return widened(codes, scale * one).astype(x.dtype)
