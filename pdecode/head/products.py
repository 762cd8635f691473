"""The certified head's products: the platform's kernel, on each shard of the vocabulary."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import samples
from pallas_kernels.head import mosaic, reference, tpu, triton
from pdecode import native
from pdecode.models import Matrix, sharding
from pdecode.models.backends import Backend, dispatch
from pdecode.models.trials import Trial

_PALLAS = {"tpu": tpu, "mosaic": mosaic, "triton": triton}
_TRIED_VOCAB = 1000
_TOLERANCE = 1e-3  # these products round only in their float32 sums


def _pallas(operation: str, name: str, backend: Backend) -> Callable:
    return functools.partial(getattr(_PALLAS[name], operation), interpret=backend.interprets, **backend.tuning(name))


def _trial(operation: str, x: Array, weight: Array, backend: Backend, make: Callable[[], list[tuple]]) -> Trial:
    def results(name: str) -> Iterator[tuple[Any, Any]]:
        ours, theirs = jax.jit(_pallas(operation, name, backend)), jax.jit(getattr(reference, operation))
        return ((ours(*sample), theirs(*sample)) for sample in make())

    return Trial(f"{operation.replace('_', ' ')} ({x.dtype}, {weight.dtype}{list(weight.shape)})", results, _TOLERANCE)


def _sketch_samples(x: Array, codes: Array, shards: int) -> list[tuple]:
    vocab, bits = _TRIED_VOCAB + len(codes) // shards % 8, 8 * codes.shape[1] // x.shape[-1]
    return [samples.sketch(rows, vocab, x.shape[-1], bits, x.dtype) for rows in (1, 70)]


def _split(codes: Array) -> tuple[sharding.AnyMesh | None, str | None, int]:
    """The mesh, the axis that the vocabulary is split over, and into how many shards."""
    mesh = sharding.mesh_of(codes)
    vocab = sharding.axis_for(mesh, "model", len(codes))
    return mesh, vocab, sharding.axis_size(mesh, "model") if vocab else 1


def sketch_product(x: Array, codes: Array, scales: Array, backend: Backend) -> Array:
    """[B, ..., V] for x [B, ..., E]."""
    mesh, vocab, shards = _split(codes)

    def on_shards(kernel: Callable) -> Callable:
        def flattened(x: Array, codes: Array, scales: Array) -> Array:
            return kernel(x.reshape(-1, x.shape[-1]), codes, scales).reshape(*x.shape[:-1], -1)

        in_specs = (sharding.row_spec(mesh, x.shape), sharding.P(vocab), sharding.P(vocab))
        return sharding.per_shard(flattened, mesh, in_specs, sharding.row_spec(mesh, x.shape, vocab))

    usable = {
        "tpu": True,
        "mosaic": mosaic.supports_sketch(codes.shape[1], x.dtype, backend.chip),
        "triton": triton.supports(len(codes) // shards, x.shape[-1]),
    }
    return dispatch(
        backend,
        on_shards(reference.sketch_product),
        _trial("sketch_product", x, codes, backend, lambda: _sketch_samples(x, codes, shards)),
        native=on_shards(lambda x, codes, scales: native.matmul(x, [native.Weights(codes, scales)])[0]),
        **{name: on_shards(_pallas("sketch_product", name, backend)) if usable[name] else None for name in _PALLAS},
    )(x, codes, scales)


def sketch_bounds(x: Array, codes: Array, scales: Array, margins: tuple, backend: Backend) -> tuple[Array, Array]:
    """[B, V] twice, as `reference.sketch_bounds`. Only Mosaic has this in one kernel."""
    mesh, vocab, shards = _split(codes)

    def in_two_steps(x: Array, codes: Array, scales: Array, *margins: Array) -> tuple[Array, Array]:
        return reference.around(sketch_product(x, codes, scales, backend), *margins)

    def make() -> list[tuple]:
        return [(*each, *samples.margins(len(each[0]), len(each[1]))) for each in _sketch_samples(x, codes, shards)]

    rows, tokens, offered = sharding.row_spec(mesh, x.shape), sharding.P(vocab), {}
    if mosaic.supports_sketch(codes.shape[1], x.dtype, backend.chip):
        specs = (rows, tokens, tokens, rows, tokens, tokens), sharding.row_spec(mesh, x.shape, vocab)
        offered["mosaic"] = sharding.per_shard(_pallas("sketch_bounds", "mosaic", backend), mesh, *specs)
    trial = _trial("sketch_bounds", x, codes, backend, make)
    return dispatch(backend, in_two_steps, trial, **offered)(x, codes, scales, *margins)


def exact_logits(x: Array, matrix: Matrix, ids: Array, counts: Array, backend: Backend) -> Array:
    """[B, R] the logits of the first `counts` [B] of `ids`, before any cap. Each shard scores its own rows."""
    mesh = sharding.mesh_of(matrix.weight)
    vocab, width = spec = sharding.weight_spec(mesh, matrix.axes, matrix.weight.shape)

    def on_shards(kernel: Callable) -> Callable:
        def merged(x: Array, weight: Array, ids: Array, counts: Array) -> Array:
            if vocab:
                ids -= lax.axis_index(vocab) * len(weight)
            held = (ids >= 0) & (ids < len(weight))
            products = jnp.where(held, kernel(x, weight, jnp.where(held, ids, 0), counts), 0)
            return lax.psum(products, "model") if vocab or width else products

        rows = sharding.row_spec(mesh, counts.shape)
        return sharding.per_shard(merged, mesh, (sharding.row_spec(mesh, x.shape, width), spec, rows, rows), rows)

    def make() -> list[tuple]:
        return [samples.chosen(ids.shape[1], _TRIED_VOCAB, columns, matrix.weight.dtype, x.dtype)]

    # These kernels take the weights as they are stored, whereas the dense head rounds them to the arithmetic's type.
    same = matrix.weight.dtype.itemsize <= x.dtype.itemsize
    columns = x.shape[1] // (sharding.axis_size(mesh, "model") if width else 1)
    usable = {"tpu": same, "mosaic": same and mosaic.supports_rows(columns), "triton": same}
    logits = dispatch(
        backend,
        on_shards(reference.chosen_rows),
        _trial("chosen_rows", x, matrix.weight, backend, make),
        native=on_shards(native.chosen_rows) if same and matrix.weight.dtype != jnp.float16 else None,
        **{name: on_shards(_pallas("chosen_rows", name, backend)) if usable[name] else None for name in _PALLAS},
    )(x, matrix.weight, ids, counts)
    logits = logits if matrix.scale is None else logits * matrix.scale[ids]
    return logits if matrix.bias is None else logits + matrix.bias[ids]
