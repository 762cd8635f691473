"""Tables of what the model predicted after the last one, two and three tokens. Their size is fixed: 7.1 MB."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode import sharding
from pdecode.decoding.tree import Verdict
from pdecode.sampling import noise, ranking

ORDERS = 3
SUCCESSORS = 8
SLOTS = 2**16
_ID_BITS = 20  # an entry is a token id under an 11-bit weight
_WEIGHT_LEVELS = 2**11 - 1
_SHARPNESS = 1.5  # the model's own choice is its favourite more often than the probabilities say
_NEW_SHARE = (0.2, 0.4, 0.6)  # of an entry that a new prediction replaces; short contexts are better averaged
_FEW_WRITES = 256  # comparing all pairs of so many costs less than clearing an array as long as the tables


class Successors(struct.PyTreeNode):
    """Each slot holds the hash of its context, and then its entries."""

    words: Array  # [ORDERS * SLOTS * (1 + SUCCESSORS)] flat, since a TPU would pad so short a last axis sixteenfold

    @staticmethod
    def empty(xp: Any = jnp) -> "Successors":
        return Successors(xp.zeros(ORDERS * SLOTS * (1 + SUCCESSORS), jnp.int32))

    def lookup(self, contexts: Array) -> tuple[Array, Array]:
        """Returns the tokens after `contexts` [..., ORDERS], and `weight_of` their chances, both [..., ORDERS,
        SUCCESSORS].

        A context has its newest token first. The chances add up to less than 1 while it has been seen seldom.
        """
        slots, tags = address(contexts)
        words = self.words[_places(slots)]
        entries = jnp.where(words[..., :1] == tags[..., None], words[..., 1:], 0)
        return entries & (2**_ID_BITS - 1), (entries >> _ID_BITS) / _WEIGHT_LEVELS

    def learn(self, contexts: Array, predictions: tuple[Array, Array], valid: Array) -> "Successors":
        """Takes in what `likeliest` found after each of the `valid` contexts. Of those that share a slot, the last."""
        probabilities, tokens = predictions
        old_tokens, old = self.lookup(contexts)
        share = jnp.array(_NEW_SHARE)[:, None]
        new = share * probabilities[..., None, :]
        tokens = jnp.concatenate([jnp.broadcast_to(tokens[..., None, :], new.shape), old_tokens], -1)
        chances, at = lax.top_k(pooled(tokens, jnp.concatenate([new, (1 - share) * old**3], -1)), SUCCESSORS)
        slots, tags = address(contexts)
        words = packed(tags, jnp.take_along_axis(tokens, at, -1, mode="clip"), chances)
        # Every device keeps the whole tables, so it needs every row's writes.
        slots, words, valid = sharding.replicate((slots, words, valid), sharding.mesh_of(probabilities))
        slots = _last_writers(slots, valid[..., None], ORDERS * SLOTS)
        return self.replace(words=self.words.at[_places(slots)].set(words, mode="drop"))


def likeliest(verdict: Verdict) -> tuple[Array, Array]:
    """Returns the chances of the best few tokens after each node, and those tokens."""
    estimates, rows = verdict.estimates, verdict.before
    logits, tokens = ranking.top_k(estimates, min(SUCCESSORS, estimates.shape[-1]), rows.backend, real_nodes(verdict))
    return chances_of(logits), tokens


def real_nodes(verdict: Verdict) -> Array:
    """Returns [B, T], the nodes that hold a token and have logits."""
    real = verdict.before.running[:, None] & (verdict.tree.tokens >= 0)
    return real if verdict.forced is None else real & (verdict.forced < 0)


def chances_of(logits: Array) -> Array:
    return jnp.nan_to_num(jax.nn.softmax(_SHARPNESS * logits))


def weight_of(chances: Array) -> Array:
    """Flattens chances into weights.

    What held after one text says little about the next, so the runners-up count for much.
    """
    return chances ** (1 / 3)


def packed(tags: Array, tokens: Array, chances: Array) -> Array:
    levels = jnp.minimum(jnp.round(weight_of(chances) * _WEIGHT_LEVELS), _WEIGHT_LEVELS).astype(jnp.int32)
    return jnp.concatenate([tags[..., None], levels << _ID_BITS | tokens % 2**_ID_BITS], -1)


def pooled(tokens: Array, weights: Array) -> Array:
    """Moves all of a token's weight, along the last axis, to its first occurrence."""
    same = tokens[..., :, None] == tokens[..., None, :]
    repeated = (same & jnp.tri(tokens.shape[-1], k=-1, dtype=bool)).any(-1)
    return jnp.where(repeated, 0, jnp.where(same, weights[..., None, :], 0).sum(-1))


def _places(slots: Array) -> Array:
    return slots[..., None] * (1 + SUCCESSORS) + jnp.arange(1 + SUCCESSORS)


def _last_writers(slots: Array, valid: Array, size: int) -> Array:
    """Returns `slots`, with `size` for all but the last valid one of each value: an accelerator's writes to one place
    race.
    """
    slots, turns = jnp.where(valid, slots, size), jnp.arange(slots.size).reshape(slots.shape)
    if slots.size <= _FEW_WRITES:
        return jnp.where(jnp.where(slots[..., None] == slots.ravel(), turns.ravel(), 0).max(-1) == turns, slots, size)
    last = jnp.zeros(size, turns.dtype).at[slots].max(turns, mode="drop")
    return jnp.where(last.at[slots].get(mode="clip") == turns, slots, size)


def address(contexts: Array) -> tuple[Array, Array]:
    hashes = [noise.mix(contexts[..., 0].astype(jnp.uint32) + 2)]
    for order in range(1, ORDERS):
        hashes.append(noise.mix(hashes[-1] + contexts[..., order].astype(jnp.uint32)))
    tags = jnp.stack(hashes, -1)
    index = tags.at[..., 0].set(contexts[..., 0].astype(jnp.uint32)) % SLOTS  # single tokens need not collide
    return index.astype(jnp.int32) + SLOTS * jnp.arange(ORDERS), tags.astype(jnp.int32)
