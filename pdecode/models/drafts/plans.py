"""The drafts that read a target's states, without their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from pdecode.models.config import ModelConfig
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.drafts.reader import Reader
from pdecode.models.layers.decoder import DecoderLayer
from pdecode.models.placement import Placement
from pdecode.models.transformer import Transformer

VOCAB_AXES = ("vocab", "width")


def reader_parts(
    config: ModelConfig, target: ModelConfig, layers: Sequence[int], placement: Placement, vocab: int, inputs: int = 1
) -> dict[str, Any]:
    """A `Reader` of `vocab` tokens, but for its embedding and head. Its layers read so many `inputs`."""
    return {
        "fusion": placement.linear(("width", "states"), (config.hidden_size, len(layers) * target.hidden_size)),
        "state_norm": placement.norm(config),
        "layers": tuple(DecoderLayer.abstract(placement, config, index, inputs) for index in range(config.num_layers)),
        "final_norm": placement.norm(config),
        "config": config,
        "target_layers": tuple(layers),
        "vocabulary": None if vocab == target.vocab_size else placement.array((vocab,), "int32"),
    }


@dataclass(frozen=True)
class Design:
    """A drafter that pdecode trains. It borrows the target's embedding and head, so it is small to store."""

    kind: str  # "eagle3" or "dflash"
    config: ModelConfig
    target_layers: tuple[int, ...]
    vocab: int
    slots: int  # the newest token and its drafts
    portable: bool = False  # Whether it has only parts that vLLM and SGLang have. Up to format version 2, none did.

    def plan(self, target: ModelConfig, placement: Placement) -> Reader:
        config, eagle = self.config, self.kind == "eagle3"
        parts = reader_parts(config, target, self.target_layers, placement, self.vocab, 2 if eagle else 1)
        if eagle or not self.portable:
            parts["part_norms"] = (placement.norm(config, target.hidden_size),) * len(self.target_layers)
        if eagle:
            return Eagle(**parts, normed_residual=not self.portable, normed_feedback=True)
        mask = None if self.portable else placement.array((config.hidden_size,))
        return DFlash(**parts, mask_embedding=mask, slots=self.slots, ordered=(False,) * config.num_layers)


def with_the_targets_head(draft: Reader, target: Transformer) -> Any:
    """A draft with fewer tokens and no head gets a copy of their rows in the target's."""
    if draft.head is not None or draft.vocabulary is None:
        return draft
    head, placement = target.output, Placement.of(target, target.output.weight.dtype.name)
    plan = placement.linear(VOCAB_AXES, (len(draft.vocabulary), target.config.hidden_size))
    placed = jax.tree.map(lambda x: x.sharding, plan) if placement.mesh else None
    rows = jax.jit(lambda head, ids: jax.tree.map(lambda x: x[ids], head), out_shardings=placed)
    return draft.replace(head=rows(head, draft.vocabulary))
