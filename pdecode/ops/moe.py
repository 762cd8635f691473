"""The products of a mixture of experts (MoE), once each token has chosen its experts.

Every implementation takes one shard's part: tokens `x` [N, E], their experts `ids` [N, k] with -1 for those that
another shard holds, their routing weights [N, k], and the stacked gate, up and down matrices. It returns [N, E].
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import samples
from pallas_kernels.launch import power_of_two
from pallas_kernels.linear import TILES, Gating, Weights, reference
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.context import ForwardContext
from pdecode.ops.matmul import across_shards, summed
from pdecode.ops.operation import Operation
from pdecode.ops.quantization import describe
from pdecode.ops.trial import Trial

_TRIED_EXPERTS, _TRIED_SIZE = 8, 2048  # A trial has so many experts, whose inner size is at most this.
_TRIED_TOKENS = 2, 16, 128  # Each chooses two.


def _trial(backend: Backend, dtype: str, choices: int, matrices: Sequence[Weights], count: int) -> Trial:
    """It has fewer experts than the model, with about as many tokens for each."""
    tokens = next((n for n in _TRIED_TOKENS if choices / count <= 2 * n / _TRIED_EXPERTS), _TRIED_TOKENS[-1])
    width, inner = matrices[0].width, min(matrices[2].width, _TRIED_SIZE)

    def sample() -> tuple[Any, ...]:
        sizes = zip(matrices, (inner, inner, width), (width, width, inner))
        own = [samples.matrix_like(i, x, _TRIED_EXPERTS * outs, ins) for i, (x, outs, ins) in enumerate(sizes)]
        ids = lax.top_k(samples.inputs(tokens, _TRIED_EXPERTS, "float32"), 2)[1].at[0, 0].set(-1)
        return samples.inputs(tokens, width, dtype)[None], ids[None], jnp.full((1, tokens, 2), inner**-0.5), own

    def run(backend: Backend, *operands: Any) -> Array:
        return moe(ForwardContext(dtype, backend, None), *operands, Gating())  # type: ignore[call-arg]

    title = f"experts of {inner} by {width} in {describe(matrices[0])}, for {tokens} tokens in {dtype}"
    return Trial(title, run, sample, 1e-3 if dtype == "float32" else 2e-2)


# A kernel is judged by the arithmetic's type, the number of choices in a shard's pass, and the matrices.
MOE = Operation(_trial, "experts")


def moe(
    context: ForwardContext, x: Array, ids: Array, routing_weights: Array, matrices: list[Weights], gating: Gating
) -> Array:
    """Returns [B, T, E] in float32, for `x` [B, T, E] and each token's choices [B, T, k]. An id of -1 is no choice."""
    backend, mesh = context.backend, sharding.mesh_of(matrices[0].values)
    count = len(matrices[-1].values) // x.shape[-1]
    axis = None if sharding.is_foreign(mesh) else sharding.axis_for(mesh, "model", count)

    def on_shards(kernel: Callable) -> Callable:
        def merged(x: Array, ids: Array, routing_weights: Array, matrices: list[Weights]) -> Array:
            held = len(matrices[-1].values) // x.shape[-1]
            ids -= lax.axis_index(axis) * held if axis else 0
            operands = x, jnp.where((ids >= 0) & (ids < held), ids, -1), routing_weights
            result = kernel(*(y.reshape(-1, y.shape[-1]) for y in operands), matrices, gating).reshape(x.shape)
            return across_shards(result, axis, backend) if axis else result

        rows = sharding.row_spec(mesh, x.shape)
        return sharding.per_shard(merged, mesh, (rows, rows, rows, sharding.P(axis)), rows)

    choices = sharding.share(mesh, "data", len(x)) * math.prod(ids.shape[1:])
    plain = on_shards(functools.partial(_reference, count, backend.device.free_width))
    run = MOE.select(backend, mesh, plain, on_shards, context.dtype, choices, matrices, count=count)
    return run(x.astype(context.dtype), ids, routing_weights, matrices)


