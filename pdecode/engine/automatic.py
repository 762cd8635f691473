"""What the engine adds to a decoder unasked, because it is exact and saves time."""

import weakref
from typing import Any

from pdecode.clock import preparing
from pdecode.decoding import widths
from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter
from pdecode.decoding.methods.recycling import Recycling
from pdecode.engine.primed import first_tables
from pdecode.head import GreedyHead
from pdecode.loading.heads import kept_head
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options

_HEADS = weakref.WeakKeyDictionary[LanguageModel, GreedyHead]()
_SMALLEST_HEAD = 2**24  # bytes; the bounds cost about as much as reading a quarter of that
_LEAST_SHARE = 0.04  # of all the weights


def with_its_head(lm: LanguageModel, options: Options, decoder: Decoder, rows: int) -> Decoder:
    """The sketch halves the bytes of the head but not its arithmetic, so it pays while a pass waits for memory."""
    model, matrix = decoder.model, decoder.model.output
    free = options.method is None and options.head is None and isinstance(decoder.method, Drafter)
    large = matrix.weight.nbytes >= max(_SMALLEST_HEAD, _LEAST_SHARE * lm.weight_bytes)
    if not (free and large and matrix.scale is None and matrix.lora is None and model.mesh is None):
        return decoder
    if not widths.skips_padding(model) or model.pass_cost(2 * rows) > 1.2 * model.pass_cost(1):
        return decoder
    if lm not in _HEADS:
        with preparing():
            _HEADS[lm] = GreedyHead(kept_head(lm))
    return decoder.replace(head=_HEADS[lm])


def first_memory(lm: LanguageModel, decoder: Decoder) -> Any:
    if not isinstance(decoder.method, Recycling) or not getattr(decoder.method, "recycle", True):
        return None
    return first_tables(lm)
