"""The ragged product for Hopper and newer GPUs. The weights are the left operand, since a tile has too few rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.launch import Interpret
from pallas_kernels.mosaic import H100, ROWS, Chip

_COLUMNS, _STAGES = 64, 4


def supports(outs: int, width: int) -> bool:
    return outs % ROWS == 0 and width % _COLUMNS == 0


def product(x: Array, weight: Array, groups: Array, interpret: Interpret = False, chip: Chip = H100) -> Array:
    (_, outs, width), tile, narrow = weight.shape, len(x) // len(groups), weight.dtype != x.dtype
    block = math.gcd(outs, 2 * ROWS)

    def kernel(
        at: list[Array], x: Any, weight: Any, groups: Any, out: Any, left: Any, right: Any, barriers: Any
    ) -> None:
        outputs, rows, group = pl.ds(at[0] * block, block), pl.ds(at[1] * tile, tile), groups[at[1]]

        def start(index: Array, stage: Array, arrived: Any) -> None:
            columns = pl.ds(index * _COLUMNS, _COLUMNS)
            mosaic.fetch(weight.at[group, outputs, columns], left.at[stage], arrived)
            mosaic.fetch(x.at[rows, columns], right.at[stage], arrived)

        def use(_: Array, stage: Array, total: Array) -> Array:
            if narrow:
                operand = mosaic.read_operand(left.at[stage], right.dtype, chip).astype(right.dtype)
            else:
                operand = mosaic.held_operand(left.at[stage], chip)
            total = mosaic.multiply_add(total, operand, right.at[stage], chip, transposed=True)
            if narrow or not chip.has_wgmma:
                mosaic.publish()  # the stage was read by plain loads, which the next copy must not overtake
            return total

        @pl.when(group >= 0)
        def _() -> None:
            nothing = mosaic.matrix(jnp.zeros((block, tile), jnp.float32))
            out[at[1], outputs] = mosaic.pipeline(width // _COLUMNS, start, use, nothing, barriers)

    stages = [mosaic.tiled((_STAGES, rows, _COLUMNS), of.dtype) for rows, of in ((block, weight), (tile, x))]
    out, grid = jax.ShapeDtypeStruct((len(groups), outs, tile), jnp.float32), (outs // block, len(groups))
    scratch = [*stages, mosaic.pipeline_barriers(_STAGES, 2)]
    return mosaic.launch(kernel, "ragged_product", out, grid, scratch, 1, interpret)(x, weight, groups).mT.reshape(
        -1, outs
    )
