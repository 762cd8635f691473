"""The product for Ampere and newer GPUs, through Triton."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import fp8
from pallas_kernels.fp8 import FP8
from pallas_kernels.launch import Interpret, dot_transposed, pad_to, power_of_two, triton_options
from pallas_kernels.linear import TILES, grid
from pallas_kernels.linear.formats import Weights, code_planes, input_planes, scaled
from pallas_kernels.linear.gating import Gating
from pallas_kernels.linear.grid import OUTPUTS


def supports(dtype: Any, matrices: Sequence[Weights]) -> bool:
    narrow_enough = matrices[0].values.dtype.itemsize <= jnp.dtype(dtype).itemsize
    return dtype != FP8 and narrow_enough and grid.supports(matrices)


def product(
    x: Array,
    stacks: Sequence[Weights],
    experts: Array | None = None,
    gating: Gating | None = None,
    splits: int = 1,
    interpret: Interpret = False,
) -> list[Array]:
    """Computes what the package describes."""
    first, count, dtype = stacks[0], len(x), x.dtype
    tile = min(max(power_of_two(count), TILES[0]), TILES[-1]) if experts is None else count // len(experts)
    step = grid.unit(first.width) if first.values.dtype.itemsize < 2 or first.packing > 1 else 64
    columns, groups, x = step // first.packing, max(step // first.group, 1), pad_to(x, 0, tile)

    def kernel(planes: Any, stacks: Sequence[Weights], experts: Any, outs: list) -> None:
        block, split, rows = pl.program_id(0), pl.program_id(1), pl.ds(pl.program_id(2) * tile, tile)
        expert = jnp.int32(0) if experts is None else experts[pl.program_id(2)]
        start, steps = grid.steps_of(split, splits, first.width, step)

        def compute(stacks: Sequence[Any], out: Any, outputs: Any) -> None:
            def spread(ref: Any, index: Array) -> Array:
                factors = ref[expert, outputs, pl.ds(lax.div(index * step, first.group), groups)].astype(jnp.float32)
                return jnp.broadcast_to(factors[:, :, None], (OUTPUTS, groups, columns // groups)).reshape(OUTPUTS, -1)

            def add(total: Array, stack: Any, index: Array) -> Array:
                at = pl.ds(index * columns, columns)
                codes = stack.values[expert, outputs, at]
                weights = [fp8.widened(codes)] if first.values.dtype == FP8 else code_planes(codes)
                if first.grouped:
                    factors = spread(stack.scale, index), None if stack.zero is None else spread(stack.zero, index)
                    weights = [scaled(plane, *factors) for plane in weights]
                for place, plane in enumerate([codes] if codes.dtype == dtype else weights):
                    total += dot_transposed(planes[place, rows, at], plane.astype(dtype))
                return total

            def finished(total: Array, stack: Any) -> Array:
                total = total if stack.scale is None or first.grouped else total * stack.scale[expert, outputs][None]
                return total if stack.bias is None else total + (stack.bias[expert, outputs] * (split == 0))[None]

            def add_step(index: Array, totals: list[Array]) -> list[Array]:
                return [add(total, stack, index) for total, stack in zip(totals, stacks)]

            nothing = [jnp.zeros((tile, OUTPUTS), jnp.float32) for _ in stacks]
            totals = [*map(finished, lax.fori_loop(start, start + steps, add_step, nothing), stacks)]
            out[split, rows, outputs] = (totals[0] if gating is None else gating.apply(*totals)).astype(out.dtype)

        grid.on_own_result(compute, block, expert, stacks, outs)

    results = grid.results_of(x, stacks, gating, splits)
    [results] = pl.pallas_call(
        kernel,
        out_shape=[results],
        grid=(grid.blocks_of(results), splits, len(x) // tile),
        name="linear" if experts is None else "expert_linear",
        **triton_options(interpret),
    )(input_planes(x, first.packing), [x._replace(values=fp8.as_bytes(x.values)) for x in stacks], experts)
    return [result[:, :count] for result in results]
