"""The model's one attention operation: the platform's kernel, on each shard."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels.attention import Inputs, Store, gpu, reference, tpu
from pdecode import native
from pdecode.models import sharding
from pdecode.models.backends import dispatch, interprets


def attend(inputs: Inputs, window: int | None, backend: str, mesh: sharding.AnyMesh | None) -> Array:
    """Returns [B, T, H, D]. Where the key heads do not divide the `model` axis, every shard computes them all."""
    batch, _, key_heads, head_size = inputs.keys.shape
    rows, heads = sharding.axis_for(mesh, "data", batch), sharding.axis_for(mesh, "model", key_heads)

    def store_spec(store: Store) -> Store:
        shared = store.rows is not None
        spec = P(None, None if shared else rows, heads)
        return Store(spec, spec, P(rows), P(rows) if shared else None)  # type: ignore[arg-type]

    new = P(rows, None, heads)
    specs = Inputs(new, new, new, P(rows), P(rows), P(), tuple(map(store_spec, inputs.stores)))  # type: ignore[arg-type]

    def on_shards(kernel: Callable, **options: bool) -> Callable:
        return sharding.per_shard(functools.partial(kernel, window=window, **options), mesh, (specs,), new)

    usable = not sharding.is_foreign(mesh)
    native_fits = usable and head_size % 8 == 0 and inputs.queries.dtype == jnp.float32
    return dispatch(
        backend,
        on_shards(reference.attend),
        native=on_shards(native.attention) if native_fits else None,
        tpu=on_shards(tpu.attend, interpret=interprets(backend)) if usable else None,
        gpu=on_shards(gpu.attend, interpret=interprets(backend)) if usable and gpu.supports(head_size) else None,
    )(inputs)
