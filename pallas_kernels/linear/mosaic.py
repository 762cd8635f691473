"""The product for Hopper and newer GPUs, through Mosaic GPU.

The weights are the left operand, since a pass has too few rows for that side. Tensor cores take it from registers,
so narrow codes are widened on their way there from shared memory, and nothing wider than the codes is ever copied.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.fp8 import FP8
from pallas_kernels.launch import Interpret, round_up
from pallas_kernels.linear import grid
from pallas_kernels.linear.formats import Weights, fp4_sizes, kind_of, scaled
from pallas_kernels.linear.gating import Gating
from pallas_kernels.linear.grid import OUTPUTS
from pallas_kernels.mosaic import H100, Chip

_MOST_ROWS = 128  # in a tile
_MOST_STAGES = 8
_STAGE_BYTES = 76 * 1024  # of all stages. With the results' 32 KiB, two programs still fit on a multiprocessor.


class _Tiling(NamedTuple):
    rows: int  # in a tile
    step: int  # columns in a stage
    stages: int
    splits: int
    width: int
    group: int  # columns that share a scale, or 0
    kind: str


def supports(dtype: Any, matrices: Sequence[Weights], chip: Chip) -> bool:
    first, dtype = matrices[0], jnp.dtype(dtype)
    if dtype == FP8:
        whole_steps = not first.grouped or first.group % grid.unit(first.width) == 0
        return chip.has_wgmma and first.values.dtype == FP8 and whole_steps and grid.supports(matrices)
    return chip.multiplies(dtype) and first.values.dtype.itemsize <= dtype.itemsize and grid.supports(matrices)


def _tiling(
    x: Array, stacks: Sequence[Weights], experts: Array | None, gated: bool, splits: int, chip: Chip
) -> _Tiling:
    first, most = stacks[0], _MOST_ROWS // (1 + gated) // (1 if chip.has_wgmma and x.dtype != FP8 else 2)
    rows = min(round_up(len(x), mosaic.TILE_ROWS), most) if experts is None else len(x) // len(experts)
    column = (1 + gated) * OUTPUTS * first.values.dtype.itemsize // first.packing + rows * x.dtype.itemsize
    step = grid.unit(first.width)
    if x.dtype != FP8 and (3 * step * column > _STAGE_BYTES or not chip.has_wgmma):
        step = 64
    stages = min(max(_STAGE_BYTES // (step * column), 2), _MOST_STAGES)
    return _Tiling(rows, step, stages, splits, first.width, first.group * first.grouped, kind_of(first.values))


def _code_values(codes: Array, kind: str, dtype: Any) -> Array:
    """Computes `formats.code_planes` in one plane, from four-bit codes that were read as signed integers."""
    if kind == "int4":
        return (codes ^ -8).astype(dtype)
    if kind == "fp4":
        return fp4_sizes((codes & 7).astype(dtype)) * ((codes & -8).astype(dtype) * 0.125 + 0.5)
    return codes.astype(jnp.float32) if kind == "fp8" else codes.astype(dtype)


def _widened(held: Any, factors: tuple[list, list], cut: _Tiling, dtype: Any, chip: Chip) -> Array:
    """Returns a stage's weights as a left operand. `factors` are the scales and the zero points of its groups."""
    values = _code_values(mosaic.read_operand(held, dtype, chip), cut.kind, dtype)
    if not cut.group:
        return values.astype(dtype)

    def spread(columns: list[Array], dtype: Any) -> Array:
        shape = OUTPUTS, cut.step // len(columns)
        return jnp.concatenate([mosaic.across(x.astype(jnp.float32).astype(dtype), shape) for x in columns], 1)

    # Either way, a weight is rounded once.
    scales, zeros = factors
    scale = spread(scales, dtype if scales[0].dtype == dtype else jnp.float32)
    return scaled(values, scale, spread(zeros, values.dtype) if zeros else None).astype(dtype)


