"""The memory that a decode takes on each device, calculated before anything is compiled."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.launch import power_of_two
from pallas_kernels.linear.reference import MOST_WIDENED
from pdecode import sharding
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.state import OCCURRENCE_SLOTS
from pdecode.models import CacheLayout, PagedModel, bytes_per_device, total_bytes
from pdecode.models.cache.layout import with_snapshots
from pdecode.models.memory import check_fits, weight_bytes
from pdecode.models.placement import is_quantised
from pdecode.program_cache import Program

_MOST_ROWS = 2**24
_WHOLE_QUESTION = 64  # tokens: a short one with its template, which a second chunk would read the weights again for
_LOGIT_COPIES = 3  # as they are, after the penalties, and as the cut-offs weigh them
_WIDENED_AT_ONCE = 3  # blocks of narrow weights


@Program
def new_memory(decoder: Decoder) -> Any:
    return decoder.method.new_memory(decoder.model)


@dataclass(frozen=True)
class Footprint:
    model: PagedModel
    layout: CacheLayout
    weights: int
    draft_tables: int
    head_index: int
    together: bool  # whether each row has a chunk of prefill to itself; otherwise a shard's rows share one
    pass_width: int
    follows_prompts: bool
    widens: bool  # whether plain JAX may write narrow weights out
    open_ended: bool = False  # whether it is an engine's

    @staticmethod
    def of(decoder: Decoder, together: bool = False, weights: int | None = None) -> "Footprint":
        model = decoder.model
        index = total_bytes(decoder.head)
        tables = bytes_per_device(new_memory.eval_shape(decoder))
        index //= sharding.axis_size(model.mesh, "model")
        weights = (weight_bytes(model) if weights is None else weights) + bytes_per_device(_arrays(decoder.method))
        widens = not model.backend.has_linear_kernel and is_quantised(model)
        of_method = decoder.method.pass_width, decoder.method.follows_prompts
        return Footprint(model, decoder.cache_layout, weights, tables, index, together, *of_method, widens)

    def prefill_budgets(self, rows: int, shape: Shape) -> tuple[int, ...]:
        """Returns the device's budgets for a shard of so many rows.

        A call has none that its prompts would not fill, and no small one, which would not earn back its compiling.
        """
        device, least, most = self.model.device, 0, power_of_two(rows * shape.text)
        if not self.open_ended:
            least = device.chunk_size(1)
            most = min(most, max(most // 8, _WHOLE_QUESTION, least))
        budgets = device.prefill_budgets(self.model.skips_padding)
        return tuple(sorted({min(max(budget, least), most) for budget in budgets}))

    def parts(self, rows: int, shape: Shape, pages: Sequence[int] | None = None) -> dict[str, int]:
        """`pages` are those of each pool on each device; by default, every row's text is full and its own.

        The scratch is an estimate: the compiler decides it.
        """
        model, config, layout = self.model, self.model.config, self.layout
        own, device = sharding.share(model.mesh, "data", rows), model.device
        chunk = device.chunk_size(rows) if self.together else self.prefill_budgets(own, shape)[-1]
        if pages is None:
            pages = [own * count for count in layout.held(shape.text, 0 if self.together else chunk)]
            states = own if self.together else with_snapshots(own)
            pages = [states if pool.recurrent else count for count, pool in zip(pages, layout.pools)]

        activations = 4 * 3 * sharding.share(model.mesh, "model", config.mlp.intermediate_size)
        activations += 4 * 4 * config.hidden_size
        activations += 4 * 4 * config.moe.top_k * config.hidden_size  # a round of experts has twice the usual room
        trees = own * self.pass_width
        at_once = max(min(chunk, shape.text) * own, trees) if self.together else chunk + trees
        new_kv = sum(pool.page_bytes for pool in layout.pools if not pool.recurrent) // layout.page_size
        if config.recurrence.layers:  # what each keeps for the commit, and what one needs while it runs
            key_heads, heads, keys, values = config.recurrence.delta or (0, 1, 0, config.hidden_size)
            steps = 4 * sharding.share(model.mesh, "model", 3 * key_heads * keys + 2 * heads * values)
            new_kv += steps * (len(config.recurrence.layers) + config.recurrence.kernel_size)
        prefill = at_once * (activations + 2 * new_kv + 8 * config.num_layers * config.per_layer_input_size)
        if self.widens:
            prefill += _WIDENED_AT_ONCE * MOST_WIDENED
        if model.invariant and not model.skips_padding:  # Each node, and each run of a chunk, gets its text's end.
            ends = (trees + at_once // device.run_size(False)) * (self.pass_width + 2 * layout.page_size)
            prefill += (
                ends * 2 * config.attention.num_kv_heads * config.attention.head_dim * jnp.dtype(model.dtype).itemsize
            )
        plain = _LOGIT_COPIES * max(own * max(2 * config.canvas, 1), model.device.free_width)
        wide = _LOGIT_COPIES * trees
        scored = max(plain, wide, at_once if self.follows_prompts else 0)  # It may learn from a chunk's logits.
        row = OCCURRENCE_SLOTS + 4 * shape.text + 8 * shape.outputs * self.together
        return {
            "weights": self.weights,
            "cache": layout.size(pages),
            "tables": self.draft_tables + self.head_index + own * row,
            "scratch": prefill + 4 * sharding.share(model.mesh, "model", config.vocab_size) * scored,
        }

    def largest_batch(self, shape: Shape) -> int | None:
        """Returns the most full rows that fit, in whole shards of `data`; None if the memory is unknown."""
        memory, step = self.model.device.memory, sharding.axis_size(self.model.mesh, "data")
        if memory is None:
            return None
        batches = range(step, _MOST_ROWS, step)
        return step * bisect.bisect(batches, memory, key=lambda rows: sum(self.parts(rows, shape).values()))

    def check(self, rows: int, shape: Shape, pages: Sequence[int] | None = None) -> None:
        parts = self.parts(rows, shape, pages)
        if sum(parts.values()) <= (self.model.device.memory or sum(parts.values())):
            return
        largest = self.largest_batch(shape)
        remedy = f"The largest batch that fits is {largest}." if largest else "Not even one row fits."
        remedy += " Shorter texts, weights='int8' or a mesh leave more room."
        check_fits(self.model.device, parts, f"A run with a cache for {rows} rows of {shape.text} tokens needs", remedy)


def _arrays(tree: object) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
