"""Paged attention under a block mask. `pallas_kernels.attention.inputs` states what it computes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels import samples
from pallas_kernels.attention import Inputs, Store, reference
from pallas_kernels.launch import power_of_two
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.context import ForwardContext
from pdecode.ops.operation import Operation
from pdecode.ops.trial import Trial, budget_of

Plans = dict[str, Any]  # It holds each back end's form of the mask.

_TRIED_CONTEXT = 2500  # tokens of the longest text in a trial
_MOST_QUERIES = 1024  # new tokens of all its rows
_MOST_TRIED = 2**16  # cached tokens of all its rows


class Scoring(NamedTuple):
    """What a layer does to its attention's scores, beside the softmax."""

    window: int | None = None
    sinks: bool = False
    cap: float | None = None
    aligned: str | None = None  # For an invariant model it says what the pass holds: "chains" or "trees".


@dataclass(frozen=True)
class AttentionKernel:
    """A `Kernel` that can also say why it does not serve, for `pdecode info`.

    Attributes:
        run: Takes the `Backend`, `Inputs`, the sinks and the `Plans`, with the setting `scoring`.
        lacks: Takes the `Backend`, the head size, the type and the `Scoring`. It returns what it misses, or None.
        plan: Takes the `Backend`, `Inputs` and the `Scoring`. It returns what all layers with those can share.
        takes: Takes the `Backend` and one shard's `Inputs`, and returns whether their shapes allow it.
        gathers: Whether it first copies the pages together. The automatic choice allows that only where it can pay.
    """

    run: Callable[..., Array]
    lacks: Callable[..., str | None]
    plan: Callable[..., Any] | None = None
    takes: Callable[[Backend, Inputs], bool] = lambda *_: True
    gathers: bool = False
    optional = False

    def favoured(self, *_: Any, **__: Any) -> bool:
        return True

    def supports(self, backend: Backend, inputs: Inputs, scoring: Scoring) -> bool:
        lacking = self.lacks(backend, inputs.keys.shape[3], jnp.dtype(inputs.queries.dtype), scoring)
        pays = backend.asked != "auto" or not self.gathers or inputs.worth_gathering
        return not lacking and pays and self.takes(backend, inputs)


def needs(head_dim: int, dtype: Any, backend: Backend, scoring: Scoring) -> dict[str, str | None]:
    """Returns what each back end needs of a model and does not find in this one."""
    return {name: x.lacks(backend, head_dim, jnp.dtype(dtype), scoring) for name, x in ATTENTION.kernels.items()}


