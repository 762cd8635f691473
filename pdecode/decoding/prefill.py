"""Reads prompts into the cache in chunks, so that memory grows with the cache alone."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.models import Cache, ForwardBatch, PagedModel, at_places
from pdecode.models.batch import Output


class Pieces(NamedTuple):
    """What one chunk holds. Each of its B rows has R of the cache's texts, and packs pieces of up to n of them.

    A piece goes on where its text's cache ends.
    """

    rows: Array  # [B, n] which of the R each piece is from, or R for no piece
    counts: Array  # [B, n] its tokens
    lengths: Array  # [B, n] of its whole text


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


class PrefillBatch(NamedTuple):
    """A chunk's tokens, laid out for a pass."""

    batch: ForwardBatch
    pieces: Pieces
    texts: Array  # [B, R, capacity]
    owners: Array  # [B, T] the piece that each token belongs to
    offsets: Array  # [B, T] its place in that piece, or T for padding
    ends: Array  # [B, n] where each piece's last token stands

    @staticmethod
    def of(cache: Cache, text: Array, pieces: Pieces, size: int, run: int) -> "PrefillBatch":
        """Lays out `size` tokens in each row, with each piece padded to a multiple of `run`."""
        texts, cached = (x.reshape(len(pieces.rows), -1, *x.shape[1:]) for x in (text, cache.lengths))
        spans = -(-pieces.counts // run) * run
        firsts = jnp.cumsum(spans, 1) - spans
        places = jnp.arange(size, dtype=jnp.int32)
        owners = (places[:, None] >= firsts[:, None, 1:]).sum(-1, dtype=jnp.int32)
        segment_ids = jnp.minimum(at_places(pieces.rows, owners), texts.shape[1] - 1)
        offsets = places - at_places(firsts, owners)
        positions, real = at_places(cached, segment_ids) + offsets, offsets < at_places(pieces.counts, owners)
        mask = (owners[:, :, None] == owners[:, None, :]) & jnp.tri(size, dtype=bool)
        batch = ForwardBatch(_tokens(texts, segment_ids, positions), positions, mask, segment_ids=segment_ids[:, ::run])
        ends = firsts + pieces.counts - 1
        return PrefillBatch(batch.only(real), pieces, texts, owners, jnp.where(real, offsets, size), ends)

    def commit(self, model: PagedModel, cache: Cache, output: Output) -> tuple[Cache, Chunk, Array]:
        """Caches the pieces, for a draft too. Also returns the chunk, and the state [B * n, E] of each last token."""
        (hidden, new_kv, states), batch, pieces = output, self.batch, self.pieces
        if (draft := model.draft) is not None:
            with jax.named_scope("draft"):
                new_kv += draft.follow(model, cache.of_draft(len(draft.pools)), batch, states)[0]
        is_its_text = pieces.rows[:, None] == jnp.arange(self.texts.shape[1])[:, None]
        counts = jnp.where(is_its_text, pieces.counts[:, None], 0).sum(2, dtype=jnp.int32).ravel()
        cache = model.commit(cache, new_kv, counts, self.offsets, batch.segment_ids)

        rows, lengths = at_places((pieces.rows, pieces.lengths), self.owners)
        rows, real = jnp.minimum(rows, self.texts.shape[1] - 1), self.offsets < self.offsets.shape[1]
        chunk = Chunk(self.texts, rows, batch.positions, lengths - batch.positions, real, hidden, states)
        return cache, chunk, lax.collapse(at_places(hidden, self.ends), 0, 2)

    def run(self, model: PagedModel, cache: Cache, layers: Sequence[int]) -> tuple[Cache, Chunk, Array]:
        """Gives the chunk a pass of its own, and commits it."""
        return self.commit(model, cache, model.forward(cache, self.batch, layers))


def _tokens(texts: Array, segment_ids: Array, positions: Array) -> Array:
    at = segment_ids * texts.shape[2] + jnp.clip(positions, 0, texts.shape[2] - 1)
    return jnp.where(positions < 0, -1, jnp.take_along_axis(texts.reshape(len(texts), -1), at, 1, mode="clip"))
