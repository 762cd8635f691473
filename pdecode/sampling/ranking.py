"""Searches over the vocabulary that never sort it, and never move it between devices.

XLA's `argmax` and `top_k` look at one element at a time on a CPU, while its plain maximum is vectorised. So these
find the best blocks by their maxima and look closely only inside those. Where the vocabulary is split over devices,
each searches its own part, and only what it found is exchanged.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pdecode import sharding
from pdecode.ops import Backend, topk

_INFINITY = 0x7F800000  # as the bits of a float32
_WIDE_DIGIT = 4  # bits of a cut-off that one wide step settles


def shards_of(values: Array) -> int:
    """Into how many parts a last axis of this size is split."""
    mesh = sharding.mesh_of(values)
    split = not sharding.is_foreign(mesh) and sharding.axis_for(mesh, "model", values.shape[-1])
    return sharding.axis_size(mesh, "model") if split else 1


def kept_split(values: Array) -> Array:
    """Pins `values` [B, ..., V] to their shards. XLA loses track of those in a branch, and would gather them."""
    return values if shards_of(values) == 1 else sharding.constrain_by_token(values, sharding.mesh_of(values))


def on_shards(function: Callable, values: Array, *others: Array, stays_split: bool = False) -> Any:
    """Runs `function` on each part of the last axis of `values` [B, ..., V]. `others` and results have its row axis."""
    if shards_of(values) == 1:
        return function(values, *others)
    mesh = sharding.mesh_of(values)
    split = sharding.row_spec(mesh, values.shape, "model")
    rows = sharding.P(split[0])
    in_specs = (split, *[rows] * len(others))
    return sharding.per_shard(function, mesh, in_specs, split if stays_split else rows)(values, *others)


def take(values: Array, ids: Array) -> Array:
    """Returns [B, ..., n], the `values` [B, ..., V] at `ids`.

    To fetch one from another device, XLA would gather them all.
    """

    def from_its_shard(part: Array, ids: Array) -> Array:
        ids -= lax.axis_index("model") * part.shape[-1]
        found = jnp.take_along_axis(part, ids, -1, mode="clip")
        return lax.psum(jnp.where((ids >= 0) & (ids < part.shape[-1]), found, 0), "model")

    if shards_of(values) == 1:
        return jnp.take_along_axis(values, ids, -1, mode="clip")
    return on_shards(from_its_shard, values, ids)


def argmax(values: Array) -> Array:
    """Returns the argmax along the last axis of [B, ..., V]. Of equal values it takes the first."""
    if _is_a_split_tree(values):
        return sharding.on_own_nodes(lambda own, *_: _argmax(own), sharding.mesh_of(values), values)
    if shards_of(values) == 1:
        return _argmax(values)
    best, ids = _of_all_shards(lambda part: (part.max(-1, keepdims=True), _argmax(part)[..., None]), values)
    return jnp.take_along_axis(ids, best.argmax(-1)[..., None], -1, mode="clip")[..., 0]


def top_k(values: Array, k: int, backend: Backend | None = None, wanted: Array | None = None) -> tuple[Array, Array]:
    """Returns the k largest values along the last axis of [B, ..., V], and their indices. Any, where not `wanted`."""
    if _is_a_split_tree(values):
        return sharding.on_own_nodes(lambda own, *_: topk.top_k(own, k), sharding.mesh_of(values), values)
    if shards_of(values) == 1:
        return topk.top_k(values, k, backend, wanted)
    best, ids = _of_all_shards(lambda part: topk.top_k(part, min(k, part.shape[-1])), values)
    top, at = lax.top_k(best, k)
    return top, jnp.take_along_axis(ids, at, -1, mode="clip")


def _is_a_split_tree(values: Array) -> bool:
    return values.ndim == 3 and values.shape[1] > 1 and sharding.tree_shards(sharding.mesh_of(values)) > 1


def _of_all_shards(search: Callable[[Array], tuple[Array, Array]], values: Array) -> tuple[Array, Array]:
    """Returns the values and indices [..., n] that `search` finds in each shard, side by side.

    They travel as one message.
    """

    def exchange(part: Array) -> tuple[Array, Array]:
        best, at = search(part)
        found = jnp.stack([lax.bitcast_convert_type(best, jnp.int32), at + lax.axis_index("model") * part.shape[-1]])
        best, ids = lax.all_gather(found, "model", axis=part.ndim, tiled=True)
        return lax.bitcast_convert_type(best, jnp.float32), ids

    return on_shards(exchange, values.astype(jnp.float32))


def _argmax(values: Array) -> Array:
    if values.shape[-1] <= 4 * topk.BLOCK:
        return values.argmax(-1).astype(jnp.int32)
    blocks = topk.rows_in_blocks(values)
    best = blocks.max(-1).argmax(-1)
    inside = jnp.take_along_axis(blocks, best[:, None, None], 1, mode="clip")[:, 0].argmax(-1)
    return (best * topk.BLOCK + inside).astype(jnp.int32).reshape(values.shape[:-1])


def peak_and_sum(values: Array) -> tuple[Array, Array]:
    """Returns both [B] for `values` [B, V].

    They go by the same blocks as `argmax` and `top_k`, so that a GPU's compiler has one launch read the values for all.
    """
    if shards_of(values) > 1 or values.shape[-1] % topk.BLOCK:
        return values.max(-1), values.sum(-1)
    blocks = topk.rows_in_blocks(values)
    maxima, sums = lax.optimization_barrier((blocks.max(-1), blocks.sum(-1)))  # XLA would merge the two steps.
    return maxima.max(-1), sums.sum(-1)


def cutoff(values: Array, weigh: Callable[[], tuple[Any, Array]], wanted: Array, wide: bool) -> Array:
    """Returns [B, 1], the highest level such that the `values` [B, n] at or above it weigh at least a target.

    `weigh` gives the weights and the targets [B]. Values are at most 0. The level is -inf where they weigh too little,
    and for rows that are not `wanted`. The bits of the float are settled from the top: one in each step or, if `wide`,
    four. So nothing is sorted, and it costs nothing if no row is wanted.
    """
    bits = _WIDE_DIGIT if wide else 1
    steps = -(-31 // bits)
    unknown = jnp.full(len(values), _INFINITY, jnp.uint32)

    def level_at(depth: Array) -> Array:
        return -lax.bitcast_convert_type(jnp.minimum(depth, _INFINITY), jnp.float32)

    def search() -> Array:
        weights, target = weigh()

        def add_digit(step: Array, known: Array) -> Array:
            shift = ((steps - 1 - step) * bits).astype(jnp.uint32)
            lowest = level_at(known[:, None] + (jnp.arange(1, 2**bits, dtype=jnp.uint32) << shift) - 1)  # by digit
            reached = jnp.where(values[:, None] >= lowest[..., None], jnp.atleast_2d(weights)[:, None], 0.0).sum(-1)
            return known + ((~(reached >= target[:, None])).sum(-1, dtype=jnp.uint32) << shift)

        return jnp.where(wanted, lax.fori_loop(0, steps, add_digit, jnp.zeros_like(unknown)), unknown)

    return level_at(lax.cond(wanted.any(), search, lambda: unknown))[:, None]


def compact(chosen: Array, slots: int) -> tuple[Array, Array]:
    """Returns the first `slots` indices [B, slots] where `chosen` [B, n] holds, in order, and how many there are in
    all.
    """

    def after_earlier_shards(part: Array) -> tuple[Array, Array]:
        shard, counts = lax.axis_index("model"), lax.all_gather(part.sum(-1, keepdims=True, dtype=jnp.int32), "model")
        ranks = jnp.arange(slots) - (jnp.cumsum(counts, 0) - counts)[shard]
        ids = _locate(part, jnp.maximum(ranks, 0))[0] + shard * part.shape[1]
        return lax.psum(jnp.where((ranks >= 0) & (ranks < counts[shard]), ids, 0), "model"), counts.sum(0)[:, 0]

    if shards_of(chosen) > 1:
        return on_shards(after_earlier_shards, chosen)
    return _locate(chosen, jnp.broadcast_to(jnp.arange(slots), (len(chosen), slots)))


def _locate(chosen: Array, rank: Array) -> tuple[Array, Array]:
    """The index of the chosen entry with each `rank` [B, slots], and how many are chosen."""
    bits = jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32)
    words = jnp.where(topk.in_blocks(chosen, 32, False), bits, 0).sum(-1)
    sizes = lax.population_count(words).astype(jnp.int32)
    ends = jnp.cumsum(sizes, -1)

    # Two binary searches: for the word that holds each rank, then for the bit.
    word = jnp.zeros_like(rank)
    for step in reversed(range(words.shape[1].bit_length())):
        passed = jnp.take_along_axis(ends, word + (2**step - 1), 1, mode="clip") <= rank
        word += passed * 2**step
    rank -= jnp.take_along_axis(ends - sizes, word, 1, mode="clip")
    pattern, bit = jnp.take_along_axis(words, word, 1, mode="clip"), jnp.zeros(rank.shape, jnp.uint32)
    for step in (16, 8, 4, 2, 1):
        before = lax.population_count(pattern & ((jnp.uint32(1) << (bit + step)) - 1)).astype(jnp.int32)
        bit += jnp.where(before <= rank, jnp.uint32(step), jnp.uint32(0))
    return jnp.minimum(word * 32 + bit.astype(jnp.int32), chosen.shape[1] - 1), ends[:, -1]
