"""One matrix's product in plain JAX, which never holds the whole of a large matrix widened."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.fp8 import FP8
from pallas_kernels.launch import dot_transposed
from pallas_kernels.linear.formats import Weights, dequantize

Dot = Callable[[Array, Array], Array]

MOST_WIDENED = 2**24  # bytes of weights that are written out at a time
_SMALL = 2**20  # Widened weights of up to so many bytes are not worth cutting up.
_FUSED_ROWS = 4  # Up to here a product is a reduction, into which XLA fuses the widening. A dot has it written out.


def whole_product(x: Array, matrix: Weights, dot: Dot = dot_transposed) -> Array:
    """Returns `x` [..., in] times the matrix, in float32. It suits weights that need no widening."""
    if x.dtype == FP8 and matrix.grouped:  # The scales of groups go into the weights, for which fp8 is too coarse.
        x = x.astype(jnp.bfloat16)
    return finished(dot(x, widened(matrix, x)), matrix)


def narrow_product(x: Array, matrix: Weights, dot: Dot = dot_transposed) -> Array:
    """Computes `whole_product` for narrow weights, which it widens a block of rows at a time."""
    if x.size <= _FUSED_ROWS * x.shape[-1] and x.dtype != FP8:
        return finished(as_a_reduction(x, widened(matrix, x)), matrix)
    size = matrix.outs * matrix.width * max(x.dtype.itemsize, 2)
    if size <= _SMALL:
        return whole_product(x, matrix, dot)
    blocks = max(-(-size // MOST_WIDENED), 2)
    rows = min(-(-matrix.outs // (8 * blocks)) * 8, matrix.outs)

    @jax.checkpoint  # A gradient would otherwise keep every block.
    def add_block(index: Array, results: Array) -> Array:
        start = jnp.minimum(index * rows, matrix.outs - rows)  # The last block may overlap the one before.
        block = jax.tree.map(functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=rows), matrix)
        return lax.dynamic_update_slice_in_dim(results, whole_product(x, block, dot), start, -1)

    return lax.fori_loop(0, -(-matrix.outs // rows), add_block, jnp.zeros((*x.shape[:-1], matrix.outs), jnp.float32))


def widened(matrix: Weights, x: Array) -> Array:
    """Returns the weights in the type of `x`, with the scales of groups applied.

    Those are made to depend on `x`. Otherwise XLA would dequantize all the layers before a loop, and keep them.
    """
    if matrix.scale is None or not matrix.grouped:
        return matrix.values.astype(x.dtype)
    one = 1 + 0 * lax.stop_gradient(jnp.nan_to_num(x[(0,) * x.ndim]))
    return dequantize(matrix.values, matrix.scale * one.astype(jnp.float32), matrix.zero).astype(x.dtype)


def finished(products: Array, matrix: Weights) -> Array:
    """Applies what `widened` leaves out: the scales of whole rows, and the bias."""
    products = products if matrix.scale is None or matrix.grouped else products * matrix.scale
    return products if matrix.bias is None else products + matrix.bias


def as_a_reduction(x: Array, weight: Array) -> Array:
    """Multiplies `x` [..., in] by `weight` [..., out, in], in a form into which XLA fuses what makes the weights."""
    return (x[..., None, :].astype(jnp.float32) * weight.astype(jnp.float32)).sum(-1)
