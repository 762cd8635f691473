"""The experts' product by MegaBlox, which JAX ships for TPUs and which has run on real chips."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.launch import Interpret, round_up
from pallas_kernels.linear.formats import Weights
from pallas_kernels.linear.gating import Gating

_LANES, _BLOCK = 128, 1024


def supports(dtype: Any, matrices: Sequence[Weights]) -> bool:
    return all(matrix.values.dtype == dtype for matrix in matrices)


def product(
    x: Array, stacks: Sequence[Weights], experts: Array, gating: Gating | None = None, interpret: Interpret = False
) -> list[Array]:
    """Computes what the package describes, for tiles in the order of their experts, with those that have none last."""
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

    tile = len(x) // len(experts)
    sizes = tile * (experts == jnp.arange(len(stacks[0].values))[:, None]).sum(1, dtype=jnp.int32)

    def of(stack: Weights) -> Array:
        most = _BLOCK * 2 // x.dtype.itemsize
        tiling = tile, min(round_up(stack.width, _LANES), most), min(round_up(stack.outs, _LANES), _BLOCK)
        result = gmm(x, stack.values, sizes, tiling=tiling, transpose_rhs=True, interpret=interpret)
        return result if stack.bias is None else result + jnp.repeat(stack.bias[experts], tile, 0)

    results = [*map(of, stacks)]
    return [y[None] for y in (results if gating is None else [gating.apply(*results).astype(x.dtype)])]
