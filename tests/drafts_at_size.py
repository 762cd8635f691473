"""Drafts at their published sizes for Qwen3-8B, with few layers and no values, for programs that are only compiled."""

import dataclasses

from pdecode.models.blueprint import Storage, blueprint
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.dspark import DSpark
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.drafts.pard import Pard
from pdecode.models.drafts.plans import VOCAB_AXES, reader_parts
from pdecode.models.drafts.small_model import SmallModel

LAYERS = 2


def plan(kind, model):
    target, storage = model.config, Storage.of(model, "bfloat16")
    layers = 1 if kind == "EAGLE-3" else LAYERS
    config = dataclasses.replace(target, windows=target.windows[:layers], ropes=target.ropes[:layers], mask_token=9)
    if kind in ("model", "PARD"):
        small = blueprint(dataclasses.replace(config, width=1024, heads=16, mlp_width=3072, tied=True), storage)
        return (Pard if kind == "PARD" else SmallModel)(small)
    if kind == "EAGLE-3":
        parts = reader_parts(config, target, (0, 1, 2), storage, 32_000, inputs=2)
        return Eagle(**parts, head=storage.matrix(VOCAB_AXES, (32_000, target.width)))
    parts = reader_parts(config, target, (0, 1, 2), storage, target.vocab) | {"ordered": (False,) * layers}
    if kind == "DFlash":
        return DFlash(**parts)
    markov = storage.matrix(VOCAB_AXES, (target.vocab, 256))
    confidence = storage.matrix(("width", "width"), (1, target.width + 256), bias=True)
    return DSpark(**parts, slots=7, shifted=True, markov_in=markov, markov_out=markov, confidence=confidence)
