"""What a model's arrays take on each device, from their shapes, and whether that fits."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from pallas_kernels.launch import round_up
from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.models import sharding
from pdecode.models.blueprint import bytes_per_device
from pdecode.models.transformer import Transformer


def weight_bytes(model: Transformer) -> int:
    """Traced arrays do not show how they are split, so they count as spread over the whole mesh."""
    leaves = jax.tree.leaves(model)
    if not any(isinstance(x, jax.core.Tracer) for x in leaves):
        return bytes_per_device(leaves)
    return sum(x.size * x.dtype.itemsize for x in leaves) // (model.mesh.size if model.mesh else 1)


def share(model: Transformer, axis: str, size: int) -> int:
    """How much of `size` each device gets along the mesh's `axis`."""
    return size // sharding.axis_size(model.mesh, axis) if sharding.axis_for(model.mesh, axis, size) else size


def cache_bytes(model: Transformer, rows: int, slots: int) -> int:
    config = model.config
    heads, size = share(model, "model", config.key_heads), round_up(config.head_size, model.device.lanes)
    return math.prod(
        (2, config.layers, share(model, "data", rows), heads, slots, size, jnp.dtype(model.dtype).itemsize)
    )


def amount(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.2f} MB"


def check_fits(device: Device, parts: Mapping[str, int], what: str, remedy: str) -> None:
    if device.memory is None or sum(parts.values()) <= device.memory:
        return
    detail = f" ({', '.join(f'{name} {amount(size)}' for name, size in parts.items())})" if len(parts) > 1 else ""
    needed, available = amount(sum(parts.values())), amount(device.memory)
    raise SettingError(f"{what} {needed} on each device{detail}, which has {available}. {remedy}")
