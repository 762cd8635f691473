"""What the engine adds to a decoder unasked, because it is exact and saves time."""

from typing import Any

import jax
import numpy as np

from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter
from pdecode.decoding.methods.choice import follows_load, narrowed_for
from pdecode.decoding.methods.recycling import Recycling
from pdecode.devices import tuning
from pdecode.engine.extras import Extras
from pdecode.engine.plans import Limits
from pdecode.engine.primed import first_tables
from pdecode.engine.runner import Decoders
from pdecode.head import AutomaticHead
from pdecode.head.timing import seconds_by_head
from pdecode.loading.heads import blank_head, build_default_head, stored_head
from pdecode.loading.language_model import LanguageModel
from pdecode.models import PagedModel
from pdecode.options import Options

_GROWTH = 4  # An engine's batch sizes are the powers of this, and its own.
_SMALLEST_HEAD = 2**24  # bytes; the bounds cost about as much as reading a quarter of that
_LEAST_SHARE = 0.04  # of all the weights
_MOST_TIME = 0.9  # of the dense head's, for the sketch to be worth its memory on an accelerator


def decoders_for(
    lm: LanguageModel, options: Options, widest: Decoder, limits: Limits, open_ended: bool, extras: Extras
) -> Decoders:
    """A call has as many rows as its work needs, and so one batch size. An `open_ended` engine has several."""
    shards, rows = limits.shards, limits.rows // limits.shards

    def for_load(size: int, busy: int | None) -> Decoder:
        """Returns the decoder for a batch size at which so many rows are typically `busy`."""
        own = widest
        if follows_load(options.method):
            own = widest.replace(method=narrowed_for(widest.method, widest.model, busy and busy * shards))
        return with_its_head(lm, options, own, size * shards, extras)

    if not open_ended:
        only = with_its_head(lm, options, widest, limits.rows, extras)
        return Decoders(only, {rows: only}, for_load(rows, None) if limits.beside_decoding else only)
    sizes = [*(_GROWTH**power for power in range(rows.bit_length()) if _GROWTH**power < rows), rows]
    by_rows = {size: for_load(size, -(-size // 2)) for size in sizes}
    return Decoders(widest.replace(head=by_rows[rows].head), by_rows, for_load(rows, None))


def with_its_head(lm: LanguageModel, options: Options, decoder: Decoder, rows: int, extras: Extras) -> Decoder:
    """Adds the certified head where it pays.

    The sketch halves the bytes of the head but not its arithmetic, so on a CPU it pays while a pass waits for memory.
    An accelerator's tuning tells whether it pays there.

    It is not built again for each update of the weights. It stays in the program, and is passed over while it is stale.
    """
    if (model := decoder.model).has_own_head:
        return decoder
    matrix = model.output
    free = options.method is None and options.head is None and isinstance(decoder.method, Drafter)
    large = matrix.weight.nbytes >= max(_SMALLEST_HEAD, _LEAST_SHARE * lm.weight_bytes)
    if not (free and large and matrix.scale is None and matrix.lora is None and model.mesh is None):
        return decoder
    if not (model.skips_padding or model.device.present) or model.pass_cost(2 * rows) > 1.2 * model.pass_cost(1):
        return decoder
    lineage = lm.lineage
    if not lineage.has_real_head and not lm.updated:
        real = extras.get("Building the head's index", lambda: stored_head(lm), lambda: build_default_head(lm))
        lineage.head, lineage.has_real_head = real or lineage.head or blank_head(lm), real is not None
    if (head := lineage.head) is None:
        return decoder
    stale = not lineage.has_real_head or not np.array_equal(jax.device_get(head.fingerprint), lm.head_fingerprint)
    automatic = AutomaticHead(head, jax.device_put(np.bool_(stale), head.fingerprint.sharding))
    if model.device.present and not _is_faster(model, automatic, rows * decoder.method.pass_width, stale):
        return decoder
    return decoder.replace(head=automatic)


def _is_faster(model: PagedModel, head: AutomaticHead, tokens: int, stale: bool) -> bool:
    """An accelerator picks a token at every node of a pass, and so is timed with that many."""
    weight = model.output.weight
    title = f"heads of {weight.dtype}{weight.shape} for {tokens} tokens in {model.dtype}, by {model.kernels}"
    seconds = tuning.timings(title, None if stale else lambda: seconds_by_head(model, head, tokens))
    return seconds is not None and seconds["certified"] < _MOST_TIME * seconds["dense"]


def first_memory(lm: LanguageModel, decoder: Decoder, extras: Extras) -> Any:
    if not isinstance(decoder.method, Recycling) or not getattr(decoder.method, "recycle", True):
        return None
    return first_tables(lm, extras)
