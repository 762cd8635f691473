"""A smaller model with the same tokens, as a draft (arXiv 2211.17192). Each guess is one of its passes."""

from collections.abc import Sequence
from typing import Any

from flax import struct
from jax import Array

from pdecode.models.batch import ForwardBatch
from pdecode.models.cache import Cache, PoolSpec
from pdecode.models.drafts.protocol import Guess
from pdecode.models.layers.decoder import DecoderLayer
from pdecode.models.transformer import Transformer
from pdecode.ops import Linear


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
    def pools(self) -> tuple[PoolSpec, ...]:
        return self.model.pools

    def weights_read(self, target: Transformer) -> tuple[Sequence[DecoderLayer], Linear]:
        return self.model.layers, self.model.output

    def follow(self, target: Transformer, cache: Cache, batch: ForwardBatch, states: Array) -> tuple[Any, Array]:
        hidden, new_kv, _ = self._beside(target).forward(cache, self._known(batch))
        return new_kv, hidden

    def open(self, target: Transformer, cache: Cache, root: ForwardBatch, output: Any) -> tuple[Guess, None]:
        return Guess(self._beside(target).logits(output)), None

    def guess(
        self, target: Transformer, cache: Cache, tree: ForwardBatch, inherited: Array | None, opened: None
    ) -> Guess:
        model = self._beside(target)
        return Guess(model.logits(model.forward(cache, self._known(tree)).hidden))

    def _beside(self, target: Transformer) -> Transformer:
        return self.model.replace(target=target.device, kernels=target.kernels)

    def _known(self, batch: ForwardBatch) -> ForwardBatch:
        """The two vocabularies may be padded to different sizes."""
        return batch._replace(tokens=batch.tokens.clip(0, self.model.config.vocab_size - 1))
