"""What a block adapter changes in a pass: how masks are embedded and placed, and which tokens its LoRAs act on."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from pdecode.models.batch import ForwardBatch
from pdecode.ops import ForwardContext


def gated(context: ForwardContext, batch: ForwardBatch) -> ForwardContext:
    """Returns the context under a gated adapter, whose LoRAs act only on a block's slots."""
    return context.replace(uses_lora=batch.slots is not None, lora_mask=batch.slots)


def places(batch: ForwardBatch, offsets: Array | None) -> Array:
    """An anchored mask stands one place early, at the position from which the causal model predicts its token."""
    return batch.positions if batch.masked is None or offsets is None else batch.positions - batch.masked


def with_masks(x: Array, batch: ForwardBatch, look_up: Callable, blank: Array | None, offsets: Array | None) -> Array:
    """An anchored mask that follows a known token looks like that token, whose successor the model already knows."""
    if batch.masked is None or blank is None:
        return x
    if offsets is not None:
        tokens, gaps = anchors(batch)
        blank = jnp.where(gaps[..., None] == 0, look_up(tokens), blank) + offsets[jnp.minimum(gaps, len(offsets) - 1)]
    return jnp.where(batch.masked[..., None], blank, x)


def anchors(batch: ForwardBatch) -> tuple[Array, Array]:
    """Returns a mask's nearest known token to its left, and the number of masks between the two. Both are [B, T]."""
    assert batch.masked is not None
    distances = batch.positions[:, :, None] - batch.positions[:, None, :]
    left = batch.mask & (distances > 0)
    known, far = left & ~batch.masked[:, None, :], jnp.iinfo(jnp.int32).max
    reach = jnp.where(known, distances, far)
    tokens = jnp.take_along_axis(batch.tokens, reach.argmin(-1), 1, mode="clip")
    if batch.before is not None:
        tokens = jnp.where(known.any(-1), tokens, batch.before)
    return tokens, (left & (distances < reach.min(-1, keepdims=True))).sum(-1)
