"""The head of the automatic choice: the certified one while all rows are greedy, and otherwise the dense one."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.head.certified import CertifiedHead, or_dense
from pdecode.head.dense import Tally, Used
from pdecode.models import PagedModel
from pdecode.sampling import Draw, Logprobs, Pick, Sampler


class GreedyHead(struct.PyTreeNode):
    certified: CertifiedHead
    stale: Array | bool = False  # whether the weights have changed since its index was built

    def fits(self, model: PagedModel) -> Array:
        return self.stale | self.certified.fits(model)

    def scan(self, model: PagedModel, hidden: Array, sampler: Sampler) -> Array:
        return lax.cond(self._needs_all(sampler), model.logits, lambda x: self.certified.scan(model, x), hidden)

    def pick(self, model: PagedModel, hidden: Array, estimates: Array, draw: Draw, used: Used) -> tuple[Pick, Tally]:
        def certified() -> tuple[Pick, Tally]:
            slot, shortlist = self.certified.greedy(model, hidden, estimates, draw)
            return or_dense(model, hidden, draw, used, slot, shortlist)

        def dense() -> tuple[Pick, Tally]:
            return draw.pick(estimates), Tally.zeros(len(hidden))

        return lax.cond(self._needs_all(draw.sampler), dense, certified)

    def _needs_all(self, sampler: Sampler) -> Array:
        return self.stale | jnp.any(sampler.random | (sampler.logprobs != Logprobs.NONE))
