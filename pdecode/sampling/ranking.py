"""Searches over the vocabulary that never sort it.

XLA's `argmax` and `top_k` look at one element at a time on a CPU, while its plain maximum is vectorised. So these
find the best blocks by their maxima and look closely only inside those.
"""

import jax.numpy as jnp
from jax import Array, lax

_BLOCK = 128


def in_blocks(values: Array, size: int, fill: float = -jnp.inf) -> Array:
    """[..., n] as [..., blocks, size]."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % size)]
    return jnp.pad(values, padding, constant_values=fill).reshape(*values.shape[:-1], -1, size)


def argmax(values: Array) -> Array:
    """Along the last axis; of equal values, the first."""
    if values.shape[-1] <= 4 * _BLOCK:
        return values.argmax(-1).astype(jnp.int32)
    blocks = in_blocks(values, _BLOCK)
    best = blocks.max(-1).argmax(-1)
    inside = jnp.take_along_axis(blocks, best[..., None, None], -2, mode="clip")[..., 0, :].argmax(-1)
    return (best * _BLOCK + inside).astype(jnp.int32)


def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """The k largest values along the last axis, and their indices."""
    if values.shape[-1] <= 2 * k * _BLOCK:
        return lax.top_k(values, k)
    blocks = in_blocks(values, _BLOCK)
    best = lax.top_k(blocks.max(-1), k)[1]
    top, at = lax.top_k(jnp.take_along_axis(blocks, best[..., None], -2, mode="clip").reshape(*best.shape[:-1], -1), k)
    return top, jnp.take_along_axis(best, at // _BLOCK, -1, mode="clip") * _BLOCK + at % _BLOCK


def cutoff(values: Array, weights: Array | float, target: Array, wanted: Array) -> Array:
    """[B, 1] the highest level such that the `values` [B, n] at or above it weigh at least `target` [B].

    Values are at most 0. The level is -inf where they weigh too little, and for rows that are not `wanted`. It is
    found by bisecting the bits of the float, which costs nothing if no row is wanted.
    """
    depths = lax.bitcast_convert_type(jnp.abs(values), jnp.int32)
    infinite = jnp.full(len(values), 0x7F800000, jnp.int32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(depths <= middle[:, None], weights, 0.0).sum(-1) >= target
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

    depth = lax.fori_loop(0, 31 * wanted.any(), halve, (jnp.zeros_like(infinite), infinite))[1]
    return -lax.bitcast_convert_type(jnp.where(wanted, depth, infinite), jnp.float32)[:, None]


def compact(chosen: Array, slots: int) -> tuple[Array, Array]:
    """The first `slots` indices [B, slots] where `chosen` [B, n] holds, in order, and how many there are in all."""
    bits = jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32)
    words = jnp.where(in_blocks(chosen, 32, False), bits, 0).sum(-1)
    sizes = lax.population_count(words).astype(jnp.int32)
    ends = jnp.cumsum(sizes, -1)
    rank = jnp.broadcast_to(jnp.arange(slots), (len(chosen), slots))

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
