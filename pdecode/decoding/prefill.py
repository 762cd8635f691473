"""Reads prompts into the cache in chunks, so that memory grows with the cache alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.state import Rows
from pdecode.models import Cache, Feed, Transformer, forward

Reader = Callable[[Any, Array, Array, Array], Any]


def prefill(model: Transformer, cache: Cache, rows: Rows, read: Reader, notes: Any) -> tuple[Cache, Array, Any]:
    """Caches each running row's text from where its cache ends. Returns the cache and the last hidden states [B, E].

    Each chunk also updates `notes = read(notes, starts, counts, hidden)`.
    """
    batch, capacity = rows.text.shape
    size = min(model.device.chunk_size(batch), capacity)

    def missing(cache: Cache) -> Array:
        return jnp.where(rows.running, rows.lengths - cache.position, 0)

    def add_chunk(carry: tuple[Cache, Array, Any]) -> tuple[Cache, Array, Any]:
        cache, last, notes = carry
        starts, counts = cache.position, jnp.minimum(missing(cache), size)
        feed = Feed.chain(rows.read(starts, size), starts)
        hidden, fresh = forward(
            model, cache, feed._replace(mask=feed.mask & (jnp.arange(size) < counts[:, None, None]))
        )
        newest = jnp.take_along_axis(hidden, counts[:, None, None] - 1, 1, mode="clip")[:, 0]
        last = jnp.where(counts[:, None] > 0, newest, last)
        return cache.append(fresh, counts, model.mesh), last, read(notes, starts, counts, hidden)

    last = jnp.zeros((batch, model.config.width), model.dtype)
    with jax.named_scope("prefill"):
        return lax.while_loop(lambda carry: (missing(carry[0]) > 0).any(), add_chunk, (cache, last, notes))
