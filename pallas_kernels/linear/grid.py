"""How the GPUs' kernels deal a product out: a program takes 64 outputs, a tile of rows and a split of the columns."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.launch import power_of_two
from pallas_kernels.linear.formats import Weights
from pallas_kernels.linear.gating import Gating

OUTPUTS = 64  # in a program
MOST_COLUMNS = 128  # in a step of a program's loop
_FEWEST_COLUMNS = 512  # in a split
_MOST_SPLITS = 8


def supports(matrices: Sequence[Weights]) -> bool:
    """Returns whether blocks divide the matrices, and whether steps and groups nest."""
    first = matrices[0]
    nested = not first.grouped or first.group % unit(first.width) == 0 or first.group in (32, 64)
    return nested and first.width % 64 == 0 and all(x.outs % OUTPUTS == 0 and x.kind == first.kind for x in matrices)


def unit(width: int) -> int:
    """Returns the columns at whose multiples a product may be split."""
    return math.gcd(width, MOST_COLUMNS)


def splits_for(matrices: Sequence[Weights], cores: int) -> int:
    """Returns enough splits to give each multiprocessor a program. They depend on nothing but the matrices' shapes."""
    blocks = sum(matrix.outs for matrix in matrices) // OUTPUTS
    return max(min(power_of_two(pl.cdiv(cores, blocks)), matrices[0].width // _FEWEST_COLUMNS, _MOST_SPLITS), 1)


def steps_of(split: Array, splits: int, width: int, step: int) -> tuple[Array, Array]:
    """Returns a split's first step of so many columns, and how many it takes."""
    first, end = (lax.div(x * (width // unit(width)), jnp.int32(splits)) for x in (split, split + 1))
    return first * (unit(width) // step), (end - first) * (unit(width) // step)


def results_of(x: Array, stacks: Sequence[Weights], gating: Gating | None, splits: int) -> list[jax.ShapeDtypeStruct]:
    if gating is not None:
        return [jax.ShapeDtypeStruct((1, len(x), stacks[0].outs), x.dtype)]
    return [jax.ShapeDtypeStruct((splits, len(x), stack.outs), jnp.float32) for stack in stacks]


def blocks_of(results: Sequence[jax.ShapeDtypeStruct]) -> int:
    return sum(result.shape[2] for result in results) // OUTPUTS


def on_own_result(compute: Callable, block: Array, expert: Array, stacks: Sequence[Weights], outs: Sequence) -> None:
    """Calls `compute(stacks, out, outputs)` for the result that this program's block lies in, unless it has no expert.

    So one launch serves several matrices, and they need not be copied into one.
    """
    owners = [stacks] if len(outs) == 1 else [[stack] for stack in stacks]
    ends = [0, *itertools.accumulate(out.shape[2] // OUTPUTS for out in outs)]
    for own, out, (first, end) in zip(owners, outs, itertools.pairwise(ends)):
        outputs = pl.ds(pl.multiple_of((block - first) * OUTPUTS, OUTPUTS), OUTPUTS)
        pl.when((block >= first) & (block < end) & (expert >= 0))(functools.partial(compute, own, out, outputs))
