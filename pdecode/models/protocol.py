"""All that decoding and the engine know of a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array

from pdecode.devices import Device
from pdecode.models.backends import Backend
from pdecode.models.cache import Cache
from pdecode.models.config import Config
from pdecode.models.matrix import Matrix
from pdecode.models.paging import Paging
from pdecode.models.sharding import AnyMesh


class Feed(NamedTuple):
    """The layout of one pass. A token that sees nothing, not even itself, is padding."""

    tokens: Array  # [B, T]
    positions: Array  # [B, T]
    mask: Array  # [B, T, T] whether token i sees token j; all of them see their text's cache
    slots: Array | None = None  # [B, T] tokens of a block, on which a gated adapter acts
    masked: Array | None = None  # [B, T] slots whose token is not known yet
    before: Array | None = None  # [B, 1] the last cached token; needed where the feed opens with a mask
    # [B, runs] where each row packs several of the cache's texts: which of its own each equal run of tokens continues.
    owners: Array | None = None

    @staticmethod
    def chain(tokens: Array, starts: Array) -> "Feed":
        """Ordinary causal text from the positions `starts` [B]."""
        batch, width = tokens.shape
        mask = jnp.broadcast_to(jnp.tri(width, dtype=bool), (batch, width, width))
        return Feed(tokens, starts[:, None] + jnp.arange(width, dtype=jnp.int32), mask)

    def only(self, real: Array) -> "Feed":
        """With the tokens that are not `real` [B, T], or [B, 1], made padding."""
        return self._replace(mask=self.mask & real[:, :, None] & real[:, None, :])


class Output(NamedTuple):
    hidden: Array  # [B, T, E] ready for the head
    fresh: Any  # what `Model.commit` takes; every array is [L, B, T, ...]
    states: Array  # [B, T, n, E] after each of the layers that were asked for


class Model(Protocol):
    """A pytree."""

    @property
    def config(self) -> Config: ...
    @property
    def dtype(self) -> str: ...
    @property
    def mesh(self) -> AnyMesh | None: ...
    @property
    def device(self) -> Device: ...
    @property
    def backend(self) -> Backend: ...
    @property
    def paging(self) -> Paging: ...

    def located(self) -> Self:
        """With its device written down, for programs in which the traced weights would no longer tell."""

    def without_layers(self) -> Self:
        """For programs that run no pass. Calling one costs time for each array, even one that is never read."""

    def pass_cost(self, tokens: int) -> float:
        """In units of reading the weights."""

    def empty_cache(self, pages: Sequence[int], shards: int) -> Cache:
        """With so many pages in each pool, on each of `shards` along the mesh's `data`, and no rows yet."""

    def forward(self, cache: Cache | None, feed: Feed, layers: Sequence[int] = (), remat: bool = False) -> Output:
        """One pass, which only reads the cache."""

    def commit(
        self, cache: Cache, fresh: Any, counts: Array, offsets: Array | None = None, owners: Array | None = None
    ) -> Cache:
        """Adds `counts` tokens of a pass to each text: those whose `offsets` [B, T] are lower, or else the first."""

    def logits(self, hidden: Array) -> Array:
        """[..., V] float32."""

    # A head that skips part of the product needs the pieces of `logits`.
    @property
    def output(self) -> Matrix: ...
    def cap(self, logits: Array) -> Array: ...
    def by_token(self, values: Array) -> Array: ...
