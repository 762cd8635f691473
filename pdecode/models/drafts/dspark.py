"""DSpark: DFlash's block, with a cheap correction for the token before each slot, and a head that says how sure it is.

In a tree, the token before a slot is the node that it follows, so every branch gets logits of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.models import quantized
from pdecode.models.arithmetic import Arithmetic
from pdecode.models.cache import Cache
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.matrix import Matrix
from pdecode.models.protocol import Feed, Guess, at_places
from pdecode.models.transformer import Transformer


class DSpark(DFlash):
    markov_in: Matrix | None = None  # [V, rank]
    markov_out: Matrix | None = None  # [V', rank]
    confidence: Matrix | None = None  # [1, E], or [1, E + rank] where it reads the token before as well

    @property
    def guess_cost(self) -> float:
        return 0.0 if self.markov_in is None else 0.1

    def open(self, target: Transformer, cache: Cache, root: Feed, output: None) -> tuple[Guess, Any]:
        block, hidden = super().open(target, cache, root, output)
        if self.markov_in is None:
            return Guess(block.logits, self._trust(Arithmetic.of(target, self.config, root), hidden)), None
        return self.guess(target, cache, root, None, (block.logits, hidden)), (block.logits, hidden)

    def guess(self, target: Transformer, cache: Cache, tree: Feed, inherited: Array | None, context: Any) -> Guess:
        assert self.markov_in is not None and self.markov_out is not None
        arithmetic, depths = Arithmetic.of(target, self.config, tree), tree.positions - tree.positions[:, :1]
        logits, hidden = at_places(context, depths)
        before = self.markov_in.rows(tree.tokens, target.backend)
        logits = target.by_token(logits + arithmetic.through(before, self.markov_out)[0])
        return Guess(logits, self._trust(arithmetic, jnp.concatenate([hidden, before], -1)))

    def _trust(self, arithmetic: Arithmetic, x: Array) -> Array | None:
        if self.confidence is None:
            return None
        width = quantized.full_shape(self.confidence.weight)[1]
        return jax.nn.sigmoid(arithmetic.through(x[..., :width], self.confidence)[0][..., 0])
