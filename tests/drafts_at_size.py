"""Drafts at their published sizes for Qwen3-8B, with few layers and no values, for programs that are only compiled."""

from pdecode.models import Placement, abstract_model
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.dspark import DSpark
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.drafts.pard import Pard
from pdecode.models.drafts.plans import VOCAB_AXES, reader_parts
from pdecode.models.drafts.small_model import SmallModel

LAYERS = 2


def plan(kind, model):
    target, placement = model.config, Placement.of(model, "bfloat16")
    layers = 1 if kind == "EAGLE-3" else LAYERS
    config = target.replace(windows=target.windows[:layers], ropes=target.ropes[:layers], mask_token=9)
    if kind in ("model", "PARD"):
        small = abstract_model(
            config.replace(hidden_size=1024, tied=True, attention={"num_heads": 16}, mlp={"intermediate_size": 3072}),
            placement,
        )
        return (Pard if kind == "PARD" else SmallModel)(small)
    if kind == "EAGLE-3":
        parts = reader_parts(config, target, (0, 1, 2), placement, 32_000, inputs=2)
        return Eagle(**parts, head=placement.linear(VOCAB_AXES, (32_000, target.hidden_size)))
    parts = reader_parts(config, target, (0, 1, 2), placement, target.vocab_size) | {"ordered": (False,) * layers}
    if kind == "DFlash":
        return DFlash(**parts)
    markov = placement.linear(VOCAB_AXES, (target.vocab_size, 256))
    confidence = placement.linear(("width", "width"), (1, target.hidden_size + 256), bias=True)
    return DSpark(**parts, slots=7, shifted=True, markov_in=markov, markov_out=markov, confidence=confidence)
