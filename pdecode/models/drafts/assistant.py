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

from pallas_kernels.linear.reference import as_a_reduction
from pdecode import sharding
from pdecode.models.batch import ForwardBatch
from pdecode.models.cache import Cache, CacheSpec, NewKV, PoolSpec
from pdecode.models.drafts.protocol import Guess
from pdecode.models.drafts.reader import Reader
from pdecode.models.layers.decoder import DecoderLayer, run_layer
from pdecode.models.transformer import Transformer
from pdecode.ops import ForwardContext, Linear, Stream, quantization

_UNSCORED = -1e4


class Assistant(Reader):
    """Its `joint_norm` is the target's final one."""

    fusion: Linear
    feedback: Linear | None = None  # [the target's E, E]
    centroids: Linear | None = None  # [n, E] if it scores only the tokens of its best clusters
    clusters: Array | None = None  # [n, V / n]
    searched: int = struct.field(pytree_node=False, default=0)  # of the clusters
    depth: int = struct.field(pytree_node=False, default=8)

    guess_cost = 1.0

    @property
    def pools(self) -> tuple[PoolSpec, ...]:
        width = quantization.full_shape(self.fusion.weight)[1] // 2
        return (PoolSpec(CacheSpec(1, width // 2, next(filter(None, self.config.windows), None)), 1),)

    def weights_read(self, target: Transformer) -> tuple[Sequence[DecoderLayer], Linear]:
        return self.layers, self.centroids or super().weights_read(target)[1]

    def follow(self, target: Transformer, cache: Cache, batch: ForwardBatch, states: Array) -> tuple[Any, None]:
        final = target.context(batch).normed(self.joint_norm, states[:, :, 0].astype(jnp.float32))
        return (NewKV(*jnp.split(final.astype(target.dtype)[None, :, :, None], 2, -1)),), None

    def open(self, target: Transformer, cache: Cache, root: ForwardBatch, output: None) -> tuple[Guess, Array]:
        before = jnp.concatenate(cache.pools[0].newest(cache.lengths, target.dtype, target.mesh), -1)[0].astype(
            jnp.float32
        )
        return self.guess(target, cache, root, before, before), before

    def guess(self, target: Transformer, cache: Cache, tree: ForwardBatch, inherited: Any, opened: Array) -> Guess:
        assert self.feedback is not None
        # Attention wants every token to see a new one, so the last that is cached stands in for node 0.
        count, lengths = tree.tokens.shape[1], jnp.maximum(cache.lengths - 1, 0)
        mask = tree.mask.any(2, keepdims=True) & (jnp.arange(count) == 0)
        batch = ForwardBatch(tree.tokens, jnp.broadcast_to(cache.lengths[:, None], tree.tokens.shape), mask)
        context, pools, metadata = target.context(batch), {pool.window: pool for pool in cache.target_pools}, {}
        for window, mixer in {layer.mixer.window: layer.mixer for layer in self.layers}.items():
            newest = pools[window].newest(cache.lengths, target.dtype, target.mesh)
            last = jax.tree.map(lambda x: jnp.repeat(x[-1, :, None], count, 1), newest)
            prepared = mixer.prepare(context, batch, batch.positions, pools[window], lengths)
            metadata[window] = prepared.replace(shared_kv=last)

        token = self.embed(target, tree.tokens) * target.config.embedding_scale
        both = jnp.concatenate([token, jnp.concatenate([opened, inherited[:, 1:]], 1)], -1)
        x = sharding.constrain_rows(context.project(context.normed(None, both), self.fusion)[0], target.mesh)
        for layer in self.layers:
            index = jnp.int32(len(pools[layer.mixer.window].keys) - 1)
            x = run_layer(context, layer, Stream(x), metadata[layer.mixer.window], index)[0].total * layer.multiplier
        x = context.normed(self.final_norm, x)
        carried = sharding.constrain_rows(context.project(x, self.feedback)[0], target.mesh)
        return Guess(self.logits(target, context, x), carried=carried)

    def logits(self, target: Transformer, context: ForwardContext, hidden: Array) -> Array:
        if self.centroids is None or self.clusters is None or self.head is None:
            return super().logits(target, context, hidden)
        best = lax.top_k(context.project(hidden, self.centroids)[0], self.searched)[1]
        ids = self.clusters[best].reshape(*hidden.shape[:2], -1)
        scores = as_a_reduction(hidden, self.head.rows(ids, target.backend))
        unscored = jnp.full((*hidden.shape[:2], self.config.vocab_size), _UNSCORED)
        return target.by_token(jnp.put_along_axis(unscored, ids, scores, -1, inplace=False))
