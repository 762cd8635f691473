"""The ragged product for Ampere and newer GPUs, through Triton."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.launch import Interpret, dot_transposed, triton_options

_SMALLEST_DOT, _BLOCK = 16, 64


def supports(outs: int, width: int) -> bool:
    return outs % _SMALLEST_DOT == 0 and width % _SMALLEST_DOT == 0


def product(x: Array, weight: Array, groups: Array, interpret: Interpret = False) -> Array:
    (_, outs, width), tile = weight.shape, len(x) // len(groups)
    block, step = math.gcd(outs, _BLOCK), math.gcd(width, _BLOCK)

    def kernel(x: Any, weight: Any, groups: Any, out: Any) -> None:
        group, outputs = groups[pl.program_id(1)], pl.ds(pl.program_id(0) * block, block)

        def add(index: Array, total: Array) -> Array:
            at = pl.ds(index * step, step)
            return total + dot_transposed(x[:, at], weight[group, outputs, at].astype(x.dtype))

        steps = (group >= 0).astype(jnp.int32) * (width // step)
        out[...] = lax.fori_loop(0, steps, add, jnp.zeros(out.shape, jnp.float32))

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), outs), jnp.float32),
        grid=(outs // block, len(groups)),
        in_specs=[pl.BlockSpec((tile, width), lambda o, t: (t, 0)), pl.no_block_spec, pl.no_block_spec],
        out_specs=pl.BlockSpec((tile, block), lambda o, t: (t, o)),
        name="ragged_product",
        **triton_options(interpret),
    )(x, weight, groups)
