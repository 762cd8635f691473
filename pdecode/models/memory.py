"""What a model's arrays take on each device, from their shapes, and whether that fits."""

from collections.abc import Mapping

import jax

from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.models.base import PagedModel
from pdecode.models.placement import bytes_per_device, total_bytes
from pdecode.sharding import tree_shards


def weight_bytes(model: PagedModel) -> int:
    """Traced arrays do not show how they are split, so they count as spread as far as can be."""
    leaves = jax.tree.leaves(model)
    if not any(isinstance(x, jax.core.Tracer) for x in leaves):
        return bytes_per_device(leaves)
    return total_bytes(leaves) // (model.mesh.size // tree_shards(model.mesh) if model.mesh else 1)


def amount(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.2f} MB"


def check_fits(device: Device, parts: Mapping[str, int], what: str, remedy: str) -> None:
    if device.memory is None or sum(parts.values()) <= device.memory:
        return
    detail = f" ({', '.join(f'{name} {amount(size)}' for name, size in parts.items())})" if len(parts) > 1 else ""
    needed, available = amount(sum(parts.values())), amount(device.memory)
    raise SettingError(f"{what} {needed} on each device{detail}, which has {available}. {remedy}")
