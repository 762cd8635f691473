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


def plan(inputs: Inputs, window: int | None, backend: Backend, mesh: sharding.AnyMesh | None, rows: Any) -> Plans:
    """The kernels' masks, which all of a pass's layers with this window share. Queries and keys may be mere shapes."""
    specs, kernels = _specs(inputs, mesh, rows), {name: _PALLAS[name] for name in backend.candidates if name in _PALLAS}

    def of_shard(mask: Array, positions: Array, store: Store | None) -> Plans:
        own = inputs._replace(mask=mask, positions=positions, store=store)
        return {name: kernel.plan(own, window) for name, kernel in kernels.items()}

    on_shards = sharding.per_shard(of_shard, mesh, (specs.mask, specs.positions, specs.store), specs.mask)
    return on_shards(inputs.mask, inputs.positions, inputs.store) if kernels else {}


def attend(
    inputs: Inputs, plans: Plans, window: int | None, backend: Backend, mesh: sharding.AnyMesh | None, rows: Any
) -> Array:
    """Returns [B, T, H, D]. `rows` is the mesh axis that the rows are split over, or None."""
    specs, head_size = _specs(inputs, mesh, rows), inputs.keys.shape[3]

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


def _specs(inputs: Inputs, mesh: sharding.AnyMesh | None, rows: Any) -> Any:
    """Where the key heads do not divide the `model` axis, every shard computes them all."""
    heads = sharding.axis_for(mesh, "model", inputs.keys.shape[2])
    new, stored = P(rows, None, heads), P(None, rows, heads)
    store = inputs.store and Store(stored, stored, P(rows), P(rows))  # type: ignore[arg-type]
    return Inputs(new, new, new, P(rows), P(rows), P(), store)  # type: ignore[arg-type]
