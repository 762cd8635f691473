"""Blocks of masks as a drafter, after TiDAR (arXiv 2511.08923), in one tree with recycling.

A block hung from a node predicts the k tokens after it. If the verifier stops at that node, the first of them is
already committed and the rest join the next tree's guesses. Blocks take the places of the tree's weakest nodes only
where they promise more than those, going by how earlier blocks fared. So a weak adapter is hardly ever asked.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdecode.decoding.drafting.successors import SUCCESSORS, Successors, chances_of, real_nodes
from pdecode.decoding.methods.recycling import Recycling
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Tree, Verdict
from pdecode.models import PagedModel, at_places
from pdecode.sampling import noise, ranking

_CANDIDATES = 3  # for each slot
_MAX_PROBABILITY = 0.998
_UNLISTED = 10.0  # what the other tokens weigh together, as a multiple of the last that is listed
_GAIN = 0.6  # the share of a block's right tokens that recycling would not have had
_TOKENS_LOST_PER_MASK = 0.03  # A node of the tree teaches recycling so much, and a mask teaches it nothing.
_PRIOR_ACCEPTANCE = 0.25  # At first, this share of a draft is expected to be right.
_PRIOR_PASSES = 0.1  # That expectation counts as so many passes.
_LEARNING_RATE = 0.1
_CONFIDENCE_WEIGHT = 0.25  # A draft is judged so far by its own chances, which no bad luck can spoil.
_TOKENS_REGAINED_PER_PASS = 0.002  # A pass without a draft raises the estimate, so that blocks are tried again.


class Memory(Successors):
    worth: Array  # the tokens that a block's draft has lately had right
    trials: Array


@dataclass(frozen=True)
class VerifiedBlocks(Recycling):
    """At a width of k + 1, a pass either drafts a block or checks a tree. That suits a CPU. A wider one does both."""

    block_size: int = 8

    def new_memory(self, model: PagedModel) -> Memory:
        return self.recalled(super().new_memory(model))

    def recalled(self, memory: Any) -> Memory:
        if isinstance(memory, Memory):
            return memory
        return Memory(memory.words, jnp.float32(self._prior_tokens), jnp.float32(_PRIOR_PASSES))

    def new_scratch(self, model: PagedModel, rows: Rows) -> Any:
        shape = len(rows.text), self.block_size, min(_CANDIDATES, model.config.vocab_size)
        drafts, odds = jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32)
        return super().new_scratch(model, rows)._replace(drafts=drafts, odds=odds)

    def propose(self, state: State, prices: Array | None = None) -> Tree:
        """While the first draft waits for its verdict, it is taken at its own word."""
        memory, hints = state.memory, state.scratch
        waits = (memory.trials < 1) & (hints.drafts[:, 0, 0] >= 0)
        worth = jnp.where(waits, _promised(hints.odds).sum(1), memory.worth)
        return jax.vmap(self._with_blocks)(super().propose(state, prices), _GAIN * worth)

    def observe(self, state: State, verdict: Verdict) -> State:
        tree, before, count = verdict.tree, verdict.before, min(SUCCESSORS, verdict.estimates.shape[-1])
        assert tree.blocks is not None
        wanted = real_nodes(verdict) | (tree.blocks > 0)
        logits, tokens = ranking.top_k(verdict.estimates, count, before.backend, wanted)
        state = state.replace(memory=self._judged(state, before))
        state = self.recycled(state, verdict, (chances_of(logits), tokens))

        opens = (tree.blocks > 0) & (tree.parents == verdict.last[:, None])
        slots, rows = jnp.arange(self.block_size), state.rows
        logits, tokens = at_places((logits, tokens), opens.argmax(1)[:, None] + slots)
        luck = noise.gumbel(rows.sampler.keys[:, None], rows.produced[:, None] - 1 + slots, tokens)
        weights = jnp.nan_to_num(jax.nn.softmax(logits + rows.sampler.temperature[:, None, None] * luck))
        chances = weights / (1 + _UNLISTED * weights.min(-1, keepdims=True))
        # The first slot's token is known by now. A block that did not expect it was written for another text.
        trust = jnp.where(tokens[:, 0] == rows.newest(), chances[:, 0], 0).sum(1) * jnp.minimum(state.memory.worth, 1)
        chances, best = lax.top_k(jnp.minimum(chances, _MAX_PROBABILITY), min(_CANDIDATES, count))
        drafts = jnp.take_along_axis(tokens, best, -1, mode="clip")
        odds = trust[:, None, None] * chances / (1 - chances)
        found = (opens.any(1, keepdims=True) & (slots > 0))[..., None]
        drafts, odds = (jnp.roll(x, -1, 1) for x in (jnp.where(found, drafts, -1), jnp.where(found, odds, 0)))
        return state.replace(scratch=state.scratch._replace(drafts=drafts, odds=odds))

    @property
    def _prior_tokens(self) -> float:
        return _PRIOR_ACCEPTANCE * (self.block_size - 1)

    def _with_blocks(self, tree: Tree, gain: Array) -> Tree:
        """Returns one row's tree, with the number of blocks that promises most, where the verifier is likeliest to
        stop.
        """
        assert tree.confidences is not None
        size, nodes = self.block_size, np.arange(self.width)
        counts = np.arange((self.width - 1) // size + 1)
        kept = jnp.where(nodes < self.width - size * counts[:, None], jnp.maximum(tree.confidences, 0), 0)
        children = (tree.parents == nodes[:, None]) & (nodes > 0)
        stops = kept - jnp.where(children, kept[:, None], 0).sum(-1)
        stops, anchors = lax.top_k(jnp.where(kept > 0, stops, -1), len(counts))
        caught = jnp.where(counts < counts[:, None], stops, 0).sum(1)
        count = (kept.sum(1) + gain * caught - _TOKENS_LOST_PER_MASK * size * counts).argmax()

        block, slot = jnp.divmod(nodes - (self.width - size * count), size)
        parents, masks = jnp.where(slot == 0, anchors[count, jnp.maximum(block, 0)], nodes - 1), block >= 0
        parents = jnp.where(masks, parents, tree.parents).astype(jnp.int32)
        blocks = jnp.where(masks, block + 1, 0).astype(jnp.int32)
        return Tree(jnp.where(masks, -1, tree.tokens), parents, blocks, kept[count])

    def _judged(self, state: State, before: Rows) -> Memory:
        """Returns the memory, with the drafts of this pass held against the text that it committed."""
        memory, rows, drafts = state.memory, state.rows, state.scratch.drafts[..., 0]
        committed = jnp.arange(self.block_size) < (rows.lengths - before.lengths)[:, None]
        right = jnp.cumsum(~committed | (drafts != rows.read(before.lengths, self.block_size)), 1) == 0
        outcome = ((1 - _CONFIDENCE_WEIGHT) * right + _CONFIDENCE_WEIGHT * _promised(state.scratch.odds)).sum(1)
        tried = (drafts[:, 0] >= 0) & rows.running
        trials = memory.trials + tried.any()
        surprise = jnp.where(tried, outcome - memory.worth, 0).sum() / jnp.maximum(tried.sum(), 1)
        forgiven = jnp.where(tried.any() | (memory.worth >= self._prior_tokens), 0, _TOKENS_REGAINED_PER_PASS)
        worth = memory.worth + jnp.maximum(1 / trials, _LEARNING_RATE) * surprise + forgiven
        return memory.replace(worth=worth.astype(jnp.float32), trials=trials)


def _promised(odds: Array) -> Array:
    """Returns [B, k], the chance, by its own word, that a draft is right as far as each depth."""
    return jnp.cumprod(odds[..., 0] / (1 + odds[..., 0]), 1)
