"""Gemma 4's assistants: a few layers that make no keys or values, and attend to the target's.

Every guess stands at the newest token's position, and reads a token beside the state that came before it. All that is
cached for it is the target's final state, since a text can go on from any shared page.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.models import quantized, sharding
from pdecode.models.arithmetic import Arithmetic
from pdecode.models.attention import Attention
from pdecode.models.cache import Cache
from pdecode.models.drafts.reader import Reader
from pdecode.models.layer import Layer, run_layer
from pdecode.models.matrix import Matrix, as_a_reduction
from pdecode.models.paging import PoolShape
from pdecode.models.pool import KeysValues
from pdecode.models.protocol import Feed, Guess
from pdecode.models.transformer import Transformer

_UNSCORED = -1e4


class Assistant(Reader):
    """Its `joint_norm` is the target's final one."""

    fusion: Matrix
    feedback: Matrix | None = None  # [the target's E, E]
    centroids: Matrix | None = None  # [n, E] if it scores only the tokens of its best clusters
    clusters: Array | None = None  # [n, V / n]
    searched: int = struct.field(pytree_node=False, default=0)  # of the clusters
    depth: int = struct.field(pytree_node=False, default=8)

    guess_cost = 1.0

    @property
    def pools(self) -> tuple[PoolShape, ...]:
        width = quantized.full_shape(self.fusion.weight)[1] // 2
        return (PoolShape(1, 1, width // 2, next(filter(None, self.config.windows), None)),)

    def weights_read(self, target: Transformer) -> tuple[Sequence[Layer], Matrix]:
        return self.layers, self.centroids or super().weights_read(target)[1]

    def follow(self, target: Transformer, cache: Cache, feed: Feed, states: Array) -> tuple[Any, None]:
        final = Arithmetic.of(target, target.config, feed).normed(self.joint_norm, states[:, :, 0].astype(jnp.float32))
        return (KeysValues(*jnp.split(final.astype(target.dtype)[None, :, :, None], 2, -1)),), None

    def open(self, target: Transformer, cache: Cache, root: Feed, output: None) -> tuple[Guess, Array]:
        before = jnp.concatenate(cache.pools[0].newest(cache.lengths, target.mesh), -1)[0].astype(jnp.float32)
        return self.guess(target, cache, root, before, before), before

    def guess(self, target: Transformer, cache: Cache, tree: Feed, inherited: Any, context: Array) -> Guess:
        assert self.feedback is not None
        # Attention wants every token to see a new one, so the last that is cached stands in for node 0.
        count, lengths = tree.tokens.shape[1], jnp.maximum(cache.lengths - 1, 0)
        mask = tree.mask.any(2, keepdims=True) & (jnp.arange(count) == 0)
        feed = Feed(tree.tokens, jnp.broadcast_to(cache.lengths[:, None], tree.tokens.shape), mask)
        arithmetic, pools = Arithmetic.of(target, self.config, feed), {pool.window: pool for pool in cache.lent}
        mixers, prepared = list(map(Attention, self.config.windows, self.config.ropes)), {}
        for mixer in dict.fromkeys(mixers):
            own, pool = arithmetic.replace(config=self.config.for_window(mixer.window)), pools[mixer.window]
            last = jax.tree.map(lambda x: jnp.repeat(x[-1, :, None], count, 1), pool.newest(cache.lengths, target.mesh))
            prepared[mixer] = own, mixer.prepare(own, feed, feed.positions, pool, lengths).replace(lent=last)

        token = self.embed(target, tree.tokens) * target.config.embedding_scale
        both = jnp.concatenate([token, jnp.concatenate([context, inherited[:, 1:]], 1)], -1)
        x = sharding.constrain_rows(arithmetic.through(arithmetic.normed(None, both), self.fusion)[0], target.mesh)
        for layer, mixer in zip(self.layers, mixers):
            (own, ready), index = prepared[mixer], jnp.int32(len(pools[mixer.window].keys) - 1)
            x = run_layer(mixer, own, layer, x, ready, index)[0] * layer.multiplier
        x = arithmetic.normed(self.final_norm, x)
        carried = sharding.constrain_rows(arithmetic.through(x, self.feedback)[0], target.mesh)
        return Guess(self.logits(target, arithmetic, x), carried=carried)

    def logits(self, target: Transformer, arithmetic: Arithmetic, hidden: Array) -> Array:
        if self.centroids is None or self.clusters is None or self.head is None:
            return super().logits(target, arithmetic, hidden)
        best = lax.top_k(arithmetic.through(hidden, self.centroids)[0], self.searched)[1]
        ids = self.clusters[best].reshape(*hidden.shape[:2], -1)
        scores = as_a_reduction(hidden, self.head.rows(ids, target.backend))
        unscored = jnp.full((*hidden.shape[:2], self.config.vocab), _UNSCORED)
        return target.by_token(jnp.put_along_axis(unscored, ids, scores, -1, inplace=False))
