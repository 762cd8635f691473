"""Tables of what the model predicted after the last one, two and three tokens. Their size is fixed: 6.8 MB."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.models import sharding
from pdecode.sampling import noise, ranking

ORDERS = 3
SUCCESSORS = 8
_SLOTS = 2**16
_ID_BITS = 20  # an entry is a token id under an 11-bit probability
_LEVELS = 2**11 - 1
_SHARPNESS = 1.5  # the model's own choice is its favourite more often than the probabilities say
_NEW_SHARE = (0.2, 0.4, 0.6)  # of an entry that a new prediction replaces; short contexts are better averaged
_FEW_WRITES = 256  # comparing all pairs of so many costs less than clearing an array as long as the tables


class Successors(struct.PyTreeNode):
    tags: Array  # [ORDERS * slots] the hash of the context that holds each slot
    entries: Array  # [ORDERS * slots * SUCCESSORS] flat, since a TPU would pad so short a last axis sixteenfold

    @staticmethod
    def empty() -> "Successors":
        return Successors(jnp.zeros(ORDERS * _SLOTS, jnp.uint32), jnp.zeros(ORDERS * _SLOTS * SUCCESSORS, jnp.int32))

    def lookup(self, contexts: Array) -> tuple[Array, Array]:
        """Tokens and probabilities [..., ORDERS, SUCCESSORS] after `contexts` [..., ORDERS], newest token first."""
        slots, tags = _address(contexts)
        entries = jnp.where((self.tags[slots] == tags)[..., None], self.entries[_places(slots)], 0)
        return entries & (2**_ID_BITS - 1), (entries >> _ID_BITS) / _LEVELS

    def learn(self, contexts: Array, predictions: tuple[Array, Array], valid: Array) -> "Successors":
        """Takes in what `likeliest` found after each of the `valid` contexts. Of those that share a slot, the last."""
        logits, tokens = predictions
        old_tokens, old = self.lookup(contexts)
        share = jnp.where(old.any(-1), jnp.array(_NEW_SHARE), 1)[..., None]
        new = share * jnp.nan_to_num(jax.nn.softmax(_SHARPNESS * logits))[..., None, :]
        tokens = jnp.concatenate([jnp.broadcast_to(tokens[..., None, :], new.shape), old_tokens], -1)
        chances, at = lax.top_k(pooled(tokens, jnp.concatenate([new, (1 - share) * old], -1)), SUCCESSORS)
        levels = jnp.minimum(jnp.ceil(chances * _LEVELS), _LEVELS).astype(jnp.int32)
        entries = levels << _ID_BITS | jnp.take_along_axis(tokens, at, -1, mode="clip") % 2**_ID_BITS
        # Every device keeps the whole tables, so it needs every row's writes.
        slots, tags, entries, valid = sharding.replicate(
            (*_address(contexts), entries, valid), sharding.mesh_of(logits)
        )
        slots = _last_writers(slots, valid[..., None], len(self.tags))
        entries = self.entries.at[_places(slots)].set(entries, mode="drop")
        return Successors(self.tags.at[slots].set(tags, mode="drop"), entries)


def likeliest(estimates: Array) -> tuple[Array, Array]:
    """The best few of logits [..., V], and their tokens."""
    logits, tokens = ranking.top_k(estimates, min(SUCCESSORS, estimates.shape[-1]))
    return logits, tokens


def pooled(tokens: Array, weights: Array) -> Array:
    """Moves all of a token's weight, along the last axis, to its first occurrence."""
    same = tokens[..., :, None] == tokens[..., None, :]
    repeated = (same & jnp.tri(tokens.shape[-1], k=-1, dtype=bool)).any(-1)
    return jnp.where(repeated, 0, jnp.where(same, weights[..., None, :], 0).sum(-1))


def _places(slots: Array) -> Array:
    return slots[..., None] * SUCCESSORS + jnp.arange(SUCCESSORS)


def _last_writers(slots: Array, valid: Array, size: int) -> Array:
    """`slots`, with `size` for all but the last valid one of each value: an accelerator's writes to one place race."""
    slots, turns = jnp.where(valid, slots, size), jnp.arange(slots.size).reshape(slots.shape)
    if slots.size <= _FEW_WRITES:
        return jnp.where(jnp.where(slots[..., None] == slots.ravel(), turns.ravel(), 0).max(-1) == turns, slots, size)
    last = jnp.zeros(size, turns.dtype).at[slots].max(turns, mode="drop")
    return jnp.where(last.at[slots].get(mode="clip") == turns, slots, size)


def _address(contexts: Array) -> tuple[Array, Array]:
    hashes = [noise.mix(contexts[..., 0].astype(jnp.uint32) + 2)]
    for order in range(1, ORDERS):
        hashes.append(noise.mix(hashes[-1] + contexts[..., order].astype(jnp.uint32)))
    tags = jnp.stack(hashes, -1)
    index = tags.at[..., 0].set(contexts[..., 0].astype(jnp.uint32)) % _SLOTS  # single tokens need not collide
    return index.astype(jnp.int32) + _SLOTS * jnp.arange(ORDERS), tags
