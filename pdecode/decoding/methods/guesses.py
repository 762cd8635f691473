"""The tokens that may follow a node of recycling's tree, and the chance of each. Everything here is for one row."""

import jax.numpy as jnp
from jax import Array

from pdecode.decoding.methods.successors import ORDERS, Successors, pooled
from pdecode.decoding.state import Rows
from pdecode.sampling import noise

# Rounded from a maximum-likelihood fit to SmolLM2-135M's answers, on other prompts than the benchmark's.
_MATCH_TRUST = (0.0, 0.01, 0.05, 0.2, 0.3, 0.35, 0.4, 0.6, 0.85)  # by the length of the suffix that matches
_TABLE_TRUST = (0.07, 0.09, 0.2)  # by order; each takes this share of what longer contexts leave
_FLATTENING = 0.72
_SEEN_ODDS = 6.0  # for a token that is already in the text
_UNLISTED = 0.58  # the weight of all the tokens that are no candidate

_UNLISTED_NOISE = 3.0  # what the noise typically does for the best of those

SUFFIX = len(_MATCH_TRUST) - 1  # the tokens that a node's guesses depend on


def match_lengths(row: Rows, suffix: Array) -> Array:
    """[capacity] how many tokens up to each position of the text equal the last ones of `suffix` [SUFFIX]."""
    capacity = len(row.text)
    text = jnp.pad(row.text, (SUFFIX, 0), constant_values=-2)
    equal, lengths = jnp.arange(capacity) < row.lengths - 1, jnp.zeros_like(row.text)  # the last has no follower
    for back in range(SUFFIX):
        equal &= text[SUFFIX - back :][:capacity] == suffix[-1 - back]
        lengths += equal
    return lengths


def longest_match(matches: Array) -> tuple[Array, Array]:
    """Its length and its position; of equal ones, the latest."""
    return jnp.divmod((matches * len(matches) + jnp.arange(len(matches))).max(), len(matches))


def guesses(row: Rows, tables: Successors, suffix: Array, depth: Array) -> tuple[Array, Array]:
    """Tokens and chances [n] after a node whose path ends in `suffix`. A repeated token has its chance only once."""
    tokens, chances, left = [], [], jnp.float32(1)
    matches, followers = match_lengths(row, suffix), jnp.roll(row.text, -1)
    for _ in range(2):  # the longest, latest match, then the best one that goes on differently
        length, at = longest_match(matches)
        trust = jnp.array(_MATCH_TRUST)[length]
        tokens.append(followers[at][None])
        chances.append((left * trust)[None])
        matches, left = jnp.where(followers == followers[at], 0, matches), left * (1 - trust)
    successors, probabilities = tables.lookup(suffix[: -ORDERS - 1 : -1])
    for order in reversed(range(ORDERS)):
        trust = _TABLE_TRUST[order] * probabilities[order].any()
        tokens.append(successors[order])
        chances.append(left * trust * probabilities[order])
        left *= 1 - trust
    children = jnp.concatenate(tokens)
    chance = pooled(children, jnp.concatenate(chances)) ** _FLATTENING
    chance *= jnp.where(row.seen[children] > 0, _SEEN_ODDS, 1)

    # The sampling noise is known in advance, so it can favour the candidates that it will favour in the verifier.
    strength = jnp.minimum(row.sampler.temperature, 1)
    chance *= jnp.exp(strength * noise.gumbel(row.sampler.keys, row.produced + depth, children))
    return children, chance / (chance.sum() + left * _UNLISTED * _UNLISTED_NOISE**strength)
