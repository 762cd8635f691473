"""The head of the automatic choice: the certified one, but for passes in which a row needs every token's mass."""

import functools

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.head.certified import CertifiedHead, Shortlist, needs_masses, or_dense
from pdecode.head.dense import Tally, Used
from pdecode.models import PagedModel
from pdecode.sampling import Draw, Logprobs, Pick, Sampler


class AutomaticHead(struct.PyTreeNode):
    certified: CertifiedHead
    stale: Array | bool = False  # whether its index is still to be built, or was built for other weights

    def fits(self, model: PagedModel) -> Array:
        return self.stale | self.certified.fits(model)

    def scan(self, model: PagedModel, hidden: Array, sampler: Sampler) -> Array:
        return lax.cond(self._needs_all(sampler), model.logits, lambda x: self.certified.scan(model, x), hidden)

    def pick(self, model: PagedModel, hidden: Array, estimates: Array, draw: Draw, used: Used) -> tuple[Pick, Tally]:
        def certified() -> tuple[Array, Shortlist]:
            return self.certified.by_rank(model, hidden, estimates, draw)

        def nothing() -> tuple[Array, Shortlist]:
            ids, counts = jnp.zeros((len(hidden), self.certified.budget), jnp.int32), jnp.zeros(len(hidden), jnp.int32)
            return counts, Shortlist(ids, ids.astype(jnp.float32), counts > 0, counts)

        # Both ways end in one dense pick, which is most of what there is to compile.
        dense = self._needs_all(draw.sampler)
        logits = functools.partial(lax.cond, dense, lambda: estimates, lambda: model.logits(hidden))
        pick, tally = or_dense(
            model, logits, draw, lambda token: dense | used(token), *lax.cond(dense, nothing, certified)
        )
        return pick, Tally(*(part * ~dense for part in tally))

    def _needs_all(self, sampler: Sampler) -> Array:
        return self.stale | jnp.any(needs_masses(sampler) | (sampler.logprobs != Logprobs.NONE))
