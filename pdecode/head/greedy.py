"""The head of the automatic choice: the certified one while all rows are greedy, and otherwise the dense one."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.head.certified import CertifiedHead, or_dense
from pdecode.head.dense import Tally, Used
from pdecode.models import Model
from pdecode.sampling import Draw, Logprobs, Pick, Sampler


class GreedyHead(struct.PyTreeNode):
    certified: CertifiedHead

    def fits(self, model: Model) -> Array:
        return self.certified.fits(model)

    def scan(self, model: Model, hidden: Array, sampler: Sampler | None = None) -> Array:
        if sampler is None:
            return self.certified.scan(model, hidden)
        return lax.cond(_needs_all(sampler), model.logits, lambda hidden: self.certified.scan(model, hidden), hidden)

    def pick(self, model: Model, hidden: Array, estimates: Array, draw: Draw, used: Used) -> tuple[Pick, Tally]:
        def certified() -> tuple[Pick, Tally]:
            slot, shortlist = self.certified.greedy(model, hidden, estimates, draw)
            return or_dense(model, hidden, draw, used, slot, shortlist)

        def dense() -> tuple[Pick, Tally]:
            return draw.pick(estimates), Tally.zeros(len(hidden))

        return lax.cond(_needs_all(draw.sampler), dense, certified)


def _needs_all(sampler: Sampler) -> Array:
    return jnp.any(sampler.random | (sampler.logprobs != Logprobs.NONE))
