"""Rules for which masked slots of a block to reveal in one pass. Each reveals at least one."""

import jax
import jax.numpy as jnp
from jax import Array


def certainty(logits: Array) -> tuple[Array, Array]:
    """Returns the entropy in nats and the top probability of each distribution."""
    logprobs = jax.nn.log_softmax(logits)
    probabilities = jnp.exp(logprobs)
    return -jnp.where(probabilities > 0, probabilities * logprobs, 0).sum(-1), probabilities.max(-1)


def ranks(doubt: Array, masked: Array) -> Array:
    """Returns [B, k], each masked slot's place by rising `doubt`, earlier slots first among equals."""
    doubt = jnp.where(masked, jnp.nan_to_num(doubt), jnp.inf)
    mine, other = doubt[:, :, None], doubt[:, None, :]
    return ((other < mine) | ((other == mine) & jnp.tri(doubt.shape[1], k=-1, dtype=bool))).sum(-1)


def entropy_bounded(entropy: Array, masked: Array, gamma: Array | float) -> Array:
    """Returns the most slots, by rising entropy, with sum(H) - max(H) <= gamma (arXiv 2505.24857)."""
    rank = ranks(entropy, masked)
    spent = jnp.where(rank[:, None, :] < rank[:, :, None], entropy[:, None, :], 0).sum(-1)
    return masked & (spent <= gamma)


def entropy_bounded_run(entropy: Array, masked: Array, gamma: Array | float) -> Array:
    """Returns the longest run from the first mask with sum(H) - H(first) <= gamma, which implies the bound above."""
    first = _first(masked)
    return first | (masked & (jnp.where(masked & ~first, entropy, 0).cumsum(1) <= gamma))


def confident(top: Array, masked: Array, threshold: Array | float) -> Array:
    """Returns every slot whose top probability reaches the threshold, and always the best (arXiv 2505.22618)."""
    return masked & ((top >= threshold) | (ranks(-top, masked) == 0))


def confident_run(top: Array, masked: Array, threshold: Array | float) -> Array:
    """Returns the masks before the first whose top probability is under the threshold, and always the first mask."""
    return _first(masked) | (masked & ((masked & (top < threshold)).cumsum(1) == 0))


def _first(masked: Array) -> Array:
    return masked & (masked.cumsum(1) == 1)


def scheduled(top: Array, masked: Array, steps_left: Array) -> Array:
    """Returns an even share of the masked slots for each of the steps left [B], the most confident first."""
    share = -(-masked.sum(1) // jnp.maximum(steps_left, 1))
    return masked & (ranks(-top, masked) < share[:, None])
