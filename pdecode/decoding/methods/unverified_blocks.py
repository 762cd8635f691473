"""Set blocks that nothing verifies: of one size, or of sizes that the text decides."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.methods import reveal
from pdecode.decoding.methods.blocks import Block, BlockMethod, OpenBlock, Reading
from pdecode.decoding.state import Rows, State
from pdecode.head import Head
from pdecode.models import ForwardBatch, PagedModel, at_places

_UNSURE = 0.2  # nats above gamma, at which a slot ends its block
_CLIFF = 5.0  # If the next slot's entropy is so many nats higher still, the unsure one stays in its block.
_FIRST_PACE, _NEW_SHARE = 3.0, 0.3  # A row's pace is the moving average of the slots that a pass reveals.
_SLOTS_PER_PACE, _SPARE_SLOTS = 2, 2


@dataclass(frozen=True)
class UnverifiedBlocks(BlockMethod):
    """The paper's decoding. A block's first pass also feeds the block before it, causally, and caches it."""

    block_size: int
    gamma: Any  # None where there is a threshold
    threshold: Any
    in_order: bool

    traced = ("gamma", "threshold")

    def choose(self, entropy: Array, top: Array, block: Block) -> Array:
        if self.threshold is None:
            rule = reveal.entropy_bounded_run if self.in_order else reveal.entropy_bounded
            return rule(entropy, block.masked, self.gamma)
        return (reveal.confident_run if self.in_order else reveal.confident)(top, block.masked, self.threshold)

    def predict(self, model: PagedModel, state: State) -> tuple[State, Array]:
        rows, cache, block, size = state.rows, state.cache, state.scratch, self.block_size
        uncached = jnp.where(rows.running, rows.lengths - cache.lengths, 0)
        slots = _slots(rows, block).only(rows.running[:, None])

        def with_finished() -> tuple[Array, Any]:
            hidden, new_kv = _after_the_text(model, state, jnp.ones_like(block.masked))
            return hidden[:, size:], new_kv

        hidden, new_kv = lax.cond(uncached.any(), with_finished, lambda: model.forward(cache, slots)[:2])
        return state.replace(cache=model.commit(cache, new_kv, uncached)), model.logits(hidden)


@dataclass(frozen=True)
class SlidingBlocks(UnverifiedBlocks):
    """The paper's rule, in blocks of up to `block_size` that the row's entropies end.

    What is revealed without a gap is committed at once, and the next pass feeds it causally. So that pass has the
    causal model's prediction for its first slot, which spells better than a mask's. A block's `age` counts
    the passes since its last commit.
    """

    keeps_scratch = True

    def new_scratch(self, model: PagedModel, rows: Rows) -> Block:
        return super().new_scratch(model, rows)._replace(own=jnp.full(len(rows.text), _FIRST_PACE, jnp.float32))

    def predict(self, model: PagedModel, state: State) -> tuple[State, Array]:
        rows, block, fed = state.rows, state.scratch, self._fed(state.scratch)
        uncached = jnp.where(rows.running, rows.lengths - state.cache.lengths, 0)
        hidden, new_kv = _after_the_text(model, state, fed)
        slots = jnp.arange(self.block_size)
        causal = (slots == 0) & (rows.running & (block.age == 0))[:, None]
        hidden = at_places(hidden, jnp.where(causal, uncached[:, None] - 1, self.block_size + slots))
        logits = model.logits(jnp.where((fed & block.masked)[..., None], hidden, 0))  # The CPU's kernel skips zeros.
        return state.replace(cache=model.commit(state.cache, new_kv, uncached)), logits

    def read(self, state: State, logits: Array, allowed: Array | None, first: Array | int = 0) -> Reading:
        """A CPU reads one slot at a time, and only those that were fed. `choose` passes over the others."""
        whole = super().read
        if state.rows.wide:
            return whole(state, logits, allowed)

        def add_slot(slot: Array, reading: Reading) -> Reading:
            own, mask = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, slot, 1, 1), (logits, allowed))
            return jax.tree.map(lambda x, new: x.at[:, slot].set(new[:, 0]), reading, whole(state, own, mask, slot))

        block = state.scratch
        nothing = jnp.zeros(block.masked.shape, jnp.float32)
        unread = Reading(block.tokens, block.scores, jnp.ones_like(block.masked), nothing, nothing)
        return lax.fori_loop(0, (self._fed(block) & state.rows.running[:, None]).sum(1).max(), add_slot, unread)

    def choose(self, entropy: Array, top: Array, block: Block) -> Array:
        """The block ends before the first unsure slot after its first, since what follows that would be a guess.

        It ends with that slot instead if the next is far less sure still. That is how a hedged adapter vouches for it.
        """
        fed = self._fed(block)
        unsure = block.masked & (jnp.arange(self.block_size) > 0) & (entropy > self.gamma + _UNSURE)
        following = jnp.pad(jnp.where(fed & block.masked, entropy, 0)[:, 1:], [(0, 0), (0, 1)])
        inside = fed & (unsure.cumsum(1) == (unsure & (following > entropy + _CLIFF)))
        return super().choose(entropy, top, block._replace(masked=block.masked & inside))

    def close_pass(self, model: PagedModel, head: Head, state: State, draft: OpenBlock, allowed: Array | None) -> State:
        rows, block = self.revealed(state, draft.proposal)
        known, gained = (block.masked.cumsum(1) == 0).sum(1), (state.scratch.masked & ~block.masked).sum(1)
        rows = rows.commit(block.tokens, known, block.scores, block.commits)
        by_slot = jax.tree.map(lambda *x: jnp.concatenate(x, 1), block[:4], self.new_scratch(model, rows)[:4])
        tokens, masked, scores, commits = at_places(by_slot, known[:, None] + jnp.arange(self.block_size))
        pace = jnp.where(state.rows.running, block.own + _NEW_SHARE * (gained - block.own), block.own)
        age = jnp.where(known > 0, 0, block.age)
        return state.replace(rows=rows, scratch=Block(tokens, masked, scores, commits, age, pace))

    def _fed(self, block: Block) -> Array:
        """Returns [B, k], the slots of a pass: as many as the row's pace may fill, and all that are revealed."""
        slots = jnp.arange(self.block_size)
        last_revealed = jnp.where(block.masked, 0, slots).max(1, keepdims=True)
        return (slots < jnp.round(_SLOTS_PER_PACE * block.own)[:, None] + _SPARE_SLOTS) | (slots <= last_revealed)


