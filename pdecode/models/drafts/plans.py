"""The drafts that read a target's states, without their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from pdecode.models.blueprint import Storage
from pdecode.models.config import Config
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.drafts.reader import Reader
from pdecode.models.transformer import Transformer

VOCAB_AXES = ("vocab", "width")


def reader_parts(
    config: Config, target: Config, layers: Sequence[int], storage: Storage, vocab: int, inputs: int = 1
) -> dict[str, Any]:
    """A `Reader` of `vocab` tokens, but for its embedding and head. Its layers read so many `inputs`."""
    return {
        "fusion": storage.matrix(("width", "states"), (config.width, len(layers) * target.width)),
        "state_norm": storage.norm(config, config.width),
        "layers": (storage.layer(config, inputs=inputs),) * config.layers,
        "final_norm": storage.norm(config, config.width),
        "config": config,
        "target_layers": tuple(layers),
        "vocabulary": None if vocab == target.vocab else storage.array((vocab,), "int32"),
    }


@dataclass(frozen=True)
class Design:
    """A drafter that pdecode trains. It borrows the target's embedding and head, so it is small to store."""

    kind: str  # "eagle3" or "dflash"
    config: Config
    target_layers: tuple[int, ...]
    vocab: int
    slots: int  # the newest token and its drafts

    def plan(self, target: Config, storage: Storage) -> Reader:
        config, eagle = self.config, self.kind == "eagle3"
        parts = reader_parts(config, target, self.target_layers, storage, self.vocab, 2 if eagle else 1)
        parts["part_norms"] = (storage.norm(config, target.width),) * len(self.target_layers)
        if eagle:
            return Eagle(**parts, normed_residual=True, normed_feedback=True)
        mask, ordered = storage.array((config.width,)), (False,) * config.layers
        return DFlash(**parts, mask_embedding=mask, slots=self.slots, ordered=ordered)


def with_the_targets_head(draft: Reader, target: Transformer) -> Any:
    """A draft with fewer tokens and no head gets a copy of their rows in the target's."""
    if draft.head is not None or draft.vocabulary is None:
        return draft
    head, storage = target.output, Storage.of(target, target.output.weight.dtype.name)
    plan = storage.matrix(VOCAB_AXES, (len(draft.vocabulary), target.config.width))
    placed = jax.tree.map(lambda x: x.sharding, plan) if storage.mesh else None
    rows = jax.jit(lambda head, ids: jax.tree.map(lambda x: x[ids], head), out_shardings=placed)
    return draft.replace(head=rows(head, draft.vocabulary))
