"""The certified head's products, each on the shards of the vocabulary. `pallas_kernels.head.reference` defines them."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import samples
from pallas_kernels.head import reference
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.linear import Linear
from pdecode.ops.operation import Operation
from pdecode.ops.trial import Trial, budget_of

_MOST_TRIED = 2**15  # tokens of the vocabulary in a trial
_TOLERANCE = 1e-3  # These products round only in their float32 sums.


def _operation(plain: Callable, make_sample: Callable[..., tuple]) -> Operation:
    """Its kernels are judged by `x`, the weights, and the shape of one shard's work."""

    def trial(backend: Backend, x: Array, weight: Array, shard: tuple[int, int]) -> Trial:
        def run(backend: Backend, *operands: Array) -> Any:
            named = [operation.bound(name, backend) for name in backend.candidates if name in operation.kernels]
            return [*named, plain][0](*operands)

        rows = min(budget_of(x.size // x.shape[-1]), 128)
        title = (
            f"{plain.__name__.replace('_', ' ')} of {rows} rows in {x.dtype} ({weight.dtype}{weight.shape}, {shard})"
        )
        return Trial(title, run, functools.partial(make_sample, rows, x.dtype, weight, *shard), _TOLERANCE)

    operation = Operation(trial)
    return operation


def _sketch_sample(rows: int, dtype: Any, codes: Array, tokens: int, width: int) -> tuple:
    return samples.sketch(rows, min(tokens, _MOST_TRIED + tokens % 8), width, 8 * codes.shape[1] // width, dtype)


def _bounds_sample(rows: int, *given: Any) -> tuple:
    return *(sketch := _sketch_sample(rows, *given)), *samples.margins(rows, len(sketch[1]))


def _rows_sample(rows: int, dtype: Any, weight: Array, slots: int, columns: int) -> tuple:
    return samples.chosen(slots, min(len(weight), _MOST_TRIED // 8), columns, weight.dtype, dtype, rows)


SKETCH_PRODUCT = _operation(reference.sketch_product, _sketch_sample)
SKETCH_BOUNDS = _operation(reference.sketch_bounds, _bounds_sample)
CHOSEN_ROWS = _operation(reference.chosen_rows, _rows_sample)
# This fuses the bounds with the search for the best tokens, and computes logits only where the bounds leave doubt. Its
# kernels take and return what `native.calls.contenders` does.
CONTENDERS = Operation()


def rounding_step(x: Array) -> Array:
    """Returns [..., 1], a step to whose multiples a kernel may round `x` [..., E] before it multiplies by a sketch.

    Those multiples fit in 16 bits, and their products with a row of bytes in 32.
    """
    sizes = jnp.abs(x.astype(jnp.float32))
    by_largest, by_all = sizes.max(-1, keepdims=True) / 32000, sizes.sum(-1, keepdims=True) / 16e6
    return jnp.maximum(jnp.maximum(by_largest, by_all), 1e-35)


def _split(x: Array, codes: Array) -> tuple[sharding.AnyMesh | None, str | None, tuple[int, int]]:
    """Returns the mesh, the axis that the vocabulary is split over, and the tokens and the width of a shard."""
    mesh = sharding.mesh_of(codes)
    return mesh, sharding.axis_for(mesh, "model", len(codes)), (sharding.share(mesh, "model", len(codes)), x.shape[-1])


def sketch_product(x: Array, codes: Array, scales: Array, backend: Backend) -> Array:
    """Returns [B, ..., V] for `x` [B, ..., E]."""
    mesh, vocab, shard = _split(x, codes)

    def on_shards(kernel: Callable) -> Callable:
        def flattened(x: Array, codes: Array, scales: Array) -> Array:
            return kernel(x.reshape(-1, x.shape[-1]), codes, scales).reshape(*x.shape[:-1], -1)

        in_specs = (sharding.row_spec(mesh, x.shape), sharding.P(vocab), sharding.P(vocab))
        return sharding.per_shard(flattened, mesh, in_specs, sharding.row_spec(mesh, x.shape, vocab))

    run = SKETCH_PRODUCT.select(backend, mesh, on_shards(reference.sketch_product), on_shards, x, codes, shard)
    return run(x, codes, scales)


def sketch_bounds(x: Array, codes: Array, scales: Array, margins: tuple, backend: Backend) -> tuple[Array, Array]:
    """Returns the lower and the upper bounds, both [B, V]."""
    mesh, vocab, shard = _split(x, codes)

    def in_two_steps(x: Array, codes: Array, scales: Array, *margins: Array) -> tuple[Array, Array]:
        return reference.around(sketch_product(x, codes, scales, backend), *margins)

    rows, tokens = sharding.row_spec(mesh, x.shape), sharding.P(vocab)
    specs = mesh, (rows, tokens, tokens, rows, tokens, tokens), sharding.row_spec(mesh, x.shape, vocab)
    run = SKETCH_BOUNDS.select(backend, mesh, in_two_steps, lambda k: sharding.per_shard(k, *specs), x, codes, shard)
    return run(x, codes, scales, *margins)


def exact_logits(x: Array, head: Linear, ids: Array, counts: Array, backend: Backend) -> Array:
    """Returns the logits [B, R] of the first `counts` [B] of `ids`, before any cap. Each shard scores its own rows."""
    mesh = sharding.mesh_of(head.weight)
    vocab, width = spec = sharding.weight_spec(mesh, head.axes, head.weight.shape)

    def on_shards(kernel: Callable) -> Callable:
        def merged(x: Array, weight: Array, ids: Array, counts: Array) -> Array:
            if vocab:
                ids -= lax.axis_index(vocab) * len(weight)
            held = (ids >= 0) & (ids < len(weight))
            products = jnp.where(held, kernel(x, weight, jnp.where(held, ids, 0), counts), 0)
            return lax.psum(products, "model") if vocab or width else products

        rows = sharding.row_spec(mesh, counts.shape)
        return sharding.per_shard(merged, mesh, (sharding.row_spec(mesh, x.shape, width), spec, rows, rows), rows)

    shard = ids.shape[1], x.shape[1] // (sharding.axis_size(mesh, "model") if width else 1)
    run = CHOSEN_ROWS.select(backend, mesh, on_shards(reference.chosen_rows), on_shards, x, head.weight, shard)
    logits = run(x, head.weight, ids, counts)
    logits = logits if head.scale is None else logits * head.scale[ids]
    return logits if head.bias is None else logits + head.bias[ids]
