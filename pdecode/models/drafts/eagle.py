"""EAGLE-3 (arXiv 2503.01840): one causal layer that reads a token beside the state that came before it.

For committed text, that state is a fusion of the target's layers. For a draft, it is what this layer made of the
draft's parent. The entry that pairs the state at i with the token at i + 1 is cached under that token, so it depends on
no later one. Place 0 then holds nothing, and is kept out of sight. The fused states are cached too, in a second pool:
a text can go on from any shared page, and its next entry needs the last of them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.models.batch import ForwardBatch, at_places
from pdecode.models.cache import Cache, CacheSpec, NewKV, PoolSpec, after_reading
from pdecode.models.drafts.protocol import Guess
from pdecode.models.drafts.reader import Reader
from pdecode.models.layers.attention import Attention
from pdecode.models.layers.decoder import after_mlp, pools_of
from pdecode.models.transformer import Transformer
from pdecode.ops import ForwardContext, Residual, Stream

_ENDLESS = 2**24  # a window that no text outgrows


class Eagle(Reader):
    normed_residual: bool = struct.field(pytree_node=False, default=False)  # the residual stream starts after the norm
    normed_feedback: bool = struct.field(pytree_node=False, default=False)  # a child is given the output after the norm
    depth: int = struct.field(pytree_node=False, default=8)

    guess_cost = 1.0

    @property
    def pools(self) -> tuple[PoolSpec, ...]:
        states = CacheSpec(1, self.config.hidden_size // 2, self.config.windows[0])
        return *pools_of(self.layers), PoolSpec(states, 1)

    @property
    def mixer(self) -> Attention:
        return self.layers[0].mixer.replace(window=self.config.windows[0] or _ENDLESS)

    def entries(
        self, target: Transformer, context: ForwardContext, forward_batch: ForwardBatch, before: Array
    ) -> NewKV:
        """Returns [B, T, K, D] for tokens that each come after a state in `before`."""
        x = self._pair(target, context, forward_batch.tokens, before)[0]
        return self.mixer.keys_values(context, x, forward_batch.positions - 1)

    def step(
        self, target: Transformer, context: ForwardContext, metadata: Any, tokens: Array, before: Array
    ) -> tuple[Guess, NewKV]:
        """Runs the layer on tokens that each come after a state in `before`."""
        (pair, x), layer = self._pair(target, context, tokens, before), self.layers[0]
        mixed, new_kv = self.mixer(context, pair, metadata, jnp.int32(0))
        residual = Residual(context, Stream(context.by_rows(x + mixed)), layer.mlp_norm, None, 1.0)
        x = after_mlp(layer.mlp, residual)[0].total
        normed = context.normed(self.final_norm, x)
        return Guess(self.logits(target, context, normed), carried=normed if self.normed_feedback else x), new_kv

    def follow(self, target: Transformer, cache: Cache, forward_batch: ForwardBatch, states: Array) -> tuple[Any, None]:
        context = target.context(forward_batch)
        fused, (batch, tokens) = self.fuse(context, states), forward_batch.tokens.shape
        given = forward_batch.segment_ids
        segment_ids = jnp.zeros((batch, 1), jnp.int32) if given is None else given
        by_row = cache.lengths, self._newest_state(target, cache)
        by_text = jax.tree.map(lambda x: x.reshape(batch, -1, *x.shape[1:]), by_row)
        starts, cached = at_places(by_text, jnp.repeat(segment_ids, tokens // segment_ids.shape[1], 1))
        before = jnp.where((forward_batch.positions == starts)[..., None], cached, jnp.roll(fused, 1, 1))
        halves = NewKV(*jnp.split(after_reading(fused[:, :, None], jnp.nan_to_num(before)), 2, -1))
        return jax.tree.map(lambda x: x[None], (self.entries(target, context, forward_batch, before), halves)), None

    def open(self, target: Transformer, cache: Cache, root: ForwardBatch, output: None) -> tuple[Guess, Array]:
        before = self._newest_state(target, cache)[:, None].astype(jnp.float32)
        return self.guess(target, cache, root, before, before), before

    def guess(self, target: Transformer, cache: Cache, tree: ForwardBatch, inherited: Any, opened: Array) -> Guess:
        """`opened` is the target's state before the root."""
        context, mixer = target.context(tree), self.mixer
        # Attention takes a token to stand at least a window from the start, so that its window never holds place 0.
        forward_batch = tree._replace(positions=jnp.maximum(tree.positions, mixer.window or 0))
        metadata = mixer.prepare(context, forward_batch, tree.positions - 1, cache.pools[0], cache.lengths)
        before = jnp.concatenate([opened, inherited[:, 1:]], 1)
        return self.step(target, context, metadata, tree.tokens, before)[0]

    def _newest_state(self, target: Transformer, cache: Cache) -> Array:
        return jnp.concatenate(cache.pools[1].newest(cache.lengths, target.dtype, target.mesh), -1)[0, :, 0]

    def _pair(self, target: Transformer, context: ForwardContext, tokens: Array, before: Array) -> tuple[Array, Array]:
        """Returns what attention reads, and the residual stream."""
        before = before.astype(jnp.float32)
        token = context.normed(self.layers[0].mixer_norm, self.embed(target, tokens))
        state = context.normed(self.state_norm, before)
        return jnp.concatenate([token, state], -1), state if self.normed_residual else before
