"""What speculative decoding asks of a draft model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from pdecode.models.batch import ForwardBatch
from pdecode.models.cache import Cache, PoolSpec
from pdecode.ops import Linear


class Guess(NamedTuple):
    """What a draft expects after each of T tokens."""

    logits: Array  # [B, T, V'] spans the draft's vocabulary.
    trust: Array | None = None  # [B, T] says how far the draft expects the target to agree, if it can tell.
    carried: Array | None = None  # [B, T, E] is for a draft that guesses from a token and what its parent left.


class Draft(Protocol):
    """A pytree of weights that guesses what its target will say.

    It caches in pools of its own, under the target's lengths. What it stores for a token depends on no later one, so
    its pages are shared just as the target's are.

    Attributes:
        target_layers: The target's layers whose states it reads.
        pools: Its part of the cache.
        vocabulary: [V'] holds the target's id for each of its logits. It is None where they are the same.
        depth: The most tokens that it drafts in a row.
        blanks: The number of masks that it wants to `follow` after the newest token.
        guess_cost: The time of `guess`, as a share of the first pass. With 0, `open` gives every depth, and `guess` is
            never called.
        agreement: How often its first choice is the target's, as far as is known.
    """

    target_layers: tuple[int, ...]
    pools: tuple[PoolSpec, ...]
    vocabulary: Array | None
    depth: int
    blanks: int
    guess_cost: float
    agreement: float

    def weights_read(self, target: Any) -> tuple[Sequence[Any], Linear]:
        """Returns the layers and the head that one of its passes reads."""

    def follow(self, target: Any, cache: Cache, batch: ForwardBatch, states: Array) -> tuple[Any, Array | None]:
        """Returns what to commit for text whose `states` the target has given, and an output [B, T, E] or None."""

    def open(self, target: Any, cache: Cache, root: ForwardBatch, output: Array | None) -> tuple[Guess, Any]:
        """Returns its guesses for the first places after the newest token, and what `guess` gets as `opened`.

        The cache has all but that token, which is the `root`. `output` is `follow`'s, for it and the blanks.
        """

    def guess(self, target: Any, cache: Cache, tree: ForwardBatch, inherited: Array | None, opened: Any) -> Guess:
        """Returns its guesses after each node. `inherited` [B, T, E] is what their parents `carried`."""
