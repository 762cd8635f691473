"""The ordinary head, which scores every token. It also shows the interface: scan a whole pass, then pick on a path."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.models import PagedModel
from pdecode.sampling import Draw, Pick, Sampler

Used = Callable[[Array], Array]  # given a token for each row [B], the rows [B] whose answers will be used


class Tally(NamedTuple):
    """What a head did, for each row."""

    certified: Array  # steps
    fallbacks: Array  # steps
    share: Array  # of the vocabulary that was scored exactly, summed over the certified steps

    @staticmethod
    def zeros(batch: int) -> "Tally":
        return Tally(*(jnp.zeros(batch, jnp.float32) for _ in Tally._fields))


class DenseHead(struct.PyTreeNode):
    def scan(self, model: PagedModel, hidden: Array, sampler: Sampler | None = None) -> Array:
        """Returns [B, T, V] estimates of the logits, up to a constant for each token of the pass.

        This head's are exact.

        Those that `pick` is to take need the `sampler` that it will draw with.
        """
        return model.logits(hidden)

    def pick(self, model: PagedModel, hidden: Array, estimates: Array, draw: Draw, used: Used) -> tuple[Pick, Tally]:
        """Returns the token after each of B nodes."""
        return draw.pick(estimates), Tally.zeros(len(hidden))

    def fits(self, model: PagedModel) -> Array:
        """Returns whether the head was made for these weights."""
        return jnp.array(True)
