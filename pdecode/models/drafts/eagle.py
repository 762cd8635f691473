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

from pdecode.models import sharding
from pdecode.models.arithmetic import Arithmetic
from pdecode.models.attention import Attention
from pdecode.models.cache import Cache
from pdecode.models.drafts.reader import Reader
from pdecode.models.layer import feed_forward
from pdecode.models.paged import after_reading
from pdecode.models.paging import PoolShape, StateShape
from pdecode.models.pool import KeysValues
from pdecode.models.protocol import Feed, Guess, at_places
from pdecode.models.transformer import Transformer

_ENDLESS = 2**24  # a window that no text outgrows


class Eagle(Reader):
    normed_residual: bool = struct.field(pytree_node=False, default=False)  # the residual stream starts after the norm
    normed_feedback: bool = struct.field(pytree_node=False, default=False)  # a child is given the output after the norm
    depth: int = struct.field(pytree_node=False, default=8)

    guess_cost = 1.0

    @property
    def pools(self) -> tuple[PoolShape | StateShape, ...]:
        return *self.config.pools, PoolShape(1, 1, self.config.width // 2, self.config.windows[0])

    @property
    def mixer(self) -> Attention:
        return Attention(self.config.windows[0] or _ENDLESS, self.config.ropes[0])

    def entries(self, target: Transformer, arithmetic: Arithmetic, feed: Feed, before: Array) -> KeysValues:
        """[B, T, K, D] for tokens that each come after a state in `before`."""
        x = self._pair(target, arithmetic, feed.tokens, before)[0]
        return self.mixer.keys_values(arithmetic, self.layers[0], x, feed.positions - 1)

    def step(
        self, target: Transformer, arithmetic: Arithmetic, mixer: Attention, prepared: Any, tokens: Array, before: Array
    ) -> tuple[Guess, KeysValues]:
        """The layer, on tokens that each come after a state in `before`."""
        pair, x = self._pair(target, arithmetic, tokens, before)
        mixed, fresh = mixer.mix(arithmetic, self.layers[0], pair, prepared, jnp.int32(0))
        x = sharding.constrain_rows(x + mixed, arithmetic.mesh)
        x = sharding.constrain_rows(x + feed_forward(arithmetic, self.layers[0], x), arithmetic.mesh)
        normed = arithmetic.normed(self.final_norm, x)
        logits = self.logits(target, arithmetic, normed)
        return Guess(logits, carried=normed if self.normed_feedback else x), fresh

    def follow(self, target: Transformer, cache: Cache, feed: Feed, states: Array) -> tuple[Any, None]:
        arithmetic = Arithmetic.of(target, self.config, feed)
        fused, (batch, tokens) = self.fuse(arithmetic, states), feed.tokens.shape
        owners = jnp.zeros((batch, 1), jnp.int32) if feed.owners is None else feed.owners
        by_text = jax.tree.map(
            lambda x: x.reshape(batch, -1, *x.shape[1:]), (cache.lengths, self._newest_state(target, cache))
        )
        starts, cached = at_places(by_text, jnp.repeat(owners, tokens // owners.shape[1], 1))
        before = jnp.where((feed.positions == starts)[..., None], cached, jnp.roll(fused, 1, 1))
        halves = KeysValues(*jnp.split(after_reading(fused[:, :, None], jnp.nan_to_num(before)), 2, -1))
        return jax.tree.map(lambda x: x[None], (self.entries(target, arithmetic, feed, before), halves)), None

    def open(self, target: Transformer, cache: Cache, root: Feed, output: None) -> tuple[Guess, Array]:
        before = self._newest_state(target, cache)[:, None].astype(jnp.float32)
        return self.guess(target, cache, root, before, before), before

    def guess(self, target: Transformer, cache: Cache, tree: Feed, inherited: Any, context: Array) -> Guess:
        arithmetic, mixer = Arithmetic.of(target, self.config, tree), self.mixer
        # Attention takes a token to stand at least a window from the start, so that its window never holds place 0.
        feed = tree._replace(positions=jnp.maximum(tree.positions, mixer.window or 0))
        prepared = mixer.prepare(arithmetic, feed, tree.positions - 1, cache.pools[0], cache.lengths)
        before = jnp.concatenate([context, inherited[:, 1:]], 1)
        return self.step(target, arithmetic, mixer, prepared, tree.tokens, before)[0]

    def _newest_state(self, target: Transformer, cache: Cache) -> Array:
        return jnp.concatenate(cache.pools[1].newest(cache.lengths, target.mesh), -1)[0, :, 0]

    def _pair(self, target: Transformer, arithmetic: Arithmetic, tokens: Array, before: Array) -> tuple[Array, Array]:
        """What attention reads, and the residual stream."""
        before = before.astype(jnp.float32)
        token = arithmetic.normed(self.layers[0].attention_norm, self.embed(target, tokens))
        state = arithmetic.normed(self.state_norm, before)
        return jnp.concatenate([token, state], -1), state if self.normed_residual else before
