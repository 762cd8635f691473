"""Blocks of masks as a drafter, after TiDAR (arXiv 2511.08923): the tree verifier checks what they predict.

A block hung from a node predicts the k tokens after it. If the verifier stops at that node, the first of them is
already committed and the rest are the next draft.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.method import Drafter
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Tree, Verdict
from pdecode.models import Model
from pdecode.sampling import noise, ranking

_NOISY_CANDIDATES = 4


class Draft(NamedTuple):
    tokens: Array  # [B, k - 1]
    chances: Array  # [B, k - 1] that each is right; all 0 where there is no draft


@dataclass(frozen=True)
class VerifiedBlocks(Drafter):
    """With no branches, a row alternates two passes of k + 1 tokens: one drafts, one checks. That suits a CPU.

    Otherwise every pass checks a draft and hangs blocks from the `branches` nodes where it is likeliest to stop.
    """

    block_size: int
    branches: int

    sees_forced = True

    def new_scratch(self, model: Model, rows: Rows) -> Draft:
        shape = (len(rows.text), self.block_size - 1)
        return Draft(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32))

    def propose(self, state: State) -> Tree:
        draft, size = state.scratch, self.block_size
        tokens = jnp.concatenate([state.rows.newest(), draft.tokens], 1)
        reached = jnp.cumprod(jnp.pad(draft.chances, [(0, 0), (1, 0)], constant_values=1), 1)
        confidences = jnp.pad(reached, [(0, 0), (0, size * self.branches or 1)])
        if not self.branches:
            chain = Tree.chain(jnp.pad(tokens, [(0, 0), (0, 1)], constant_values=-1))
            drafting = ~draft.chances.any(1, keepdims=True)
            return Tree(*chain[:2], (drafting & (jnp.arange(size + 1) > 0)).astype(jnp.int32), confidences)

        anchors = lax.top_k(reached * (1 - jnp.pad(draft.chances, [(0, 0), (0, 1)])), self.branches)[1]
        nodes = jnp.arange(size * (self.branches + 1), dtype=jnp.int32)
        chain = Tree.chain(jnp.pad(tokens, [(0, 0), (0, size * self.branches)], constant_values=-1))
        parents = chain.parents.at[:, size::size].set(anchors)
        return Tree(chain.tokens, parents, jnp.broadcast_to(nodes // size, parents.shape), confidences)

    def observe(self, state: State, verdict: Verdict) -> State:
        tree, sampler = verdict.tree, state.rows.sampler
        assert tree.blocks is not None
        opens = (tree.blocks > 0) & (tree.parents == verdict.last[:, None])
        offsets = jnp.arange(self.block_size - 1)
        slots = opens.argmax(1)[:, None] + 1 + offsets
        logits = jnp.take_along_axis(verdict.estimates, slots[:, :, None], 1, mode="clip")
        logits, tokens = ranking.top_k(logits, min(_NOISY_CANDIDATES, logits.shape[-1]))
        luck = noise.gumbel(sampler.keys[:, None], state.rows.produced[:, None] + offsets, tokens)
        scores = logits + sampler.temperature[:, None, None] * luck
        best = jnp.take_along_axis(tokens, scores.argmax(-1)[..., None], -1)[..., 0]
        found = opens.any(1, keepdims=True)
        chances = jnp.nan_to_num(jax.nn.softmax(scores).max(-1))
        return state.replace(scratch=Draft(jnp.where(found, best, -1), jnp.where(found, chances, 0)))
