"""DSpark: DFlash's block, with a cheap correction for the token before each slot, and a head that says how sure it is.

In a tree, the token before a slot is the node that it follows, so every branch gets logits of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.models.batch import ForwardBatch, at_places
from pdecode.models.cache import Cache
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.protocol import Guess
from pdecode.models.transformer import Transformer
from pdecode.ops import ForwardContext, Linear, quantization


class DSpark(DFlash):
    markov_in: Linear | None = None  # [V, rank]
    markov_out: Linear | None = None  # [V', rank]
    confidence: Linear | None = None  # [1, E], or [1, E + rank] where it reads the token before as well

    @property
    def guess_cost(self) -> float:
        return 0.0 if self.markov_in is None else 0.1

    def open(self, target: Transformer, cache: Cache, root: ForwardBatch, output: None) -> tuple[Guess, Any]:
        block, hidden = super().open(target, cache, root, output)
        if self.markov_in is None:
            return Guess(block.logits, self._trust(target.context(root), hidden)), None
        return self.guess(target, cache, root, None, (block.logits, hidden)), (block.logits, hidden)

    def guess(
        self, target: Transformer, cache: Cache, tree: ForwardBatch, inherited: Array | None, opened: Any
    ) -> Guess:
        assert self.markov_in is not None and self.markov_out is not None
        context, depths = target.context(tree), tree.positions - tree.positions[:, :1]
        logits, hidden = at_places(opened, depths)
        before = self.markov_in.rows(tree.tokens, target.backend)
        logits = target.by_token(logits + context.project(before, self.markov_out)[0])
        return Guess(logits, self._trust(context, jnp.concatenate([hidden, before], -1)))

    def _trust(self, context: ForwardContext, x: Array) -> Array | None:
        if self.confidence is None:
            return None
        width = quantization.full_shape(self.confidence.weight)[1]
        return jax.nn.sigmoid(context.project(x[..., :width], self.confidence)[0][..., 0])
