"""Quantises weights into the formats of `pallas_kernels.linear.formats`, and says how a linear layer is quantised.

What pdecode quantises itself has bfloat16 scales for its `GROUPS`. A quantised checkpoint keeps its own format.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.linear.formats import PACKED as PACKED
from pallas_kernels.linear.formats import Weights as Weights
from pallas_kernels.linear.formats import dequantize as dequantize
from pallas_kernels.linear.formats import full_shape as full_shape
from pallas_kernels.linear.formats import kind_of, stored_type
from pdecode.native.calls import GROUPS as GROUPS
from pdecode.program_cache import stored_jit

# The code that a group's largest weight may get. Its sign goes into the scale, since the codes reach further below 0.
_PEAKS = {"int8": (-127.0,), "int4": (-8.0, -7.5, -8.5, -7.0, -9.0, 7.0)}


class QuantizationConfig(NamedTuple):
    """How one linear layer is quantised."""

    kind: str  # It is int4, int8, fp4 or fp8.
    group: int  # So many columns share a scale. With 0, a whole row has one.
    scale: str = "float32"
    zero: bool = False  # Whether each group has a zero point, as an int8 code.
    order: bool = False  # Whether the columns are stored in another order than the input's, as under GPTQ's act-order.


def describe(matrix: Weights) -> str:
    """Returns the matrix's format in words."""
    scales = "" if matrix.scale is None else f" with {matrix.scale.dtype} scales for each {matrix.group}"
    return kind_of(matrix.values) + scales + " and zero points" * (matrix.zero is not None)


def by_rows(weight: Any) -> tuple[Any, Any]:
    """Returns int8 codes [out, in] and a scale [out], as NumPy or JAX arrays like `weight`."""
    xp = weight.__array_namespace__()
    wide = weight.astype(xp.float32)
    scale = xp.maximum(xp.abs(wide).max(1), 1e-30) / 127
    return xp.round(wide / scale[:, None]).astype(xp.int8), scale


@stored_jit(static_argnums=1)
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