def _slots(rows: Rows, block: Block) -> ForwardBatch:
    batch, size = block.tokens.shape
    everywhere = jnp.ones((batch, size, size), bool)
    positions = rows.lengths[:, None] + jnp.arange(size, dtype=jnp.int32)
    return ForwardBatch(block.tokens, positions, everywhere, everywhere[:, 0], block.masked, before=rows.newest())


def _after_the_text(model: PagedModel, state: State, fed: Array) -> tuple[Array, Any]:
    """Runs the text that is not cached, causally, and then the slots that are `fed` [B, k].

    Returns the states [B, 2k, E] of both, and the keys and values of the text.
    """
    rows, cache, slots, size = state.rows, state.cache, _slots(state.rows, state.scratch), fed.shape[1]
    real = jnp.arange(size) < (rows.lengths - cache.lengths)[:, None]
    text = ForwardBatch.chain(rows.read(cache.lengths, size), cache.lengths)
    text = text._replace(slots=jnp.zeros_like(real), masked=jnp.zeros_like(real))
    mask = jnp.block(
        [[text.mask & real[:, None], ~slots.mask], [slots.mask & real[:, None], slots.mask & fed[:, None]]]
    )
    batch = jax.tree.map(lambda *pair: jnp.concatenate(pair, 1), text, slots._replace(before=None))
    wanted = jnp.concatenate([real, fed], 1) & rows.running[:, None]
    hidden, new_kv, _ = model.forward(cache, batch._replace(mask=mask, before=slots.before).only(wanted))
    return hidden, jax.tree.map(lambda x: x[:, :, :size], new_kv)
