"""The model's one attention operation: the device's kernel, on each shard."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels import samples
from pallas_kernels.attention import Inputs, Store, cudnn, mosaic, reference, tpu, triton
from pdecode import native
from pdecode.models import sharding
from pdecode.models.backends import Backend, dispatch
from pdecode.models.trials import Trial

Plans = dict[str, Any]  # by kernel

_PALLAS = {"tpu": tpu, "mosaic": mosaic, "triton": triton}
# Each run's length, by tokens and window: one token of many rows, a tree in a window, and a chunk, whole and packed.
_TRIED = {
    (1, None): [[170 * row + 1] for row in range(16)],
    (40, 300): [[2500], [7]],
    (256, None): [[1500], [0]],
    (128, None): [[700, 64]],
}


class Scoring(NamedTuple):
    """What a model does to its attention's scores, beside the softmax."""

    sinks: bool = False
    cap: float | None = None


def needs(head_size: int, dtype: Any, backend: Backend, scoring: Scoring) -> dict[str, str | None]:
    """What each kernel needs of a model and does not find in this one."""
    dtype = jnp.dtype(dtype)
    return {
        "native": None if head_size % 8 == 0 and dtype == jnp.float32 else "float32, and heads of 8, 16, 24, ...",
        "tpu": None,
        "mosaic": mosaic.lacks(head_size, dtype, backend.chip),
        "triton": triton.lacks(head_size),
        "cudnn": "attention without sinks or a soft cap" if any(scoring) else cudnn.lacks(head_size, dtype),
    }


def plan(
    inputs: Inputs, scoring: Scoring, window: int | None, backend: Backend, mesh: sharding.AnyMesh | None, rows: Any
) -> Plans:
    """The kernels' masks, which all of a pass's layers with this window share. Queries and keys may be mere shapes."""
    chosen = backend.choose(_usable(inputs, scoring, backend, mesh), _trial(inputs, scoring, backend))
    specs, names = _specs(inputs, mesh, rows), [name for name in chosen if name in _PALLAS]
    shards = inputs.keys.shape[2] // sharding.share(mesh, "model", inputs.keys.shape[2])

    def of_shard(mask: Array, positions: Array, store: Store | None) -> Plans:
        queries, keys = (
            jax.ShapeDtypeStruct((*positions.shape, x.shape[2] // shards, x.shape[3]), x.dtype) for x in inputs[:2]
        )
        own = Inputs(queries, keys, keys, mask, positions, inputs.layer, store)  # type: ignore[arg-type]
        return {name: _PALLAS[name].plan(own, window, **backend.tuning(name)) for name in names}

    on_shards = sharding.per_shard(of_shard, mesh, (specs.mask, specs.positions, specs.store), specs.mask)
    return on_shards(inputs.mask, inputs.positions, inputs.store) if names else {}


def attend(
    inputs: Inputs,
    sinks: Array | None,
    cap: float | None,
    plans: Plans,
    window: int | None,
    backend: Backend,
    mesh: sharding.AnyMesh | None,
    rows: Any,
) -> Array:
    """Returns [B, T, H, D]. `rows` is the mesh axis that the rows are split over, or None."""
    scoring = Scoring(sinks is not None, cap)
    specs, usable = _specs(inputs, mesh, rows), _usable(inputs, scoring, backend, mesh)

    def on_shards(name: str) -> Callable:
        run = functools.partial(_run, name, window, cap, backend)
        return sharding.per_shard(run, mesh, (specs, P(specs.keys[2]), specs.mask), specs.keys)

    offered = {name: on_shards(name) if fits else None for name, fits in usable.items()}
    trial = _trial(inputs, scoring, backend)
    return dispatch(backend, on_shards("xla"), trial, **offered)(inputs, sinks, plans)


def _run(
    name: str,
    window: int | None,
    cap: float | None,
    backend: Backend,
    inputs: Inputs,
    sinks: Array | None,
    plans: Plans,
) -> Array:
    if name == "native":
        return native.attention(inputs, window, sinks, cap)
    if name == "cudnn":
        return cudnn.attend(inputs, window)
    if name == "xla":
        run = functools.partial(reference.attend, inputs, window, cap, wide=backend.device.wide)
    else:
        kernel = functools.partial(_PALLAS[name].attend, **backend.tuning(name))
        run = functools.partial(kernel, inputs, window, backend.interprets, plans.get(name), cap)
    if sinks is None:
        return run()
    result, log_totals = run(with_log_totals=True)
    return (result * jax.nn.sigmoid(log_totals - sinks)[..., None]).astype(result.dtype)


def _usable(inputs: Inputs, scoring: Scoring, backend: Backend, mesh: sharding.AnyMesh | None) -> dict[str, bool]:
    lacking = needs(inputs.keys.shape[3], inputs.queries.dtype, backend, scoring)
    usable = {name: not need and not sharding.is_foreign(mesh) for name, need in lacking.items()}
    return usable | {"cudnn": usable["cudnn"] and (backend.asked == "cudnn" or cudnn.pays(inputs))}


def _trial(inputs: Inputs, scoring: Scoring, backend: Backend) -> Trial:
    (_, _, heads, size), dtype = inputs.queries.shape, jnp.dtype(inputs.queries.dtype)
    group = heads // inputs.keys.shape[2]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def result(name: str, window: int | None, sample: Inputs) -> Array:
        sinks = jnp.linspace(0, 9, 2 * group) if scoring.sinks else None
        return jnp.where(
            sample.mask.any(2)[..., None, None], _run(name, window, scoring.cap, backend, sample, sinks, {}), 0
        )

    def results(name: str) -> Iterator[tuple[Array, Array]]:
        for (tokens, window), lengths in _TRIED.items():
            sample = samples.attention(tokens, lengths, 2 * group, 2, size, backend.device.page_size, dtype)
            if name != "cudnn" or sample.runs == 1 < tokens:
                yield result(name, window, sample), result("xla", window, sample)

    extras = ", with sinks" * scoring.sinks + ", with a soft cap" * bool(scoring.cap)
    title = f"attention ({dtype}, groups of {group} heads of {size}{extras})"
    return Trial(title, results, max(4 * jnp.finfo(dtype).eps, 1e-3))


def _specs(inputs: Inputs, mesh: sharding.AnyMesh | None, rows: Any) -> Any:
    """Where the key heads do not divide the `model` axis, every shard computes them all."""
    heads = sharding.axis_for(mesh, "model", inputs.keys.shape[2])
    new, stored = P(rows, None, heads), P(None, rows, heads)
    store = inputs.store and Store(stored, stored, P(rows), P(rows))  # type: ignore[arg-type]
    return Inputs(new, new, new, P(rows), P(rows), P(), store)  # type: ignore[arg-type]
