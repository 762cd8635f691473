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

from pdecode.models.arithmetic import Arithmetic
from pdecode.models.attention import Attention
from pdecode.models.cache import Cache
from pdecode.models.drafts.reader import Reader
from pdecode.models.layer import run_layer
from pdecode.models.paging import PoolShape, StateShape
from pdecode.models.pool import KeysValues
from pdecode.models.protocol import Feed, Guess
from pdecode.models.transformer import Transformer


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
    def pools(self) -> tuple[PoolShape | StateShape, ...]:
        return self.config.pools

    @property
    def mixers(self) -> tuple[Attention, ...]:
        return tuple(map(Attention, self.config.windows, self.config.ropes))

    def entries(self, target: Transformer, feed: Feed, states: Array) -> list[KeysValues]:
        """[B, T, K, D] of each layer."""
        arithmetic = Arithmetic.of(target, self.config, feed)
        x = arithmetic.normed(self.state_norm, self.fuse(arithmetic, states).astype(jnp.float32))
        return [mixer.keys_values(arithmetic, own, x, feed.positions) for mixer, own in zip(self.mixers, self.layers)]

    def fill(self, target: Transformer, blocks: Feed, attention: Callable[[int], tuple[Attention, Any, int]]) -> Array:
        """[B, T, E] for the head. `attention` gives a layer's mixer, what that prepared, and the index in its pool."""
        assert blocks.masked is not None
        arithmetic = Arithmetic.of(target, self.config, blocks)
        x = self.embed(target, jnp.where(blocks.masked, self.config.mask_token or 0, blocks.tokens))
        x *= target.config.embedding_scale if self.embedding is None else 1
        x = x if self.mask_embedding is None else jnp.where(blocks.masked[..., None], self.mask_embedding, x)
        for number, layer in enumerate(self.layers):
            mixer, prepared, index = attention(number)
            x = run_layer(mixer, arithmetic, layer, x, prepared, jnp.int32(index))[0]
        return arithmetic.normed(self.final_norm, x)

    def follow(self, target: Transformer, cache: Cache, feed: Feed, states: Array) -> tuple[Any, None]:
        by_pool: dict[Any, list[KeysValues]] = {}
        for mixer, entries in zip(self.mixers, self.entries(target, feed, states)):
            by_pool.setdefault(mixer.pool, []).append(entries)
        return tuple(jax.tree.map(lambda *x: jnp.stack(x), *own) for own in by_pool.values()), None

    def open(self, target: Transformer, cache: Cache, root: Feed, output: None) -> tuple[Guess, Any]:
        """The context is the output [B, depth, E] of the slots that predict."""
        block = Feed.chain(jnp.repeat(root.tokens, self.slots, 1), root.positions[:, 0])
        block = block._replace(masked=block.positions > root.positions).only(root.mask[:, 0])
        arithmetic, windows = Arithmetic.of(target, self.config, block), self.config.windows
        feeds = {True: block, False: block._replace(mask=block.mask | block.mask.mT)}
        pools, kinds = dict(zip(dict.fromkeys(windows), cache.pools)), list(zip(self.mixers, self.ordered))
        prepared = {
            (mixer, ordered): mixer.prepare(
                arithmetic, feeds[ordered], block.positions, pools[mixer.pool], cache.lengths
            )
            for mixer, ordered in dict.fromkeys(kinds)
        }
        hidden = self.fill(target, block, lambda n: (kinds[n][0], prepared[kinds[n]], windows[:n].count(windows[n])))
        hidden = hidden[:, -self.depth :]
        return Guess(self.logits(target, arithmetic, hidden)), hidden

    def guess(self, target: Transformer, cache: Cache, tree: Feed, inherited: Array | None, context: Any) -> Guess:
        raise AssertionError("a block's guesses depend on no path")
