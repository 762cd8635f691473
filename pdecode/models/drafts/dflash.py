"""DFlash (arXiv 2602.06036): a few layers fill a block of masks after the newest token, all in one pass.

The text before that token never goes through the layers. Each layer makes keys and values for it straight from one
fusion of the target's states, and those are all that is cached.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.models.batch import ForwardBatch
from pdecode.models.cache import Cache, NewKV, PoolSpec
from pdecode.models.drafts.protocol import Guess
from pdecode.models.drafts.reader import Reader
from pdecode.models.layers.decoder import pools_of, run_layer
from pdecode.models.transformer import Transformer
from pdecode.ops import Stream


class DFlash(Reader):
    """Its mask is `mask_embedding`, or else the `mask_token` of its config."""

    mask_embedding: Array | None = None  # [E]
    slots: int = struct.field(pytree_node=False, default=16)  # of a block, the newest token's included
    shifted: bool = struct.field(pytree_node=False, default=False)  # a slot predicts the next one's token, not its own
    ordered: tuple[bool, ...] = struct.field(pytree_node=False, default=())  # per layer: slots see only earlier ones

    @property
    def guess_cost(self) -> float:
        return 0.0

    @property
    def depth(self) -> int:
        return self.slots - (not self.shifted)

    @property
    def pools(self) -> tuple[PoolSpec, ...]:
        return pools_of(self.layers)

    def entries(self, target: Transformer, batch: ForwardBatch, states: Array) -> list[NewKV]:
        """Returns each layer's keys and values [B, T, K, D]."""
        context = target.context(batch)
        x = context.normed(self.state_norm, self.fuse(context, states).astype(jnp.float32))
        return [layer.mixer.keys_values(context, x, batch.positions) for layer in self.layers]

    def fill(self, target: Transformer, blocks: ForwardBatch, attention: Callable[[int], tuple[Any, int]]) -> Array:
        """Returns [B, T, E] for the head. `attention` gives a layer's metadata, and its index in its pool."""
        assert blocks.masked is not None
        context = target.context(blocks)
        x = self.embed(target, jnp.where(blocks.masked, self.config.mask_token or 0, blocks.tokens))
        x *= target.config.embedding_scale if self.embedding is None else 1
        x = x if self.mask_embedding is None else jnp.where(blocks.masked[..., None], self.mask_embedding, x)
        stream = Stream(x)
        for number, layer in enumerate(self.layers):
            metadata, index = attention(number)
            stream = run_layer(context, layer, stream, metadata, jnp.int32(index))[0]
        return context.normed(self.final_norm, stream.total)

    def follow(self, target: Transformer, cache: Cache, batch: ForwardBatch, states: Array) -> tuple[Any, None]:
        by_pool: dict[Any, list[NewKV]] = {}
        for layer, entries in zip(self.layers, self.entries(target, batch, states)):
            by_pool.setdefault(layer.mixer.cache_spec, []).append(entries)
        return tuple(jax.tree.map(lambda *x: jnp.stack(x), *own) for own in by_pool.values()), None

    def open(self, target: Transformer, cache: Cache, root: ForwardBatch, output: None) -> tuple[Guess, Any]:
        """What `guess` gets is the output [B, depth, E] of the slots that predict."""
        block = ForwardBatch.chain(jnp.repeat(root.tokens, self.slots, 1), root.positions[:, 0])
        block = block._replace(masked=block.positions > root.positions).only(root.mask[:, 0])
        context, specs = target.context(block), [layer.mixer.cache_spec for layer in self.layers]
        batches = {True: block, False: block._replace(mask=block.mask | block.mask.mT)}
        pools = dict(zip(dict.fromkeys(specs), cache.pools))
        kinds, metadata = [(layer.mixer.settings, ordered) for layer, ordered in zip(self.layers, self.ordered)], {}
        for kind, layer in dict(zip(kinds, self.layers)).items():
            pool = pools[layer.mixer.cache_spec]
            metadata[kind] = layer.mixer.prepare(context, batches[kind[1]], block.positions, pool, cache.lengths)
        hidden = self.fill(target, block, lambda n: (metadata[kinds[n]], specs[:n].count(specs[n])))
        hidden = hidden[:, -self.depth :]
        return Guess(self.logits(target, context, hidden)), hidden

    def guess(
        self, target: Transformer, cache: Cache, tree: ForwardBatch, inherited: Array | None, opened: Any
    ) -> Guess:
        raise AssertionError("a block's guesses depend on no path")
