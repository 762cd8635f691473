"""Reads prompts into the cache in chunks, so that memory grows with the cache alone."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.models import Cache, ForwardBatch, PagedModel


class Pieces(NamedTuple):
    """What one chunk holds. Each of its B rows packs pieces of R texts, which go on where their cache ends."""

    text: Array  # [B * R, capacity]
    lengths: Array  # [B * R] of each whole text
    counts: Array  # [B * R] its tokens in this chunk


class Chunk(NamedTuple):
    """A chunk after the model has seen it, as a method is shown it."""

    texts: Array  # [B, R, capacity]
    segment_ids: Array  # [B, T] which of its row's texts each token belongs to
    positions: Array  # [B, T]
    remaining: Array  # [B, T] the tokens of its text from this one on
    real: Array  # [B, T] False for padding
    hidden: Array  # [B, T, E]
    states: Array  # [B, T, n, E] after each of the method's `target_layers`

    def read(self, back: int = 0) -> Array:
        """Returns [B, T], the token that stands `back` places before each; -1 before the beginning."""
        return _tokens(self.texts, self.segment_ids, self.positions - back)


def prefill_chunk(
    model: PagedModel, cache: Cache, pieces: Pieces, shape: tuple[int, int, int], layers: Sequence[int]
) -> tuple[Cache, Chunk, Array]:
    """Caches the pieces, for a draft too. Also returns the chunk, and the hidden state [B * R, E] of each last token.

    `shape` is the chunk's rows, its tokens in each, and the multiple to which each piece is padded.
    """
    batch, size, run = shape
    texts, lengths, counts, starts = (x.reshape(batch, -1, *x.shape[1:]) for x in (*pieces, cache.lengths))
    spans = -(-counts // run) * run
    firsts = jnp.cumsum(spans, 1) - spans  # [B, R] where each piece begins
    places = jnp.arange(size, dtype=jnp.int32)
    segment_ids = (places[:, None] >= firsts[:, None, 1:]).sum(-1, dtype=jnp.int32)

    def of_segment(values: Array) -> Array:
        return jnp.take_along_axis(values, segment_ids, 1, mode="clip")

    offsets = places - of_segment(firsts)
    positions, real = of_segment(starts) + offsets, offsets < of_segment(counts)
    mask = (segment_ids[:, :, None] == segment_ids[:, None, :]) & jnp.tri(size, dtype=bool)
    tokens = _tokens(texts, segment_ids, positions)
    forward_batch = ForwardBatch(tokens, positions, mask, segment_ids=segment_ids[:, ::run]).only(real)
    hidden, new_kv, states = model.forward(cache, forward_batch, layers)
    if (draft := model.draft) is not None:
        with jax.named_scope("draft"):
            new_kv += draft.follow(model, cache.of_draft(len(draft.pools)), forward_batch, states)[0]
    last = jnp.take_along_axis(hidden, (firsts + counts - 1)[..., None], 1, mode="clip")
    chunk = Chunk(texts, segment_ids, positions, of_segment(lengths) - positions, real, hidden, states)
    cache = model.commit(cache, new_kv, pieces.counts, offsets, forward_batch.segment_ids)
    return cache, chunk, last.reshape(len(pieces.text), -1)


def _tokens(texts: Array, segment_ids: Array, positions: Array) -> Array:
    at = segment_ids * texts.shape[2] + jnp.clip(positions, 0, texts.shape[2] - 1)
    return jnp.where(positions < 0, -1, jnp.take_along_axis(texts.reshape(len(texts), -1), at, 1, mode="clip"))
