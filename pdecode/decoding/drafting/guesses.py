"""The tokens that may follow a node of recycling's tree, and the chance of each. Everything here is for one row."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pdecode.decoding.drafting.successors import ORDERS, Successors, pooled
from pdecode.decoding.state import Rows
from pdecode.sampling import noise
from pdecode.sampling.history import fold_text

# Rounded from a maximum-likelihood fit to SmolLM2-135M's answers, on other prompts than the benchmark's.
# The longest context's weight is set above its fit of 3.1, so that a text that was seen before is followed deep.
# Each source adds to a token's odds against all those that are no candidate.
_MATCH_TRUST = (0.0, 0.11, 0.8, 1.8, 2.0, 2.5, 7.0, 10.0, 16.0)  # by the length of the suffix that matches
_SECOND_MATCH_SHARE = 0.35
_TABLE_TRUST = (0.5, 2.4, 5.0)  # by order
_HINT_TRUST = 0.07
_SEEN, _TWICE = 2.2, 0.3  # for a token that is in the text, and for a hint that names the newest one again

_UNLISTED_NOISE = 3.0  # what the noise typically does for the best token that is no candidate

SUFFIX = len(_MATCH_TRUST) - 1  # the tokens that a node's guesses depend on
# It takes each row's suffix [B, SUFFIX] and its depth in the tree [B], and returns tokens and chances [B, n].
Guesser = Callable[[Array, Array], tuple[Array, Array]]


class Hints(NamedTuple):
    """What the model expected after the drafts that the newest token displaced. It often holds after that one too."""

    tokens: Array  # [n]
    weights: Array  # [n]
    drafts: Array | None = None  # [depths, c] a block's tokens for each depth, the favourite first; -1 for none
    odds: Array | None = None  # [depths, c] with the sampling noise counted in; 0 at the last depth
    grid: Array | None = None  # the trajectories of a `window`


class Match(NamedTuple):
    """An earlier place in the text that ends as a suffix does."""

    length: Array
    position: Array  # of its last token
    follower: Array


def best_matches(row: Rows, suffix: Array) -> tuple[Match, Match]:
    """Returns the longest match of the end of `suffix` [SUFFIX], and the longest that another token follows.

    Of equal ones it takes the latest. A match is ranked by one number, its length times the capacity plus its position.
    """
    capacity = len(row.text)

    def follower(rank: Array) -> Array:
        return row.text.at[rank % capacity + 1].get(mode="clip")

    def best_two(ranks: Array, followers: Array) -> Array:
        return jnp.stack([best := ranks.max(), jnp.where(followers == follower(best), 0, ranks).max()])

    def search(found: Array, positions: Array, fresh: Array) -> Array:
        around = positions[0] + jnp.arange(-SUFFIX, len(positions) + 1)
        text = jnp.where(around < 0, -2, row.text.at[around].get(mode="clip", wrap_negative_indices=False))
        equal, lengths = fresh, jnp.zeros_like(positions)
        for back in range(SUFFIX):
            equal &= text[SUFFIX - back :][: len(positions)] == suffix[-1 - back]
            lengths += equal
        own = best_two(lengths * capacity + positions, text[SUFFIX + 1 :])
        return own if len(positions) == capacity else best_two(both := jnp.append(found, own), follower(both))

    # The last token has no follower.
    ranks = fold_text(search, jnp.zeros(2, jnp.int32), row.lengths - 1, capacity, row.wide)
    first, second = (Match(*jnp.divmod(rank, capacity), follower(rank)) for rank in ranks)
    return first, second


def guesses(
    row: Rows, tables: Successors, suffix: Array, depth: Array, hints: Hints | None = None
) -> tuple[Array, Array]:
    """Returns tokens and chances [n] after a node whose path ends in `suffix`.

    A repeated token has its chance only once.
    """
    successors, found = tables.lookup(suffix[: -ORDERS - 1 : -1])
    # After a longer context, favourites hold better.
    found = jnp.where(jnp.arange(ORDERS)[:, None] > 0, found**2, found)
    tokens, weights = [successors.ravel()], [(jnp.array(_TABLE_TRUST)[:, None] * found).ravel()]
    if hints is not None:
        tokens.append(hints.tokens)
        weights.append(_HINT_TRUST * hints.weights * (depth == 0) * jnp.where(hints.tokens == suffix[-1], _TWICE, 1))
    for match, share in zip(best_matches(row, suffix), (1, _SECOND_MATCH_SHARE)):
        tokens.append(match.follower[None])
        weights.append(share * jnp.array(_MATCH_TRUST)[match.length][None])
    children = jnp.concatenate(tokens)
    odds = jnp.concatenate(weights) * jnp.where(row.may_contain(children), _SEEN, 1)

    # The sampling noise is known in advance, so it can favour the candidates that it will favour in the verifier.
    strength = jnp.minimum(row.sampler.temperature, 1)
    odds *= jnp.exp(strength * noise.gumbel(row.sampler.keys, row.produced + depth, children))
    if hints is not None and hints.drafts is not None and hints.odds is not None:
        children = jnp.append(children, jnp.maximum(hints.drafts.at[depth].get(mode="clip"), 0))
        odds = jnp.append(odds, hints.odds.at[depth].get(mode="clip"))
    odds = pooled(children, odds)
    return children, odds / (odds.sum() + _UNLISTED_NOISE**strength)