def plan(context: ForwardContext, inputs: Inputs, scoring: Scoring, rows_axis: str | None = None) -> Plans:
    """Returns the kernels' masks, which a pass's layers with one window share. Queries and keys may be shapes."""
    backend, mesh, specs = context.backend, context.mesh, _specs(inputs, context.mesh, rows_axis)
    chosen = ATTENTION.choose(backend, mesh, sharding.shard_outlines(inputs, mesh, specs), scoring=scoring)
    names = [name for name in chosen if ATTENTION.kernels[name].plan]
    shards = inputs.keys.shape[2] // sharding.share(mesh, "model", inputs.keys.shape[2])

    def of_shard(mask: Array, positions: Array, store: Store | None) -> Plans:
        queries, keys = (x.shape[2] // shards for x in inputs[:2])
        own = outline((queries, keys, inputs.keys.shape[3]), inputs.keys.dtype, mask, positions, inputs.layer, store)
        return {name: ATTENTION.kernels[name].plan(backend, own, scoring) for name in names}

    on_shards = sharding.per_shard(of_shard, mesh, (specs.mask, specs.positions, specs.store), specs.mask)
    return on_shards(inputs.mask, inputs.positions, inputs.store) if names else {}


def outline(heads: tuple[int, int, int], dtype: Any, mask: Array, *rest: Any) -> Inputs:
    """Returns `Inputs` with mere shapes for so many query heads and KV heads, of such a size."""
    queries, keys = (jax.ShapeDtypeStruct((*mask.shape[:2], count, heads[2]), dtype) for count in heads[:2])
    return Inputs(queries, keys, keys, mask, *rest)  # type: ignore[arg-type]


def attend(
    context: ForwardContext, inputs: Inputs, sinks: Any, plans: Plans, scoring: Scoring, rows_axis: str | None = None
) -> Array:
    """Returns [B, T, H, D]. `sinks` is [H] or None, and `rows_axis` is the mesh axis that the rows are split over."""
    backend, mesh, specs = context.backend, context.mesh, _specs(inputs, context.mesh, rows_axis)

    def on_shards(kernel: Callable) -> Callable:
        return sharding.per_shard(kernel, mesh, (specs, P(specs.keys[2]), specs.mask), specs.keys)

    plain = on_shards(functools.partial(_reference, backend, scoring=scoring))
    own = sharding.shard_outlines(inputs, mesh, specs)
    return ATTENTION.select(backend, mesh, plain, on_shards, own, scoring=scoring)(inputs, sinks, plans)


def with_sinks(attention: Callable, sinks: Array | None) -> Array:
    """Runs an `attention` that can also give the log-sum-exp of its scores, and lets the sinks take their share."""
    if sinks is None:
        return attention()
    result, log_totals = attention(with_log_totals=True)
    return (result * jax.nn.sigmoid(log_totals - sinks)[..., None]).astype(result.dtype)


def _reference(backend: Backend, inputs: Inputs, sinks: Array | None, plans: Plans, scoring: Scoring) -> Array:
    run = functools.partial(reference.attend, inputs, scoring.window, scoring.cap, wide=backend.device.wide)
    return with_sinks(run, sinks)


def _trial(backend: Backend, inputs: Inputs, scoring: Scoring) -> Trial:
    (batch, tokens, heads, size), key_heads = inputs.queries.shape, inputs.keys.shape[2]
    dtype, cached = inputs.queries.dtype, inputs.store and inputs.store.keys.dtype
    run_size, tokens = power_of_two(tokens // inputs.runs), budget_of(tokens)
    scoring = scoring._replace(aligned="chains") if scoring.aligned and tokens > 32 else scoring
    runs = 1 if inputs.runs == 1 else max(tokens // run_size, 1)
    batch = min(budget_of(batch), _MOST_QUERIES // tokens)
    chain = tokens > 32 or scoring.aligned == "chains"
    longest = min(_TRIED_CONTEXT, _MOST_TRIED // (batch * runs))

    def sample() -> tuple[Array, Inputs]:
        lengths = longest - 171 * np.arange(batch * runs).reshape(batch, runs) % longest
        own = samples.attention(tokens, lengths, heads, key_heads, size, backend.device.page_size, dtype, chain)
        return own.queries, own._replace(store=None) if cached is None else samples.held_as(
            own, cached, backend.device.lanes
        )

    def run(backend: Backend, queries: Array, inputs: Inputs) -> Array:
        context, sinks = ForwardContext(dtype.name, backend, None), jnp.linspace(0, 9, heads) if scoring.sinks else None
        found = attend(context, inputs._replace(queries=queries), sinks, plan(context, inputs, scoring), scoring)
        return jnp.where(inputs.mask.any(2)[..., None, None], found, 0)

    sizes = f"{batch} rows of {tokens} tokens in {runs} runs, {heads} over {key_heads} heads of {size}"
    title = f"attention in {dtype} ({sizes}, a cache in {cached}, {scoring})"
    return Trial(title, run, sample, max(4 * jnp.finfo(dtype).eps, 1e-3))


def _specs(inputs: Inputs, mesh: sharding.AnyMesh | None, rows: str | None) -> Any:
    """Where the KV heads do not divide the `model` axis, every shard computes them all."""
    heads = sharding.axis_for(mesh, "model", inputs.keys.shape[2])
    new, stored = P(rows, None, heads), P(None, rows, heads)
    store = inputs.store and Store(stored, stored, P(rows), P(rows))  # type: ignore[arg-type]
    return Inputs(new, new, new, P(rows), P(rows), P(), store)  # type: ignore[arg-type]


ATTENTION = Operation(_trial, "attention")