def _kernel(cut: _Tiling, gating: Gating | None, chip: Chip, at: list[Array], operands: tuple, *refs: Any) -> None:
    (block, split, tile), (x, stacks, experts), (outs, held, held_x, staged, barriers) = at, operands, refs
    rows, shape = pl.ds(tile * cut.rows, cut.rows), (OUTPUTS, cut.rows)
    expert = jnp.int32(0) if experts is None else experts[tile]
    first, steps = grid.steps_of(split, cut.splits, cut.width, cut.step)
    in_fp8, narrow = x.dtype == FP8, held[0].dtype != x.dtype
    beside_weights = mosaic.column if in_fp8 else functools.partial(mosaic.operand_column, dtype=x.dtype, chip=chip)

    def nothing() -> Array:
        return mosaic.matrix(jnp.zeros(shape, jnp.float32))

    def compute(stacks: Sequence[Weights], out: Any, outputs: Any) -> None:
        def start(index: Array, stage: Array, arrived: Any) -> None:
            columns = pl.ds((first + index) * cut.step, cut.step)
            for stack, target in zip(stacks, held):
                mosaic.fetch(stack.values.at[expert, outputs, columns], target.at[stage], arrived)
            mosaic.fetch(x.at[rows, columns], held_x.at[stage], arrived)

        def factors_of(stack: Weights, index: Array | int) -> tuple[list, list]:
            """A row's scales are too few to copy, so they are read straight into registers, one step ahead."""
            if not cut.group:
                return [], []
            leftmost = lax.div((first + jnp.minimum(index, steps - 1)) * cut.step, jnp.int32(cut.group))
            groups = [leftmost + offset for offset in range(max(cut.step // cut.group, 1))]
            scales, zeros = (
                [] if ref is None else [mosaic.read(ref.at[expert, outputs, group], beside_weights) for group in groups]
                for ref in (stack.scale, stack.zero)
            )
            return scales, zeros

        def add(total: Array, codes: Any, factors: tuple[list, list], right: Any) -> Array:
            if in_fp8:  # Sums of fp8 products keep fewer bits than float32, so each step's starts afresh.
                part = mosaic.multiply_add(nothing(), codes, right, chip, transposed=True)
                return total + (part * mosaic.across(factors[0][0].astype(jnp.float32), shape) if cut.group else part)
            left = _widened(codes, factors, cut, x.dtype, chip) if narrow else mosaic.held_operand(codes, chip)
            return mosaic.multiply_add(total, left, right, chip, transposed=True)

        def use(index: Array, stage: Array, carry: tuple[list, list]) -> tuple[list, list]:
            following = [factors_of(stack, index + 1) for stack in stacks]
            totals = [add(a, codes.at[stage], b, held_x.at[stage]) for codes, a, b in zip(held, *carry)]
            if narrow or not chip.has_wgmma:
                mosaic.publish()  # the stage was read by plain loads, which the next copy must not overtake
            return totals, following

        def finished(total: Array, stack: Any) -> Array:
            if stack.scale is not None and not cut.group:
                total *= mosaic.across(mosaic.read(stack.scale.at[expert, outputs], mosaic.column), shape)
            if stack.bias is not None:
                bias = mosaic.read(stack.bias.at[expert, outputs], mosaic.column)
                total += mosaic.across(bias * (split == 0).astype(jnp.float32), shape)
            return total

        carry = [nothing() for _ in stacks], [factors_of(stack, 0) for stack in stacks]
        totals = [*map(finished, mosaic.pipeline(steps, start, use, carry, barriers)[0], stacks)]
        mosaic.write_transposed(staged, (totals[0] if gating is None else gating.apply(*totals)).astype(out.dtype))
        mosaic.send(staged, out.at[split, mosaic.any_rows(rows, out.shape[1]), outputs])

    grid.on_own_result(compute, block, expert, stacks, outs)


def product(
    x: Array,
    stacks: Sequence[Weights],
    experts: Array | None = None,
    gating: Gating | None = None,
    splits: int = 1,
    interpret: Interpret = False,
    chip: Chip = H100,
) -> list[Array]:
    """Computes what the package describes. `x` may also be fp8 if the weights are, and there is no gating."""
    cut = _tiling(x, stacks, experts, gating is not None, splits, chip)
    if stacks[0].packing > 1:  # This moves nothing.
        as_int4 = (lax.bitcast_convert_type(s.values, jnp.int4).reshape(-1, s.outs, cut.width) for s in stacks)
        stacks = [stack._replace(values=values) for stack, values in zip(stacks, as_int4)]
    results, at_once = grid.results_of(x, stacks, gating, splits), 1 if gating is None else 2
    scratch = [
        [mosaic.tiled((cut.stages, OUTPUTS, cut.step), stacks[0].values.dtype)] * at_once,
        mosaic.tiled((cut.stages, cut.rows, cut.step), x.dtype),
        mosaic.shared((cut.rows, OUTPUTS), results[0].dtype),
        mosaic.pipeline_barriers(cut.stages, at_once + 1),
    ]
    kernel, sizes = functools.partial(_kernel, cut, gating, chip), (splits, pl.cdiv(len(x), cut.rows))
    name = "linear" if experts is None else "expert_linear"
    launch = mosaic.launch(kernel, name, [results], (grid.blocks_of(results), *sizes), scratch, 1, interpret)
    return launch((mosaic.in_tiles(x, 0), list(stacks), experts))[0]
