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

_product = functools.partial(jnp.matmul, precision="highest")


class Tokens(NamedTuple):
    """In N blocks of T. Each of K key heads serves G value heads. Padding has zeros throughout."""

    queries: Array  # [N, B, K, 1, T, D]
    keys: Array  # [N, B, K, 1, T, D]
    values: Array  # [N, B, K, G, T, D']
    strengths: Array  # [N, B, K, G, T, 1] b
    decays: Array  # [N, B, K, G, T, 1] g


def run(tokens: Tokens, lineage: Array, start: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
    """The results and the updates u, both shaped like the values. `lineage` is [N, B, T, T].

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
    """`run` for one block, in which a token that is not finite spoils only itself and its descendants.

    The products would carry a NaN to every token, since a weight of zero does not silence it. So a rejected draft
    would fail its request.
    """
    broken = ~jnp.isfinite(sum(x.sum(-1, keepdims=True) for x in tokens))
    spoiled = (lineage[:, :, None, None] & broken.mT).any(-1, keepdims=True)
    results, updates = run(jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), tokens), lineage, start)
    return jnp.where(spoiled, jnp.nan, results), jnp.where(spoiled, jnp.nan, updates)


def _inverse(lower: Array, depths: Array) -> Array:
    """Of I + L, by halves of the depths [..., T, 1]: so the tokens may stand in any order."""
    size, apart = lower.shape[-1], depths ^ depths.mT
    inverse = jnp.eye(size) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _product(_product(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return inverse
