"""The CPU kernels as JAX functions, each with the signature of its plain-JAX twin."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import Inputs

_NO_WINDOW = 2**30


def _call(target: str, shapes: Sequence[tuple[int, ...]], *operands: Array, **attributes: np.generic) -> list[Array]:
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return list(jax.ffi.ffi_call(target, results, vmap_method="sequential")(*operands, **attributes))


def matmul(x: Array, weights: Sequence[Array]) -> list[Array]:
    """`x @ w.T` in float32 for each [out, in] matrix. The matrices have one type. A row of zeros costs nothing."""
    shapes = [(*x.shape[:-1], weight.shape[0]) for weight in weights]
    return _call("pdecode_matmul", shapes, x.astype(jnp.float32), *weights)


def chosen_rows(x: Array, weight: Array, ids: Array, counts: Array) -> Array:
    return _call("pdecode_chosen_rows", [ids.shape], x.astype(jnp.float32), weight, ids, counts)[0]


def take_rows(weight: Array, ids: Array) -> Array:
    """Rows of a bfloat16 matrix, in float32. An id outside the matrix gives zeros."""
    return _call("pdecode_take_rows", [(*ids.shape, weight.shape[1])], weight, ids.astype(jnp.int32))[0]


def attention(inputs: Inputs, window: int | None) -> Array:
    operands = [inputs.queries, inputs.keys, inputs.values, inputs.mask, inputs.positions, inputs.layer]
    reach = np.int32(min(window or _NO_WINDOW, _NO_WINDOW))
    return _call("pdecode_attention", [inputs.queries.shape], *operands, *(inputs.store or ()), window=reach)[0]
