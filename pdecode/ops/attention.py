"""Paged attention under a block mask. `pallas_kernels.attention.inputs` states what it computes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels import samples
from pallas_kernels.attention import Inputs, Store, reference
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.context import ForwardContext
from pdecode.ops.operation import Operation
from pdecode.ops.self_test import SelfTest

Plans = dict[str, Any]  # It holds each back end's form of the mask.

# The self-test's cases go from the number of tokens and the window to the cached length of each run. They are one token
# of many rows, a tree in a window, and a chunk of prefill, whole and packed.
SELF_TEST_CASES = {
    (1, None): [[170 * row + 1] for row in range(16)],
    (40, 300): [[2500], [7]],
    (256, None): [[1500], [0]],
    (128, None): [[700, 64]],
}


class Scoring(NamedTuple):
    """What a layer does to its attention's scores, beside the softmax."""

    window: int | None = None
    sinks: bool = False
    cap: float | None = None


@dataclass(frozen=True)
class AttentionKernel:
    """A `Kernel` that can also say why it does not serve, for `pdecode info`.

    Attributes:
        run: Takes the `Backend`, `Inputs`, the sinks and the `Plans`, with the setting `scoring`.
        lacks: Takes the `Backend`, the head size, the type and the `Scoring`. It returns what it misses, or None.
        plan: Takes the `Backend`, `Inputs` and the window. It returns what all layers with that window can share.
        pays: Takes `Inputs`, and returns whether the automatic choice should use it for them.
    """

    run: Callable[..., Array]
    lacks: Callable[..., str | None]
    plan: Callable[..., Any] | None = None
    pays: Callable[[Inputs], bool] = lambda _: True
    optional = False

    def supports(self, backend: Backend, inputs: Inputs, scoring: Scoring) -> bool:
        lacking = self.lacks(backend, inputs.keys.shape[3], jnp.dtype(inputs.queries.dtype), scoring)
        return not lacking and (backend.asked != "auto" or self.pays(inputs))


def needs(head_dim: int, dtype: Any, backend: Backend, scoring: Scoring) -> dict[str, str | None]:
    """Returns what each back end needs of a model and does not find in this one."""
    return {name: x.lacks(backend, head_dim, jnp.dtype(dtype), scoring) for name, x in ATTENTION.kernels.items()}


def plan(context: ForwardContext, inputs: Inputs, scoring: Scoring, rows_axis: str | None = None) -> Plans:
    """Returns the kernels' masks, which a pass's layers with one window share. Queries and keys may be shapes."""
    backend, mesh, specs = context.backend, context.mesh, _specs(inputs, context.mesh, rows_axis)
    names = [name for name in ATTENTION.choose(backend, mesh, inputs, scoring=scoring) if ATTENTION.kernels[name].plan]
    shards = inputs.keys.shape[2] // sharding.share(mesh, "model", inputs.keys.shape[2])

    def of_shard(mask: Array, positions: Array, store: Store | None) -> Plans:
        queries, keys = (x.shape[2] // shards for x in inputs[:2])
        own = outline((queries, keys, inputs.keys.shape[3]), inputs.keys.dtype, mask, positions, inputs.layer, store)
        return {name: ATTENTION.kernels[name].plan(backend, own, scoring.window) for name in names}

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
    return ATTENTION.select(backend, mesh, plain, on_shards, inputs, scoring=scoring)(inputs, sinks, plans)


def with_sinks(attention: Callable, sinks: Array | None) -> Array:
    """Runs an `attention` that can also give the log-sum-exp of its scores, and lets the sinks take their share."""
    if sinks is None:
        return attention()
    result, log_totals = attention(with_log_totals=True)
    return (result * jax.nn.sigmoid(log_totals - sinks)[..., None]).astype(result.dtype)


def _reference(backend: Backend, inputs: Inputs, sinks: Array | None, plans: Plans, scoring: Scoring) -> Array:
    run = functools.partial(reference.attend, inputs, scoring.window, scoring.cap, wide=backend.device.wide)
    return with_sinks(run, sinks)


def _self_test(backend: Backend, inputs: Inputs, scoring: Scoring) -> SelfTest:
    (_, _, heads, size), dtype = inputs.queries.shape, jnp.dtype(inputs.queries.dtype)
    group = heads // inputs.keys.shape[2]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def result(run: Callable, window: int | None, sample: Inputs) -> Array:
        sinks = jnp.linspace(0, 9, 2 * group) if scoring.sinks else None
        found = run(backend, sample, sinks, {}, scoring=scoring._replace(window=window))
        return jnp.where(sample.mask.any(2)[..., None, None], found, 0)

    def results(name: str) -> Iterator[tuple[Array, Array]]:
        for (tokens, window), lengths in SELF_TEST_CASES.items():
            sample = samples.attention(tokens, lengths, 2 * group, 2, size, backend.device.page_size, dtype)
            if name != "cudnn" or sample.runs == 1 < tokens:
                yield result(ATTENTION.kernels[name].run, window, sample), result(_reference, window, sample)

    extras = ", with sinks" * scoring.sinks + ", with a soft cap" * bool(scoring.cap)
    title = f"attention ({dtype}, groups of {group} heads of {size}{extras})"
    return SelfTest(title, results, max(4 * jnp.finfo(dtype).eps, 1e-3))


def _specs(inputs: Inputs, mesh: sharding.AnyMesh | None, rows: str | None) -> Any:
    """Where the KV heads do not divide the `model` axis, every shard computes them all."""
    heads = sharding.axis_for(mesh, "model", inputs.keys.shape[2])
    new, stored = P(rows, None, heads), P(None, rows, heads)
    store = inputs.store and Store(stored, stored, P(rows), P(rows))  # type: ignore[arg-type]
    return Inputs(new, new, new, P(rows), P(rows), P(), store)  # type: ignore[arg-type]


ATTENTION = Operation(_self_test)
