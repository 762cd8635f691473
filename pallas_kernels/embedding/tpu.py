"""A few rows of an int8 matrix, for TPUs.

XLA gives the gather of one int8 row a layout of its own, and copies the whole matrix into it at every pass. A kernel
takes the matrix as it lies, and fetches the smallest slab that holds the row.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.launch import Interpret

MAX_ROWS = 1024  # their ids lie in scalar memory
_SLAB = 32


def take_rows(weight: Array, ids: Array, interpret: Interpret = False) -> Array:
    """Returns the rows [..., E] at `ids` [...], in float32. An id outside the matrix gives zeros."""
    vocab, width = weight.shape

    def slab_of(index: Array, ids: Any) -> tuple:
        return lax.div(jnp.maximum(ids[index], 0), _SLAB), 0

    def kernel(ids: Any, slab: Any, out: Any) -> None:
        wanted = lax.broadcasted_iota(jnp.int32, slab.shape, 0) == lax.rem(ids[pl.program_id(0)], _SLAB)
        out[...] = jnp.where(wanted, slab[...].astype(jnp.int32).astype(jnp.float32), 0).sum(0, keepdims=True)

    rows = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((ids.size, 1, width), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(ids.size,),
            in_specs=[pl.BlockSpec((_SLAB, width), slab_of)],
            out_specs=pl.BlockSpec((None, 1, width), lambda index, _: (index, 0, 0)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="take_rows",
    )(jnp.where((ids >= 0) & (ids < vocab), ids, -1).ravel(), weight)
    return rows.reshape(*ids.shape, width)
