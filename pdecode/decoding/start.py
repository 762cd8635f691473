"""Starts a batch with no host: it deals out its own pages, and prefills each prompt once for all its samples."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode import sharding
from pdecode.decoding.device_masks import DeviceMasks
from pdecode.decoding.loop import Decoder, Shape, bucket
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.prefill import Pieces, PrefillBatch
from pdecode.decoding.state import Prompts, Rows, State
from pdecode.head import DenseHead
from pdecode.models import Cache, PagedModel


class Layout(NamedTuple):
    shape: Shape
    samples: int  # adjacent rows that share a prompt's pages
    prompt_pages: tuple[int, ...]  # of each pool, for each prompt
    own_pages: tuple[int, ...]  # for each row besides

    @staticmethod
    def fitting(decoder: Decoder, rows: int, samples: int, prompt: int, limit: int) -> "Layout":
        shape = Shape.fitting(decoder.method, prompt, limit)
        cache_layout, mesh = decoder.cache_layout, decoder.model.mesh
        # Pages are shared only within a shard, so a prompt whose samples span several is prefilled on each.
        shards = sharding.row_shards(mesh, rows)
        samples = next(n for n in range(samples, 0, -1) if samples % n == 0 and rows // shards % n == 0)
        if samples == 1 or not decoder.method.causal:
            return Layout(shape, 1, cache_layout.held(shape.text), (0,) * len(cache_layout.pools))
        own = min(bucket(limit) + cache_layout.page_size, shape.text)
        return Layout(shape, samples, cache_layout.held(bucket(prompt)), cache_layout.held(own))

    def pages(self, decoder: Decoder, rows: int) -> tuple[int, ...]:
        """Returns the number of pages that each pool has on each shard."""
        rows //= sharding.row_shards(decoder.model.mesh, rows)
        return tuple(rows // self.samples * a + rows * b for a, b in zip(self.prompt_pages, self.own_pages))


def begin(decoder: Decoder, prompts: Prompts, memory: Any, masks: DeviceMasks | None, layout: Layout) -> State:
    model, samples, batch = decoder.model, layout.samples, len(prompts.text)
    cache, hidden = _empty(decoder, layout, batch)
    rows = sharding.constrain_rows(Rows.start(model, prompts, layout.shape.outputs), model.mesh)
    memory = sharding.replicate(memory, model.mesh)
    if decoder.method.causal:
        lengths = jnp.where(rows.running, rows.lengths, 0).reshape(-1, samples).max(1)
        with jax.named_scope("prefill"):
            cache, hidden, memory = _prefill(decoder, rows.text[::samples], lengths, (cache, hidden, memory))
    if samples > 1:
        cache = cache.forked(samples, layout.prompt_pages, layout.own_pages, model.mesh)
    allowed = None if masks is None else masks.allowed(masks.states[:, None], model.config.vocab_size)[:, 0]
    started, scratch = decoder.enter(rows, jnp.repeat(hidden, samples, 0), allowed)
    if masks is not None:
        masks, started = masks.after(rows, started)
    return decoder.sharded(State(cache, started, scratch, memory, masks))


def final_states(model: PagedModel, text: Array, lengths: Array) -> Array:
    """Returns [B, E], the state of each text's last token. It reads in chunks, so memory grows with the cache alone."""
    decoder, (batch, width) = Decoder(model, DenseHead(), Autoregressive()), text.shape
    layout = Layout.fitting(decoder, batch, 1, width, 0)
    cache, hidden = _empty(decoder, layout, batch)
    return _prefill(decoder, text, lengths, (cache, hidden, decoder.method.new_memory(model)))[1]


def _empty(decoder: Decoder, layout: Layout, batch: int) -> tuple[Cache, Array]:
    """Returns a cache with a row for each prompt, and room for their last states."""
    model, prompts = decoder.model, batch // layout.samples
    cache = decoder.empty_cache(layout.pages(decoder, batch), sharding.row_shards(model.mesh, batch))
    cache = cache.with_own_pages(prompts, layout.shape.text, layout.prompt_pages).sharded(model.mesh)
    return cache, jnp.zeros((prompts, model.config.hidden_size), model.dtype)


def _prefill(
    decoder: Decoder, text: Array, lengths: Array, carry: tuple[Cache, Array, Any]
) -> tuple[Cache, Array, Any]:
    model, (batch, capacity) = decoder.model, text.shape
    size = min(model.device.chunk_size(batch), capacity)

    def add_chunk(carry: tuple[Cache, Array, Any]) -> tuple[Cache, Array, Any]:
        cache, hidden, memory = carry
        counts = jnp.minimum(lengths - cache.lengths, size)[:, None]
        packed = PrefillBatch.of(cache, text, Pieces(0 * counts, counts, lengths[:, None]), size, size)
        cache, chunk, last = packed.run(model, cache, decoder.method.layers_shown(model))
        return cache, jnp.where(counts > 0, last, hidden), decoder.follow(memory, chunk)

    return lax.while_loop(lambda carry: (carry[0].lengths < lengths).any(), add_chunk, carry)
