"""What the engine adds to a decoder unasked, because it is exact and saves time."""

from typing import Any

import jax
import numpy as np

from pdecode.clock import preparing
from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter
from pdecode.decoding.methods.recycling import Recycling
from pdecode.engine.primed import first_tables
from pdecode.head import GreedyHead
from pdecode.loading.heads import kept_head
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options

_SMALLEST_HEAD = 2**24  # bytes; the bounds cost about as much as reading a quarter of that
_LEAST_SHARE = 0.04  # of all the weights


def with_its_head(lm: LanguageModel, options: Options, decoder: Decoder, rows: int) -> Decoder:
    """Adds the certified head where it pays.

    The sketch halves the bytes of the head but not its arithmetic, so it pays while a pass waits for memory.

    It is not built again for each update of the weights. It stays in the program, and is passed over while it is stale.
    """
    if (model := decoder.model).has_own_head:
        return decoder
    matrix = model.output
    free = options.method is None and options.head is None and isinstance(decoder.method, Drafter)
    large = matrix.weight.nbytes >= max(_SMALLEST_HEAD, _LEAST_SHARE * lm.weight_bytes)
    if not (free and large and matrix.scale is None and matrix.lora is None and model.mesh is None):
        return decoder
    if not model.skips_padding or model.pass_cost(2 * rows) > 1.2 * model.pass_cost(1):
        return decoder
    if lm.lineage.head is None and not lm.updated:
        with preparing():
            lm.lineage.head = kept_head(lm)
    if (head := lm.lineage.head) is None:
        return decoder
    stale = not np.array_equal(jax.device_get(head.fingerprint), lm.head_fingerprint)
    return decoder.replace(head=GreedyHead(head, jax.device_put(np.bool_(stale), head.fingerprint.sharding)))


def first_memory(lm: LanguageModel, decoder: Decoder) -> Any:
    if not isinstance(decoder.method, Recycling) or not getattr(decoder.method, "recycle", True):
        return None
    return first_tables(lm)
