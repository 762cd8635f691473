"""What a block adapter changes in a pass: how masks are embedded and placed, and which tokens its LoRAs act on."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from pdecode.models.protocol import Feed


def gates(feed: Feed, gated: bool) -> tuple[bool, Array | None]:
    """Whether the LoRAs act at all, and on which tokens if not on all. A gated adapter acts on a block's slots."""
    return (feed.slots is not None, feed.slots) if gated else (True, None)


def places(feed: Feed, offsets: Array | None) -> Array:
    """An anchored mask stands one place early, at the position from which the causal model predicts its token."""
    return feed.positions if feed.masked is None or offsets is None else feed.positions - feed.masked


def with_masks(x: Array, feed: Feed, look_up: Callable, blank: Array | None, offsets: Array | None) -> Array:
    """An anchored mask that follows a known token looks like that token, whose successor the model already knows."""
    if feed.masked is None or blank is None:
        return x
    if offsets is not None:
        tokens, gaps = anchors(feed)
        blank = jnp.where(gaps[..., None] == 0, look_up(tokens), blank) + offsets[jnp.minimum(gaps, len(offsets) - 1)]
    return jnp.where(feed.masked[..., None], blank, x)


def anchors(feed: Feed) -> tuple[Array, Array]:
    """[B, T] for each mask, the nearest known token on its left, and the number of masks between the two."""
    assert feed.masked is not None
    distances = feed.positions[:, :, None] - feed.positions[:, None, :]
    left = feed.mask & (distances > 0)
    known, far = left & ~feed.masked[:, None, :], jnp.iinfo(jnp.int32).max
    reach = jnp.where(known, distances, far)
    tokens = jnp.take_along_axis(feed.tokens, reach.argmin(-1), 1, mode="clip")
    if feed.before is not None:
        tokens = jnp.where(known.any(-1), tokens, feed.before)
    return tokens, (left & (distances < reach.min(-1, keepdims=True))).sum(-1)
