"""Tables of what the model predicted after the last one, two and three tokens. Their size is fixed: 6.8 MB."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.sampling import noise, ranking

ORDERS = 3
SUCCESSORS = 8
_SLOTS = 2**16
_ID_BITS = 20  # an entry is a token id under an 11-bit probability, so that racing writes cannot tear the two apart
_LEVELS = 2**11 - 1
_SHARPNESS = 1.5  # the model's own choice is its favourite more often than the probabilities say
_NEW_SHARE = (0.2, 0.4, 0.6)  # of an entry that a new prediction replaces; short contexts are better averaged


class Successors(struct.PyTreeNode):
    tags: Array  # [ORDERS * slots] the hash of the context that holds each slot
    entries: Array  # [ORDERS * slots, SUCCESSORS]

    @staticmethod
    def empty() -> "Successors":
        return Successors(jnp.zeros(ORDERS * _SLOTS, jnp.uint32), jnp.zeros((ORDERS * _SLOTS, SUCCESSORS), jnp.int32))

    def lookup(self, contexts: Array) -> tuple[Array, Array]:
        """Tokens and probabilities [..., ORDERS, SUCCESSORS] after `contexts` [..., ORDERS], newest token first."""
        slots, tags = _address(contexts)
        entries = jnp.where((self.tags[slots] == tags)[..., None], self.entries[slots], 0)
        return entries & (2**_ID_BITS - 1), (entries >> _ID_BITS) / _LEVELS

    def learn(self, contexts: Array, predictions: tuple[Array, Array], valid: Array) -> "Successors":
        """Takes in what `likeliest` found after each of the `valid` contexts."""
        logits, tokens = predictions
        old_tokens, old = self.lookup(contexts)
        share = jnp.where(old.any(-1), jnp.array(_NEW_SHARE), 1)[..., None]
        new = share * jnp.nan_to_num(jax.nn.softmax(_SHARPNESS * logits))[..., None, :]
        tokens = jnp.concatenate([jnp.broadcast_to(tokens[..., None, :], new.shape), old_tokens], -1)
        chances, at = lax.top_k(pooled(tokens, jnp.concatenate([new, (1 - share) * old], -1)), SUCCESSORS)
        levels = jnp.minimum(jnp.ceil(chances * _LEVELS), _LEVELS).astype(jnp.int32)
        entries = levels << _ID_BITS | jnp.take_along_axis(tokens, at, -1, mode="clip") % 2**_ID_BITS
        slots, tags = _address(contexts)
        slots = jnp.where(valid[..., None], slots, len(self.tags))
        return Successors(self.tags.at[slots].set(tags, mode="drop"), self.entries.at[slots].set(entries, mode="drop"))


def likeliest(estimates: Array) -> tuple[Array, Array]:
    """The best few of logits [..., V], and their tokens."""
    logits, tokens = ranking.top_k(estimates, min(SUCCESSORS, estimates.shape[-1]))
    return logits, tokens


def pooled(tokens: Array, weights: Array) -> Array:
    """Moves all of a token's weight, along the last axis, to its first occurrence."""
    same = tokens[..., :, None] == tokens[..., None, :]
    repeated = (same & jnp.tri(tokens.shape[-1], k=-1, dtype=bool)).any(-1)
    return jnp.where(repeated, 0, jnp.where(same, weights[..., None, :], 0).sum(-1))


def _address(contexts: Array) -> tuple[Array, Array]:
    hashes = [noise.mix(contexts[..., 0].astype(jnp.uint32) + 2)]
    for order in range(1, ORDERS):
        hashes.append(noise.mix(hashes[-1] + contexts[..., order].astype(jnp.uint32)))
    tags = jnp.stack(hashes, -1)
    index = tags.at[..., 0].set(contexts[..., 0].astype(jnp.uint32)) % _SLOTS  # single tokens need not collide
    return index.astype(jnp.int32) + _SLOTS * jnp.arange(ORDERS), tags
