"""The memory that a decode takes on each device, calculated before anything is compiled."""

import bisect
from dataclasses import dataclass

import jax

from pdecode.decoding.loop import Decoder, Shape
from pdecode.models import Transformer, sharding
from pdecode.models.blueprint import bytes_per_device
from pdecode.models.memory import cache_bytes, check_fits, share, weight_bytes

_MOST_ROWS = 2**24
_LOGIT_COPIES = 3  # as they are, after the penalties, and as the cut-offs weigh them


@dataclass(frozen=True)
class Footprint:
    model: Transformer
    weights: int
    draft_tables: int
    head_index: int
    together: bool  # whether all rows are prefilled at once; otherwise they enter one for each shard of `data`

    @staticmethod
    def of(decoder: Decoder, together: bool = False, weights: int | None = None) -> "Footprint":
        model = decoder.model
        index = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(decoder.head))
        tables = bytes_per_device(jax.eval_shape(lambda: decoder.method.new_memory(model)))
        index //= sharding.axis_size(model.mesh, "model")
        return Footprint(model, weight_bytes(model) if weights is None else weights, tables, index, together)

    def parts(self, rows: int, shape: Shape) -> dict[str, int]:
        """The scratch is an estimate: the compiler decides it."""
        model, config = self.model, self.model.config
        entering = rows if self.together else min(sharding.axis_size(model.mesh, "data"), rows)
        own, chunk = share(model, "data", rows), min(model.device.chunk_size(entering), shape.text)

        activations = 4 * (3 * share(model, "model", config.mlp_width) + 4 * config.width)
        read = share(model, "data", entering) * chunk
        prefill = read * activations + 2 * cache_bytes(model, entering, chunk)
        # A drafter with tables learns from the logits of a whole chunk.
        scored = max(_LOGIT_COPIES * max(own, model.device.free_width), read if self.draft_tables else 0)
        logits = 4 * share(model, "model", config.vocab) * scored
        arriving = cache_bytes(model, entering, shape.cache) if entering < rows else 0
        return {
            "weights": self.weights,
            "cache": cache_bytes(model, rows, shape.cache),
            "tables": self.draft_tables + self.head_index + own * (config.vocab + 4 * shape.text + 8 * shape.outputs),
            "scratch": prefill + logits + arriving,
        }

    def largest_batch(self, shape: Shape, reserved: int = 0) -> int | None:
        """The most rows that fit beside `reserved` bytes, in whole shards of `data`; None if the memory is unknown."""
        memory, step = self.model.device.memory, sharding.axis_size(self.model.mesh, "data")
        if memory is None:
            return None
        batches = range(step, _MOST_ROWS, step)
        return step * bisect.bisect(batches, memory - reserved, key=lambda rows: sum(self.parts(rows, shape).values()))

    def check(self, rows: int, shape: Shape) -> None:
        parts = self.parts(rows, shape)
        if sum(parts.values()) <= (self.model.device.memory or sum(parts.values())):
            return
        largest = self.largest_batch(shape)
        remedy = f"The largest batch that fits is {largest}." if largest else "Not even one row fits."
        remedy += " Shorter texts, weights='int8' or a mesh leave more room."
        check_fits(self.model.device, parts, f"A run with a cache for {rows} rows of {shape.text} tokens needs", remedy)
