"""The model's one attention operation: the device's kernel, on each shard."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels.attention import Inputs, Plan, Store, gpu, reference, tpu
from pdecode import native
from pdecode.models import sharding
from pdecode.models.backends import Backend, dispatch

Plans = dict[str, Plan]  # by kernel

_PALLAS = {"tpu": tpu, "gpu": gpu}


def plan(inputs: Inputs, window: int | None, backend: Backend, mesh: sharding.AnyMesh | None) -> Plans:
    """The kernels' masks, which all of a pass's layers with this window share. Queries and keys may be mere shapes."""
    specs, kernels = _specs(inputs, mesh), {name: _PALLAS[name] for name in backend.candidates if name in _PALLAS}

    def of_shard(mask: Array, positions: Array, stores: tuple[Store, ...]) -> Plans:
        own = inputs._replace(mask=mask, positions=positions, stores=stores)
        return {name: kernel.plan(own, window) for name, kernel in kernels.items()}

    on_shards = sharding.per_shard(of_shard, mesh, (specs.mask, specs.positions, specs.stores), specs.mask)
    return on_shards(inputs.mask, inputs.positions, inputs.stores) if kernels else {}


def attend(inputs: Inputs, plans: Plans, window: int | None, backend: Backend, mesh: sharding.AnyMesh | None) -> Array:
    """Returns [B, T, H, D]."""
    specs, head_size = _specs(inputs, mesh), inputs.keys.shape[3]

    def on_shards(kernel: Callable[[Inputs, Plans], Array]) -> Callable:
        return sharding.per_shard(kernel, mesh, (specs, specs.mask), specs.queries)

    def pallas(name: str) -> Callable:
        return on_shards(lambda inputs, plans: _PALLAS[name].attend(inputs, window, backend.interprets, plans[name]))

    usable = not sharding.is_foreign(mesh)
    native_fits = usable and head_size % 8 == 0 and inputs.queries.dtype == jnp.float32
    return dispatch(
        backend,
        on_shards(lambda inputs, _: reference.attend(inputs, window)),
        native=on_shards(lambda inputs, _: native.attention(inputs, window)) if native_fits else None,
        tpu=pallas("tpu") if usable else None,
        gpu=pallas("gpu") if usable and gpu.supports(head_size) else None,
    )(inputs, plans)


def _specs(inputs: Inputs, mesh: sharding.AnyMesh | None) -> Any:
    """Where the key heads do not divide the `model` axis, every shard computes them all."""
    batch, _, key_heads, _ = inputs.keys.shape
    rows, heads = sharding.axis_for(mesh, "data", batch), sharding.axis_for(mesh, "model", key_heads)

    def store_spec(store: Store) -> Store:
        shared = store.rows is not None
        spec = P(None, None if shared else rows, heads)
        return Store(spec, spec, P(rows), P(rows) if shared else None)  # type: ignore[arg-type]

    new = P(rows, None, heads)
    return Inputs(new, new, new, P(rows), P(rows), P(), tuple(map(store_spec, inputs.stores)))  # type: ignore[arg-type]
