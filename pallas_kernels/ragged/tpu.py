"""The ragged product for TPUs. A tile with no group repeats the last one's indices, so nothing is fetched for it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.launch import Interpret, dot_transposed

_LANES, _SUBLANES = 128, 32
_BLOCK_BYTES = 2**21  # of weights, in the type of the product
_WIDEST = 2**14  # a block of so many columns of bfloat16 still fits twice


def supports(outs: int, width: int) -> bool:
    return outs % _SUBLANES == 0 and width <= _WIDEST


def product(x: Array, weight: Array, groups: Array, interpret: Interpret = False) -> Array:
    (_, outs, width), tile = weight.shape, len(x) // len(groups)
    block = min(max(_BLOCK_BYTES // (width * x.dtype.itemsize) // _LANES, 1) * _LANES, outs)
    last = jnp.maximum((groups >= 0).sum(keepdims=True, dtype=jnp.int32) - 1, 0)

    def kernel(groups: Any, _last: Any, x: Any, weight: Any, out: Any) -> None:
        @pl.when(groups[pl.program_id(1)] >= 0)
        def _() -> None:
            out[...] = dot_transposed(x[...], weight[...].astype(x.dtype))

    def matrix(o: Array, t: Array, groups: Any, last: Any) -> tuple:
        return jnp.maximum(groups[jnp.minimum(t, last[0])], 0), o, 0

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), outs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(outs, block), len(groups)),
            in_specs=[
                pl.BlockSpec((tile, width), lambda o, t, _, last: (jnp.minimum(t, last[0]), 0)),
                pl.BlockSpec((None, block, width), matrix),
            ],
            out_specs=pl.BlockSpec((tile, block), lambda o, t, *_: (t, o)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="ragged_product",
    )(groups, last, x, weight)
