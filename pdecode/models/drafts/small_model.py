"""A smaller model with the same tokens, as a draft (arXiv 2211.17192). Each guess is one of its passes."""

from collections.abc import Sequence
from typing import Any

from flax import struct
from jax import Array

from pdecode.models.cache import Cache
from pdecode.models.layer import Layer
from pdecode.models.matrix import Matrix
from pdecode.models.paging import PoolShape, StateShape
from pdecode.models.protocol import Feed, Guess
from pdecode.models.transformer import Transformer


class SmallModel(struct.PyTreeNode):
    model: Transformer
    depth: int = struct.field(pytree_node=False, default=16)

    target_layers, vocabulary, agreement = (), None, 0.75

    @property
    def blanks(self) -> int:
        return 0

    @property
    def guess_cost(self) -> float:
        return 1.0

    @property
    def pools(self) -> tuple[PoolShape | StateShape, ...]:
        return self.model.pools

    def weights_read(self, target: Transformer) -> tuple[Sequence[Layer], Matrix]:
        return self.model.layers, self.model.output

    def follow(self, target: Transformer, cache: Cache, feed: Feed, states: Array) -> tuple[Any, Array]:
        hidden, fresh, _ = self._beside(target).forward(cache, self._known(feed))
        return fresh, hidden

    def open(self, target: Transformer, cache: Cache, root: Feed, output: Any) -> tuple[Guess, None]:
        return Guess(self._beside(target).logits(output)), None

    def guess(self, target: Transformer, cache: Cache, tree: Feed, inherited: Array | None, context: None) -> Guess:
        model = self._beside(target)
        return Guess(model.logits(model.forward(cache, self._known(tree)).hidden))

    def _beside(self, target: Transformer) -> Transformer:
        return self.model.replace(target=target.device, kernels=target.kernels)

    def _known(self, feed: Feed) -> Feed:
        """The two vocabularies may be padded to different sizes."""
        return feed._replace(tokens=feed.tokens.clip(0, self.model.config.vocab - 1))
