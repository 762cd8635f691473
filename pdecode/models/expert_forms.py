"""The ways in which tokens go through their experts, outside the CPU's kernel.

Each takes x [N, E], and [N, chosen] of a shard's experts, or -1, with their shares. Each gives [N, E].
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import samples
from pallas_kernels.launch import power_of_two, precision
from pallas_kernels.ragged import TILES, mosaic, reference, tpu, triton
from pdecode.models import quantized
from pdecode.models.backends import Backend
from pdecode.models.matrix import as_a_reduction
from pdecode.models.trials import Trial
from pdecode.native import Gating, Weights

RAGGED: dict[str, Any] = {"tpu": tpu, "mosaic": mosaic, "triton": triton}


def plain(
    count: int, free: int, x: Array, ids: Array, shares: Array, matrices: Sequence[Weights], gating: Gating
) -> Array:
    """`lax.ragged_dot` would be shorter, but for CPUs and GPUs XLA then multiplies every row by every expert."""
    stacks = _stacks(matrices, x)
    if ids.size <= count:
        return _weighted(_one_by_one(x, ids, stacks, gating), shares, ids >= 0)
    return _in_rounds(x, ids, shares, stacks, gating, min(max(2 * ids.size // count, free), len(x)))


def in_tiles(
    kernel: Callable, count: int, x: Array, ids: Array, shares: Array, matrices: Sequence[Weights], gating: Gating
) -> Array:
    """Each expert's tokens fill whole tiles, for a ragged product."""
    stacks, tile = _stacks(matrices, x), min(max(power_of_two(2 * ids.size // count), TILES[0]), TILES[-1])
    held = len(stacks[0].values)
    ranks, sizes = _ranks(ids, held)
    tiles, ends = (ids.size + min(held, ids.size) * (tile - 1)) // tile, jnp.cumsum(-(-sizes // tile))
    owners = (jnp.arange(tiles)[:, None] >= ends).sum(1, dtype=jnp.int32)
    places = jnp.where(ids < 0, tiles * tile, jnp.append(0, ends)[ids] * tile + ranks)

    def product(x: Array, stack: Weights) -> Array:
        result = kernel(x, stack.values, jnp.where(owners < held, owners, -1)).reshape(tiles, tile, -1)
        result = result if stack.scale is None else result * jnp.take(stack.scale, owners, 0, mode="clip")[:, None]
        result = result if stack.bias is None else result + jnp.take(stack.bias, owners, 0, mode="clip")[:, None]
        return result.reshape(len(x), -1)

    results = _gated(_placed(x, places, tiles * tile), stacks, gating, product)
    return _weighted(jnp.take(results, places, 0, mode="clip"), shares, ids >= 0)


def ragged_product(name: str, backend: Backend) -> Callable:
    return functools.partial(RAGGED[name].product, interpret=backend.interprets, **backend.tuning(name))


def ragged_trial(weights: Any, dtype: str, backend: Backend) -> Trial:
    def results(name: str) -> Iterator[tuple[Array, Array]]:
        for tile, outs in zip(TILES, (192, 256, 256)):
            given = samples.ragged(tile, outs, 384, weights, dtype)
            yield jax.jit(ragged_product(name, backend))(*given)[:-tile], reference.product(*given)[:-tile]

    return Trial(f"ragged products ({dtype} with {weights})", results, 1e-3)


def _stacks(matrices: Sequence[Weights], x: Array) -> list[Weights]:
    held = len(matrices[-1].values) // x.shape[1]
    return [jax.tree.map(lambda y: y.reshape(held, -1, *y.shape[1:]), matrix) for matrix in matrices]


def _ranks(ids: Array, held: int) -> tuple[Array, Array]:
    """Each choice's place among those of its expert, or -1; and how many each expert has."""
    picks = ids.reshape(-1, 1) == jnp.arange(held)
    counts = jnp.cumsum(picks, 0)
    return ((picks * counts).sum(1) - 1).reshape(ids.shape), counts[-1]


def _placed(x: Array, places: Array, rows: int) -> Array:
    """So many rows, with each token in its `places` [N, chosen]."""
    return x[jnp.zeros(rows, jnp.int32).at[places].set(lax.broadcasted_iota(jnp.int32, places.shape, 0), mode="drop")]


def _one_by_one(x: Array, ids: Array, stacks: Sequence[Weights], gating: Gating) -> Array:
    """[N, chosen, E]. Each product is a reduction, into which XLA fuses the gathering of its expert."""

    def product(x: Array, stack: Weights) -> Array:
        chosen = jax.tree.map(lambda y: y.at[jnp.maximum(ids, 0)].get(mode="promise_in_bounds"), stack)
        weight, scale, bias = _for_a_product(chosen, x)
        return as_a_reduction(x, weight) * scale + bias

    return _gated(x[:, None], stacks, gating, product)


def _in_rounds(x: Array, ids: Array, shares: Array, stacks: Sequence[Weights], gating: Gating, room: int) -> Array:
    """In a round, every expert takes `room` of its tokens. Later rounds run only if some expert has more."""
    held = len(stacks[0].values)
    ranks = _ranks(ids, held)[0]

    def product(x: Array, stack: Weights) -> Array:
        weight, scale, bias = _for_a_product(stack, x)
        options = {"precision": precision(x.dtype), "preferred_element_type": jnp.float32}
        return jnp.einsum("eri,eoi->ero", x, weight, **options) * scale[:, None] + bias[:, None]  # type: ignore[call-overload]

    def one(first: Array | int) -> Array:
        now = (ranks >= first) & (ranks < first + room)
        places = jnp.where(now, ids * room + ranks - first, held * room)
        taken = _placed(x, places, held * room).reshape(held, room, -1)
        results = _gated(taken, stacks, gating, product).reshape(held * room, -1)
        return _weighted(jnp.take(results, places, 0, mode="clip"), shares, now)

    def add(turn: Array, total: Array) -> Array:
        return lax.cond(ranks.max() >= turn * room, lambda: total + one(turn * room), lambda: total)

    rounds = -(-len(x) // room)
    return one(0) if rounds == 1 else lax.fori_loop(0, rounds, add, jnp.zeros(x.shape, jnp.float32))


def _gated(x: Array, stacks: Sequence[Weights], gating: Gating, product: Callable[[Array, Weights], Array]) -> Array:
    gate, up, down = stacks
    return product(gating.apply(product(x, gate), product(x, up)).astype(x.dtype), down)


def _weighted(results: Array, shares: Array, used: Array) -> Array:
    return jnp.where(used[..., None], results * shares[..., None], 0).sum(1)


def _for_a_product(stack: Weights, x: Array) -> tuple[Array, Array, Array]:
    """Weights [..., out, in] in the type of `x`, and what is left to scale each output by, and to add to it."""
    values, scale, bias, zero = stack
    ones = jnp.ones(values.shape[:-1])
    bias = 0 * ones if bias is None else bias
    if scale is None or scale.ndim < values.ndim:
        return values.astype(x.dtype), ones if scale is None else scale, bias
    return quantized.widened_for(x, values, scale, zero), ones, bias
