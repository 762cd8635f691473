"""The certified head's two products: the platform's kernel, on each shard of the vocabulary."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.head import gpu, reference, tpu
from pdecode import native
from pdecode.models import Matrix, sharding
from pdecode.models.backends import Backend, dispatch


def sketch_product(x: Array, codes: Array, scales: Array, backend: Backend) -> Array:
    """[B, ..., V] for x [B, ..., E]."""
    mesh = sharding.mesh_of(codes)
    vocab = sharding.axis_for(mesh, "model", len(codes))

    def on_shards(kernel: Callable, **options: bool) -> Callable:
        def flattened(x: Array, codes: Array, scales: Array) -> Array:
            return kernel(x.reshape(-1, x.shape[-1]), codes, scales, **options).reshape(*x.shape[:-1], -1)

        in_specs = (sharding.row_spec(mesh, x.shape), sharding.P(vocab), sharding.P(vocab))
        return sharding.per_shard(flattened, mesh, in_specs, sharding.row_spec(mesh, x.shape, vocab))

    local = len(codes) // (sharding.axis_size(mesh, "model") if vocab else 1)
    return dispatch(
        backend,
        on_shards(reference.sketch_product),
        native=on_shards(lambda x, codes, scales: native.matmul(x, [native.Weights(codes, scales)])[0]),
        tpu=on_shards(tpu.sketch_product, interpret=backend.interprets),
        gpu=on_shards(gpu.sketch_product, interpret=backend.interprets) if gpu.supports(local, x.shape[-1]) else None,
    )(x, codes, scales)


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

    # These kernels take the weights as they are stored, whereas the dense head rounds them to the arithmetic's type.
    same = matrix.weight.dtype.itemsize <= x.dtype.itemsize
    logits = dispatch(
        backend,
        on_shards(reference.chosen_rows),
        native=on_shards(native.chosen_rows) if same and matrix.weight.dtype != jnp.float16 else None,
        tpu=on_shards(functools.partial(tpu.chosen_rows, interpret=backend.interprets)) if same else None,
        gpu=on_shards(functools.partial(gpu.chosen_rows, interpret=backend.interprets)) if same else None,
    )(x, matrix.weight, ids, counts)
    logits = logits if matrix.scale is None else logits * matrix.scale[ids]
    return logits if matrix.bias is None else logits + matrix.bias[ids]
