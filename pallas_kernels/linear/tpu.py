"""The product for TPUs. A step takes a block of whole rows of the weights, and a tile of the rows of `x`.

A tile with no expert repeats a neighbour's indices, so nothing is fetched for it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.fp8 import FP8
from pallas_kernels.launch import Interpret, dot_transposed, pad_to, precision, round_up
from pallas_kernels.linear import TILES
from pallas_kernels.linear.formats import Weights, code_planes, input_planes, scaled
from pallas_kernels.linear.gating import Gating

_LANES, _SUBLANES = 128, 32
BLOCK_BYTES = 2**21  # of the codes of a step, and of its tile of `x`
MOST_OUTPUTS, COLUMNS = 256, 1024  # of weights that are widened at a time
_LARGEST_BLOCK = 2**22  # bytes of codes, where even the fewest rows exceed `BLOCK_BYTES`


def supports(dtype: Any, matrices: Sequence[Weights], gated: bool) -> bool:
    def fits(x: Weights) -> bool:
        nested = not x.grouped or (COLUMNS % x.group == 0 and x.group % x.packing == 0)
        small = (1 + gated) * _LANES * _row_bytes(x) <= _LARGEST_BLOCK and x.width * TILES[-1] <= BLOCK_BYTES
        return nested and small and x.outs % _SUBLANES == 0 and x.values.dtype.itemsize <= jnp.dtype(dtype).itemsize

    return dtype != FP8 and all(fits(x) and x.kind == matrices[0].kind for x in matrices)


def _row_bytes(matrix: Weights) -> int:
    return matrix.values.shape[-1] * matrix.values.dtype.itemsize


def block_sizes(x: Array, stacks: Sequence[Weights], experts: Array | None) -> tuple[int, int]:
    """Returns the rows of `x` and of the weights in a step."""
    most = max(BLOCK_BYTES // (x.shape[1] * x.dtype.itemsize) // TILES[0], 1) * TILES[0]
    tile = min(round_up(len(x), TILES[0]), most, MOST_OUTPUTS) if experts is None else len(x) // len(experts)
    block = max(BLOCK_BYTES // (len(stacks) * _row_bytes(stacks[0])) // _LANES, 1) * _LANES
    return tile, min(block, MOST_OUTPUTS, stacks[0].outs)


def _spread(factors: Array, columns: int) -> Array:
    """Turns [groups, outputs] into [outputs, columns]. Lanes cannot be repeated, so a product with ones does it."""
    shape = len(factors), columns
    owned = lax.div(lax.broadcasted_iota(jnp.int32, shape, 1), columns // len(factors))
    ones = jnp.where(owned == lax.broadcasted_iota(jnp.int32, shape, 0), 1.0, 0.0).astype(factors.dtype)
    return lax.dot_general(factors, ones, (((0,), (0,)), ((), ())), precision(factors.dtype), jnp.float32)


def _block_product(planes: Any, stack: Any, group: int) -> Array:
    packing, width = planes.shape[0], planes.shape[0] * planes.shape[2]

    def of_columns(start: int) -> Any:
        end = min(start + COLUMNS, width)
        at = slice(start // packing, end // packing)
        weights = code_planes(stack.values[:, at])
        if group:
            groups, columns = slice(start // group, end // group), weights[0].shape[1]
            scale, zero = (None if x is None else _spread(x[groups], columns) for x in (stack.scale, stack.zero))
            weights = [scaled(plane, scale, zero) for plane in weights]  # type: ignore[arg-type]
        return sum(dot_transposed(planes[i, :, at], plane.astype(planes.dtype)) for i, plane in enumerate(weights))

    narrow = stack.values.dtype != planes.dtype
    total: Any = (
        sum(map(of_columns, range(0, width, COLUMNS))) if narrow else dot_transposed(planes[0], stack.values[...])
    )
    total = total if stack.scale is None or group else total * stack.scale[...]
    return total if stack.bias is None else total + stack.bias[...]


def _outputs_last(factors: Array) -> Array:
    """Returns scales, zero points or biases as [experts, n, out], in a type that a TPU can read."""
    dtype = jnp.bfloat16 if factors.dtype in (jnp.bfloat16, jnp.int8) else jnp.float32
    return factors.reshape(*factors.shape[:2], -1).mT.astype(dtype)


def product(
    x: Array,
    stacks: Sequence[Weights],
    experts: Array | None = None,
    gating: Gating | None = None,
    splits: int = 1,
    interpret: Interpret = False,
) -> list[Array]:
    """Computes what the package describes, but always in one split."""
    if gating is None and len(stacks) > 1:
        return [product(x, [stack], experts, interpret=interpret)[0] for stack in stacks]
    first, (tile, block) = stacks[0], block_sizes(x, stacks, experts)
    planes = input_planes(pad_to(x, 0, tile), first.packing)
    tiles = planes.shape[1] // tile
    name, experts = ("linear", jnp.zeros(tiles, jnp.int32)) if experts is None else ("expert_linear", experts)
    latest = lax.cummax(jnp.where(experts >= 0, jnp.arange(tiles, dtype=jnp.int32), 0))

    def kernel(experts: Any, _latest: Any, planes: Any, stacks: list, out: Any) -> None:
        @pl.when(experts[pl.program_id(1)] >= 0)
        def _() -> None:
            totals = [_block_product(planes, stack, first.group * first.grouped) for stack in stacks]
            out[...] = (totals[0] if gating is None else gating.apply(*totals)).astype(out.dtype)

    def block_at(by_rows: bool, o: Array, t: Array, experts: Any, latest: Any) -> tuple:
        return jnp.maximum(experts[latest[t]], 0), *((o, 0) if by_rows else (0, o))

    def spec_of(stack: Weights) -> Weights:
        specs = jax.tree.map(
            lambda x: pl.BlockSpec((None, x.shape[1], block), functools.partial(block_at, False)), stack
        )
        return specs._replace(
            values=pl.BlockSpec((None, block, stack.values.shape[2]), functools.partial(block_at, True))
        )

    stacks = [Weights(stack.values, *jax.tree.map(_outputs_last, stack[1:])) for stack in stacks]
    result = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((tiles * tile, first.outs), jnp.float32 if gating is None else x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(first.outs, block), tiles),
            in_specs=[
                pl.BlockSpec((first.packing, tile, planes.shape[2]), lambda o, t, _, latest: (0, latest[t], 0)),
                [*map(spec_of, stacks)],
            ],
            out_specs=pl.BlockSpec((tile, block), lambda o, t, *_: (t, o)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name=name,
    )(experts, latest, planes, stacks)
    return [result[None, : len(x)]]