def _reference(
    count: int, free: int, x: Array, ids: Array, weights: Array, matrices: Sequence[Weights], gating: Gating
) -> Array:
    """`lax.ragged_dot` would be shorter, but for CPUs and GPUs XLA then multiplies every row by every expert."""
    stacks = _stacks(matrices, x)
    if ids.size <= count:
        return _weighted(_one_by_one(x, ids, stacks, gating), weights, ids >= 0)
    return _in_rounds(x, ids, weights, stacks, gating, min(max(2 * ids.size // count, free), len(x)))


def in_tiles(
    product: Callable,
    in_order: bool,
    count: int,
    x: Array,
    ids: Array,
    weights: Array,
    matrices: Sequence[Weights],
    gating: Gating,
) -> Array:
    """Deals the tokens out to tiles, each for one expert, and multiplies them with a kernel's `product`.

    While few choices can meet in one expert, each gets a tile of its own, unless the tiles must be `in_order`.
    """
    (gate, up, down), tile = _stacks(matrices, x), min(max(power_of_two(2 * ids.size // count), TILES[0]), TILES[-1])
    if 2 * ids.size <= count and not in_order:
        experts, places = ids.ravel(), tile * jnp.arange(ids.size).reshape(ids.shape)
        rows = jnp.repeat(x, ids.shape[1] * tile, 0)
    else:
        held = len(gate.values)
        ranks, sizes = _ranks(ids, held)
        tiles, ends = (ids.size + min(held, ids.size) * (tile - 1)) // tile, jnp.cumsum(-(-sizes // tile))
        experts = (jnp.arange(tiles)[:, None] >= ends).sum(1, dtype=jnp.int32)
        places = jnp.where(ids < 0, tiles * tile, jnp.append(0, ends)[ids] * tile + ranks)
        experts, rows = jnp.where(experts < held, experts, -1), _placed(x, places, tiles * tile)
    [[hidden]] = product(rows, [gate, up], experts, gating)
    [[results]] = product(hidden, [down], experts)
    return _weighted(jnp.take(results, places, 0, mode="clip"), weights, ids >= 0)


def _stacks(matrices: Sequence[Weights], x: Array) -> list[Weights]:
    held = len(matrices[-1].values) // x.shape[1]
    return [jax.tree.map(lambda y: y.reshape(held, -1, *y.shape[1:]), matrix) for matrix in matrices]


def _ranks(ids: Array, held: int) -> tuple[Array, Array]:
    """Returns each choice's place among those of its expert, or -1, and how many choices each expert has."""
    picks = ids.reshape(-1, 1) == jnp.arange(held)
    counts = jnp.cumsum(picks, 0)
    return ((picks * counts).sum(1) - 1).reshape(ids.shape), counts[-1]


def _placed(x: Array, places: Array, rows: int) -> Array:
    """Returns so many rows, with each token in its `places` [N, k]."""
    return x[jnp.zeros(rows, jnp.int32).at[places].set(lax.broadcasted_iota(jnp.int32, places.shape, 0), mode="drop")]


def _one_by_one(x: Array, ids: Array, stacks: Sequence[Weights], gating: Gating) -> Array:
    """Returns [N, k, E]. Each product is a reduction, into which XLA fuses the gathering of its expert."""

    def product(x: Array, stack: Weights) -> Array:
        chosen = jax.tree.map(lambda y: y.at[jnp.maximum(ids, 0)].get(mode="promise_in_bounds"), stack)
        return reference.finished(reference.as_a_reduction(x, reference.widened(chosen, x)), chosen)

    return _gated(x[:, None], stacks, gating, product)


def _in_rounds(x: Array, ids: Array, weights: Array, stacks: Sequence[Weights], gating: Gating, room: int) -> Array:
    """In a round, every expert takes `room` of its tokens. Later rounds run only if some expert has more."""
    held = len(stacks[0].values)
    ranks = _ranks(ids, held)[0]

    def product(x: Array, stack: Weights) -> Array:
        if stack.scale is None:
            return jax.vmap(reference.whole_product)(x, stack)
        # Narrow weights are widened for a few experts at a time.
        most = min(reference.MOST_WIDENED // (stack.outs * stack.width * x.dtype.itemsize), held // 2)
        at_once = max(n for n in range(1, max(most, 1) + 1) if held % n == 0)
        return lax.map(jax.checkpoint(lambda own: reference.whole_product(*own)), (x, stack), batch_size=at_once)

    def one(first: Array | int) -> Array:
        now = (ranks >= first) & (ranks < first + room)
        places = jnp.where(now, ids * room + ranks - first, held * room)
        taken = _placed(x, places, held * room).reshape(held, room, -1)
        results = _gated(taken, stacks, gating, product).reshape(held * room, -1)
        return _weighted(jnp.take(results, places, 0, mode="clip"), weights, now)

    def add(turn: Array, total: Array) -> Array:
        return lax.cond(ranks.max() >= turn * room, lambda: total + one(turn * room), lambda: total)

    rounds = -(-len(x) // room)
    return one(0) if rounds == 1 else lax.fori_loop(0, rounds, add, jnp.zeros(x.shape, jnp.float32))


def _gated(x: Array, stacks: Sequence[Weights], gating: Gating, product: Callable[[Array, Weights], Array]) -> Array:
    gate, up, down = stacks
    return product(gating.apply(product(x, gate), product(x, up)).astype(x.dtype), down)


def _weighted(results: Array, weights: Array, used: Array) -> Array:
    return summed(jnp.where(used[..., None], results * weights[..., None], 0).swapaxes(0, 1))
