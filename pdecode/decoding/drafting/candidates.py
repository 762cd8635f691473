"""Turns a draft's logits into a few tokens for each node, and the chance that the verifier picks each."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.drafting.successors import pooled
from pdecode.decoding.state import Rows
from pdecode.models import Guess
from pdecode.sampling import ranking

# Rounded from a maximum-likelihood fit with a draft model and a small EAGLE-3, on other prompts than the benchmark's.
_SHARPNESS = 1.1  # multiplies the draft's logits
_UNLISTED = 10.0  # what the tokens that are no candidate weigh together, as a multiple of the last candidate
_DOUBT = 0.01  # the weight of the draft being wholly wrong
_AGREED = 0.8  # how much a free guess, at a chance of 1, adds to the draft's weight for the same token
_ALONE = 10.0  # how much its odds weigh by themselves: this, times the cube of how often the draft is wrong

_BEFORE_CUTS = 64  # the likeliest tokens, among which top-k and top-p are looked for


class Candidates(NamedTuple):
    tokens: Array  # [..., n]
    chances: Array  # [..., n]


def ranked(guess: Guess, vocabulary: Array | None, rows: Rows, depths: Array, count: int) -> Candidates:
    """Returns the best candidates [B, T, count] after the nodes at `depths` [B, T].

    A sampled token is the best of the logits plus noise that is known in advance. With the same noise, a draft that
    had the target's logits would always be right, at any temperature.
    """
    logits, draw = lax.collapse(guess.logits, 0, 2), rows.draw().ahead(depths, None)
    sampler, size = draw.sampler, logits.shape[1]
    ids = jnp.arange(size, dtype=jnp.int32) if vocabulary is None else vocabulary

    def sampled() -> tuple[Array, Array]:
        scaled = (logits - logits.max(-1, keepdims=True)) / sampler.divisor
        top = ranking.top_k(scaled, min(_BEFORE_CUTS, size), rows.backend)[0]
        counted = (sampler.top_k > 0) & (sampler.top_k <= _BEFORE_CUTS)
        floor = draw.floor(top, jnp.where(counted, 0, jnp.exp(scaled).sum(-1) - jnp.exp(top).sum(-1)))
        luck = sampler.divisor * draw.noise(jnp.broadcast_to(ids, logits.shape))
        return best(jnp.where(scaled >= floor, logits + luck, -jnp.inf))

    def best(scores: Array) -> tuple[Array, Array]:
        scores, at = ranking.top_k(scores, min(count, size), rows.backend)
        return scores, at if vocabulary is None else vocabulary[at]

    scores, tokens = lax.cond(sampler.random.any(), sampled, lambda: best(logits))
    scores = jnp.where(tokens < rows.vocab, draw.adjust(scores, tokens), -jnp.inf)
    weights = jnp.nan_to_num(jnp.exp(_SHARPNESS * (scores - scores.max(-1, keepdims=True))))
    chances = weights / jnp.maximum(weights.sum(-1, keepdims=True) + _UNLISTED * weights.min(-1, keepdims=True), 1)
    tokens, chances = (x.reshape(*depths.shape, -1) for x in (tokens, chances))
    return Candidates(tokens, chances if guess.trust is None else chances * jnp.nan_to_num(guess.trust)[..., None])


def blended(
    drafted: Candidates, free: Candidates | None, asked: Array, boldness: Array, agreement: float
) -> Candidates:
    """Blends one row's candidates [T, n]: the draft's, at the nodes where it was `asked` [T], and recycling's `free`
    ones.

    The favourite's odds are multiplied by exp(`boldness`). Below 0 only its lead shrinks, so it stays the favourite.
    """
    tokens, weights = drafted.tokens, jnp.where(asked[:, None], drafted.chances, 0)
    unlisted = jnp.maximum(1 - weights.sum(-1, keepdims=True), 0) + _DOUBT
    if free is not None:
        agreed = jnp.where(tokens[:, :, None] == free.tokens[:, None], free.chances[:, None], 0).sum(-1)
        left = jnp.maximum(1 - free.chances.sum(-1, keepdims=True), 1e-3)
        alone = unlisted / left * jnp.where(asked[:, None], min(_ALONE * (1 - agreement) ** 3, 1), 1) * free.chances
        tokens = jnp.concatenate([tokens, free.tokens], -1)
        weights = pooled(tokens, jnp.concatenate([weights * (1 + _AGREED * agreed), alone], -1))
    favourite, factor = weights == weights.max(-1, keepdims=True), jnp.exp(boldness)
    runner_up = jnp.where(favourite, 0, weights).max(-1, keepdims=True)
    weights = jnp.where(favourite, weights * factor + runner_up * jnp.maximum(1 - factor, 0), weights)
    return Candidates(tokens, weights / (weights.sum(-1, keepdims=True) + unlisted))
