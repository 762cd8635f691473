"""The gated delta rule (arXiv 2412.06464) for all the tokens of a tree, or of a block of text, at once.

Token by token, a matrix S becomes e^g S, then u = b (v - S'k) is found, S gains k u', and the result is S'q. Let G be
the sum of g down to a token, and D_ij = exp(G_i - G_j) where j is i or its ancestor. From the first matrix S0,

    (I + L) U = b (V - e^G K S0)      with L = b D * K K' off the diagonal
    O = e^G Q S0 + (D * Q K') U
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode.ops.operation import Operation

# Its kernels take a pool's matrices, each token's text with each text's page and length, the layer, `Tokens` as
# [B, T, K, G or 1, n], and the mask. They return what `in_blocks` does.
DELTA_RULE = Operation(varying="recurrent layers")
# Its kernels take those matrices and texts, the keys, updates and decays of a pass, and each token's offset with each
# text's count. They return the matrices after the tokens that are kept.
DELTA_COMMIT = Operation()

_product = functools.partial(jnp.matmul, precision="highest")


class Tokens(NamedTuple):
    """The inputs, in N blocks of T tokens. Each of K key heads serves G value heads. Padding has zeros throughout."""

    queries: Array  # [N, B, K, 1, T, D]
    keys: Array  # [N, B, K, 1, T, D]
    values: Array  # [N, B, K, G, T, D']
    strengths: Array  # [N, B, K, G, T, 1] b
    decays: Array  # [N, B, K, G, T, 1] g


def in_blocks(tokens: Tokens, real: Array, lineage: Array, segment_ids: Array, first: Array | None) -> list[Array]:
    """Returns the results and the updates of a pass, both [B, T, K, G, D'].

    Args:
        tokens: Arrays [B, T, K, G or 1, n], which are cut into blocks here.
        real: [B, T] is False for padding.
        lineage: [N, B, n, n] says which tokens of its block each token descends from.
        segment_ids: [N, B] says which of its row's texts each block belongs to.
        first: [texts, K, G, D, D'] holds the cached matrices, or is None without a cache.
    """
    (blocks, batch, size, _), count = lineage.shape, real.shape[1]

    def cut(x: Array) -> Array:
        x = pad_to(jnp.where(real[..., None, None, None], x, 0), 1, size)
        return x.reshape(batch, blocks, size, *x.shape[2:]).transpose(1, 0, 3, 4, 2, 5)

    def start(block: Array, left: Array) -> Array:
        if first is None:
            return left
        by_text, at = first.reshape(batch, -1, *left.shape[1:]), segment_ids[block].reshape(-1, *[1] * left.ndim)
        own = first if len(first) == batch else jnp.take_along_axis(by_text, at, 1, mode="clip")[:, 0]
        opens = (block == 0) | (segment_ids[block] != segment_ids[block - 1])
        return own if blocks == 1 else jnp.where(opens[:, None, None, None, None], own, left)

    results = (run_isolating if blocks == 1 and size > 1 else run)(jax.tree.map(cut, tokens), lineage, start)
    return [x.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, *tokens.values.shape[2:])[:, :count] for x in results]


def run(tokens: Tokens, lineage: Array, start: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
    """Returns the results and the updates u, both shaped like the values. `lineage` is [N, B, T, T].

    `start(block, left)` gives a block's first matrices [B, K, G, D, D'], from what the block before has `left`. That
    means something only if the one before was a chain.
    """
    lineage, (queries, keys, values, strengths, decays) = lineage[:, :, None, None], tokens
    totals = jnp.where(lineage, decays.mT, 0).sum(-1, keepdims=True)
    between = jnp.exp(jnp.where(lineage, totals - totals.mT, -jnp.inf))
    both = jnp.concatenate([keys, queries], -2)
    of_keys, of_queries = jnp.split(_product(both, keys.mT), 2, -2)
    inverse = _inverse(strengths * between * of_keys, lineage.sum(-1, keepdims=True) - 1)

    def block(
        left: Array, parts: tuple[Array, Tokens, Array, Array, Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        index, own, both, totals, inverse, weights = parts
        matrices, whole = start(index, left), own.decays.sum(-2, keepdims=True)
        both = jnp.repeat(both, matrices.shape[2], 2)  # or the matrices would have to be transposed
        known, recalled = (x * jnp.exp(totals) for x in jnp.split(_product(both, matrices), 2, -2))
        updates = _product(inverse, own.strengths * (own.values - known))
        left = matrices * jnp.exp(whole) + _product(own.keys.mT, updates * jnp.exp(whole - totals))
        return left, (recalled + _product(weights, updates), updates)

    parts = jnp.arange(len(keys)), tokens, both, totals, inverse, between * of_queries
    nothing = jnp.zeros((*values.shape[1:4], keys.shape[-1], values.shape[-1]))
    if len(keys) > 1:
        return lax.scan(block, nothing, parts)[1]
    return jax.tree.map(lambda x: x[None], block(nothing, jax.tree.map(lambda x: x[0], parts))[1])


def run_isolating(tokens: Tokens, lineage: Array, start: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
    """Runs one block, in which a token that is not finite spoils only itself and its descendants.

    The products would carry a NaN to every token, since a weight of zero does not silence it. So a rejected draft
    would fail its request.
    """
    broken = ~jnp.isfinite(sum(x.sum(-1, keepdims=True) for x in tokens))
    spoiled = (lineage[:, :, None, None] & broken.mT).any(-1, keepdims=True)
    results, updates = run(jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), tokens), lineage, start)
    return jnp.where(spoiled, jnp.nan, results), jnp.where(spoiled, jnp.nan, updates)


def _inverse(lower: Array, depths: Array) -> Array:
    """Inverts I + L by halves of the depths [..., T, 1], so that the tokens may stand in any order."""
    size, apart = lower.shape[-1], depths ^ depths.mT
    inverse = jnp.eye(size) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _product(_product(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return inverse
