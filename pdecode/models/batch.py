"""The inputs and outputs of a forward pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class ForwardBatch(NamedTuple):
    """The tokens of one pass, and which of them see each other. A token that sees nothing, not even itself, is padding.

    Attributes:
        tokens: [B, T].
        positions: [B, T].
        mask: [B, T, T] says whether token i sees token j. All of them see their text's cache.
        slots: [B, T] marks the tokens of a block, on which a gated adapter acts.
        masked: [B, T] marks the slots whose token is not known yet.
        before: [B, 1] holds the last cached token, which is needed where the batch opens with a mask.
        segment_ids: [B, runs] is given where each row packs several of the cache's texts. It says which of the row's
            own texts each equal run of tokens continues. Unless it is flat, such a batch holds only chains, and so
            does one for a recurrent model that is given no cache.
        expected: [B, T, E] marks a canvas to denoise. It is the `blend` of the last prediction, or zeros.
        sections: In a flat batch, the `flat.Section`s that it was made of.
        only_chains: True says what `segment_ids` would: that it holds only chains, which are cheaper to make invariant.
        routing: [B, T, layers, top_k] holds the experts that tokens must go to, or -1 where the router is to choose.
    """

    tokens: Array
    positions: Array
    mask: Array
    slots: Array | None = None
    masked: Array | None = None
    before: Array | None = None
    segment_ids: Array | None = None
    expected: Array | None = None
    sections: tuple[Any, ...] = ()
    only_chains: bool | None = None
    routing: Array | None = None

    @staticmethod
    def chain(tokens: Array, starts: Array) -> "ForwardBatch":
        """Returns ordinary causal text that begins at the positions `starts` [B]."""
        rows, width = tokens.shape
        mask = jnp.broadcast_to(jnp.tri(width, dtype=bool), (rows, width, width))
        return ForwardBatch(tokens, starts[:, None] + jnp.arange(width, dtype=jnp.int32), mask)

    @property
    def holds_only_chains(self) -> bool:
        return self.only_chains is not None or (self.segment_ids is not None and not self.sections)

    def only(self, real: Array) -> "ForwardBatch":
        """Returns the batch with the tokens that are not `real` [B, T], or [B, 1], made padding."""
        return self._replace(mask=self.mask & real[:, :, None] & real[:, None, :])


class Output(NamedTuple):
    hidden: Array  # [B, T, E] is ready for the head.
    new_kv: Any  # `commit` takes this. Every array is [L, B, T, ...].
    states: Array  # [B, T, n, E] holds the residual stream after each of the layers that were asked for.


def at_places(values: Any, places: Array) -> Any:
    """Returns each row's `values` [B, T, ...] at its `places` [B, ...], for every array of a pytree."""

    def take(x: Array) -> Array:
        at = places.reshape(len(x), -1, *[1] * (x.ndim - 2))
        return jnp.take_along_axis(x, at, 1, mode="clip").reshape(*places.shape, *x.shape[2:])

    return jax.tree.map(take, values)
