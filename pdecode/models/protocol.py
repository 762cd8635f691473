"""All that decoding and the engine know of a model, and of its draft."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.devices import Device
from pdecode.models.backends import Backend
from pdecode.models.cache import Cache
from pdecode.models.config import Config
from pdecode.models.matrix import Matrix
from pdecode.models.paging import Paging, PoolShape, StateShape
from pdecode.models.sharding import AnyMesh
from pdecode.models.spelling import Spelling


class Feed(NamedTuple):
    """The layout of one pass. A token that sees nothing, not even itself, is padding."""

    tokens: Array  # [B, T]
    positions: Array  # [B, T]
    mask: Array  # [B, T, T] whether token i sees token j; all of them see their text's cache
    slots: Array | None = None  # [B, T] tokens of a block, on which a gated adapter acts
    masked: Array | None = None  # [B, T] slots whose token is not known yet
    before: Array | None = None  # [B, 1] the last cached token; needed where the feed opens with a mask
    # [B, runs] where each row packs several of the cache's texts: which of its own each equal run of tokens continues.
    # Such a feed holds only chains, and so does one for a recurrent model that is given no cache.
    owners: Array | None = None
    expected: Array | None = None  # [B, T, E] marks a canvas to denoise: the `blend` of its last prediction, or zeros

    @staticmethod
    def chain(tokens: Array, starts: Array) -> "Feed":
        """Ordinary causal text from the positions `starts` [B]."""
        batch, width = tokens.shape
        mask = jnp.broadcast_to(jnp.tri(width, dtype=bool), (batch, width, width))
        return Feed(tokens, starts[:, None] + jnp.arange(width, dtype=jnp.int32), mask)

    def only(self, real: Array) -> "Feed":
        """With the tokens that are not `real` [B, T], or [B, 1], made padding."""
        return self._replace(mask=self.mask & real[:, :, None] & real[:, None, :])


def at_places(values: Any, places: Array) -> Any:
    """Each row's `values` [B, T, ...] at its `places` [B, ...], for every array of a pytree."""

    def take(x: Array) -> Array:
        at = places.reshape(len(x), -1, *[1] * (x.ndim - 2))
        return jnp.take_along_axis(x, at, 1, mode="clip").reshape(*places.shape, *x.shape[2:])

    return jax.tree.map(take, values)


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
    @property
    def draft(self) -> "Draft | None": ...
    @property
    def spelling(self) -> Spelling: ...
    @property
    def draft_cost(self) -> float:
        """The time of the draft's first pass, as a share of the model's."""

    def located(self) -> Self:
        """With its device written down, for programs in which the traced weights would no longer tell."""

    def without_layers(self) -> Self:
        """For programs that run no pass. Calling one costs time for each array, even one that is never read."""

    def without_draft(self) -> Self:
        """For methods that use none, so that its cache takes no room."""

    def pass_cost(self, tokens: int) -> float:
        """In units of reading the weights that one token needs."""

    def empty_cache(self, pages: Sequence[int], shards: int) -> Cache:
        """With so many pages in each pool, on each of `shards` along the mesh's `data`, and no rows yet."""

    def forward(self, cache: Cache | None, feed: Feed, layers: Sequence[int] = (), remat: bool = False) -> Output:
        """One pass, which only reads the cache. Negative `layers` count back, as far as the embeddings."""

    def commit(
        self, cache: Cache, fresh: Any, counts: Array, offsets: Array | None = None, owners: Array | None = None
    ) -> Cache:
        """Adds `counts` tokens of a pass to each text: those whose `offsets` [B, T] are lower, or else the first."""

    def logits(self, hidden: Array) -> Array:
        """[..., V] float32."""

    def blend(self, probabilities: Array) -> Array:
        """[..., E] the mean embedding under `probabilities` [..., V]."""

    # A head that skips part of the product needs the pieces of `logits`.
    @property
    def output(self) -> Matrix: ...
    def cap(self, logits: Array) -> Array: ...
    def by_token(self, values: Array) -> Array: ...


class Guess(NamedTuple):
    """What a draft expects after each of T tokens."""

    logits: Array  # [B, T, V'] over the draft's vocabulary
    trust: Array | None = None  # [B, T] how far the draft itself expects the target to agree; None if it cannot tell
    carried: Array | None = None  # [B, T, E] for a draft that guesses from a token and what its parent left


class Draft(Protocol):
    """A pytree of weights that guesses what its target will say.

    It caches in pools of its own, under the target's lengths. What it stores for a token depends on no later one, so
    its pages are shared just as the target's are.
    """

    @property
    def target_layers(self) -> tuple[int, ...]: ...
    @property
    def pools(self) -> tuple[PoolShape | StateShape, ...]: ...
    @property
    def vocabulary(self) -> Array | None:
        """[V'] the target's id for each of its logits; None where they are the same."""

    @property
    def depth(self) -> int:
        """The most tokens that it drafts in a row."""

    @property
    def blanks(self) -> int:
        """The masks that it wants to `follow` after the newest token."""

    @property
    def guess_cost(self) -> float:
        """Of `guess`, as a share of the first pass. 0: `open` gives every depth, and `guess` is never called."""

    @property
    def agreement(self) -> float:
        """How often its first choice is the target's, as far as is known."""

    def weights_read(self, target: Any) -> tuple[Sequence[Any], Matrix]:
        """The layers and the head of a pass."""

    def follow(self, target: Any, cache: Cache, feed: Feed, states: Array) -> tuple[Any, Array | None]:
        """What to commit for text whose `states` the target has given, and an output [B, T, E] if it has one."""

    def open(self, target: Any, cache: Cache, root: Feed, output: Array | None) -> tuple[Guess, Any]:
        """Its guesses for the first places after the newest token, and a context for `guess`.

        The cache has all but that token, which is the `root`. `output` is `follow`'s, for it and the blanks.
        """

    def guess(self, target: Any, cache: Cache, tree: Feed, inherited: Array | None, context: Any) -> Guess:
        """After each node. `inherited` [B, T, E] is what their parents `carried`."""
