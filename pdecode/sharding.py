"""From logical axis names to the mesh: rows go over `data`; heads, the MLP and the vocabulary over `model`.

Devices along `tree` hold the same weights and cache, and each takes a run of a draft tree's nodes. Traced code learns
the mesh from the type of a weight, so it follows whatever weights it is given.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.launch import pad_to
from pdecode.errors import SettingError

AnyMesh = Mesh | AbstractMesh
_AXES = ("data", "model", "tree")


def make_mesh(mesh: Mesh | str | None) -> Mesh | None:
    """Returns a user's mesh, or `"data=2,model=4"`, with automatic axes in our order.

    One that fits a host stays on it.
    """
    if mesh is None:
        return None
    if isinstance(mesh, Mesh):
        if unknown := set(mesh.axis_names) - set(_AXES):
            raise SettingError(f"A mesh's axes must be named 'data', 'model' or 'tree', not {sorted(unknown)}.")
        sizes, order = _completed(mesh.shape), sorted(mesh.axis_names, key=_AXES.index)
        grid = mesh.devices.transpose([mesh.axis_names.index(name) for name in order]).reshape([*sizes.values()])
        return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
    sizes = mesh_sizes(mesh)
    count = math.prod(sizes.values())
    devices = jax.local_devices() if count <= jax.local_device_count() else jax.devices()
    if count > len(devices):
        raise SettingError(f"The mesh {mesh!r} needs {count} devices, but there are {len(devices)}.")
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), devices=devices[:count])


def abstract_mesh(text: str | None) -> AbstractMesh | None:
    """Returns a mesh such as `"data=2,model=4"` whose devices need not exist."""
    return None if text is None else AbstractMesh(tuple(mesh_sizes(text).values()), tuple(mesh_sizes(text)))


def mesh_sizes(text: str) -> dict[str, int]:
    parts = [re.fullmatch(rf"\s*({'|'.join(_AXES)})\s*=\s*([1-9]\d*)\s*", part) for part in str(text).split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) != len(parts):
        raise SettingError(f"mesh must be a jax.sharding.Mesh or look like 'data=2,model=4' or 'tree=4', not {text!r}.")
    return _completed(sizes)


def _completed(given: Mapping[str, int]) -> dict[str, int]:
    """Every mesh has `data` and `model`, and `tree` only where that splits something."""
    sizes = {name: given.get(name, 1) for name in _AXES}
    if sizes["tree"] > 1 and sizes["model"] > 1:
        raise SettingError("A mesh's 'tree' needs the whole model on each device. Split over 'tree' or over 'model'.")
    return {name: size for name, size in sizes.items() if name != "tree" or size > 1}


def mesh_of(array: Array) -> AbstractMesh | None:
    mesh = jax.typeof(array).sharding.mesh
    return mesh if mesh.size > 1 and not mesh.manual_axes else None


def is_foreign(mesh: AnyMesh | None) -> bool:
    """Returns whether the caller sharded over axes that pdecode has no rule for. Only XLA can follow those."""
    return mesh is not None and any(size > 1 and name not in _AXES for name, size in mesh.shape.items())


def axis_size(mesh: AnyMesh | None, name: str) -> int:
    return 1 if mesh is None else mesh.shape.get(name, 1)


def axis_for(mesh: AnyMesh | None, name: str, size: int) -> str | None:
    """Returns the mesh axis `name` if it divides `size`; otherwise None, which replicates."""
    return name if axis_size(mesh, name) > 1 and size % axis_size(mesh, name) == 0 else None


def share(mesh: AnyMesh | None, name: str, size: int) -> int:
    """Returns how much of `size` each device gets along the axis `name`."""
    return size // axis_size(mesh, name) if axis_for(mesh, name, size) else size


def row_shards(mesh: AnyMesh | None, rows: int) -> int:
    """Returns the parts in which so many rows keep their cache."""
    return 1 if is_foreign(mesh) else rows // share(mesh, "data", rows)


def tree_shards(mesh: AnyMesh | None) -> int:
    """Returns the devices that share a draft tree."""
    return 1 if is_foreign(mesh) or axis_size(mesh, "model") > 1 else axis_size(mesh, "tree")


def weight_spec(mesh: AnyMesh | None, axes: tuple[str, str], shape: Sequence[int]) -> P:
    """Splits a matrix along the axis that is not the model's width, or along the width where that does not divide."""
    for dimension in sorted((0, 1), key=lambda dimension: axes[dimension] == "width"):
        if axis_for(mesh, "model", shape[dimension]):
            return P(*("model" if other == dimension else None for other in (0, 1)))
    return P(None, None)


def row_spec(mesh: AnyMesh | None, shape: Sequence[int], last: str | None = None) -> P:
    """Returns a spec with the rows over `data`, and the last axis over `last`."""
    rest = (*[None] * (len(shape) - 2), last) if len(shape) > 1 else ()
    return P(axis_for(mesh, "data", shape[0]), *rest)


def constrain(x: Array, mesh: AnyMesh | None, spec: P) -> Array:
    if mesh is None or is_foreign(mesh):
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def constrain_rows(tree: Any, mesh: AnyMesh | None) -> Any:
    return jax.tree.map(lambda x: constrain(x, mesh, row_spec(mesh, x.shape)), tree)


def constrain_by_token(values: Array, mesh: AnyMesh | None) -> Array:
    """Splits `values` [B, ..., V] by rows, and over the vocabulary as the head is split."""
    return constrain(values, mesh, row_spec(mesh, values.shape, axis_for(mesh, "model", values.shape[-1])))


def replicate(tree: Any, mesh: AnyMesh | None) -> Any:
    """Puts a whole copy on every device, in traced code, so that every host can read it."""
    return jax.tree.map(lambda x: constrain(x, mesh, P()), tree)


def per_shard(function: Callable, mesh: AnyMesh | None, in_specs: Any, out_specs: Any) -> Callable:
    """XLA would gather the operands of a kernel that it cannot see into, so kernels run under `shard_map`."""
    if mesh is None or is_foreign(mesh):
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def shard_outlines(tree: Any, mesh: AnyMesh | None = None, specs: Any = P()) -> Any:  # noqa: B008
    """Returns the shapes and types of one shard's part of each array, as `per_shard` would cut them."""

    def outline(spec: P, x: Any) -> jax.ShapeDtypeStruct:
        names: Any = *spec, *[None] * (x.ndim - len(spec))
        return jax.ShapeDtypeStruct([size // axis_size(mesh, name) for size, name in zip(x.shape, names)], x.dtype)

    return jax.tree.map(lambda spec, own: jax.tree.map(functools.partial(outline, spec), own), specs, tree)


def on_own_nodes(function: Callable, mesh: AnyMesh | None, by_node: Any, by_row: Any = (), whole: Any = ()) -> Any:
    """Calls `function` on these three, where each device along `tree` gets its run of the nodes of `by_node` [B, T,
    ...].

    `by_row` is [B, ...]. The results are [B, T, ...] too, and should be small, since every device gets them all.
    """
    batch, width = jax.tree.leaves(by_node)[0].shape[:2]
    rows = axis_for(mesh, "data", batch)
    run = per_shard(function, mesh, (P(rows, "tree"), P(rows), P()), P(rows, "tree"))
    padded = jax.tree.map(lambda x: pad_to(x, 1, tree_shards(mesh)), by_node)
    return jax.tree.map(lambda x: x[:, :width], constrain_rows(run(padded, by_row, whole), mesh))


def place(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> Array:
    """Sends each of this host's devices its own part of a host array."""
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def move(array: Any, target: jax.sharding.Sharding) -> Array:
    """Does what `jax.device_put` does, but never takes an array that is split otherwise through the host."""
    source = getattr(array, "sharding", None)
    if isinstance(source, NamedSharding) and source.num_devices > 1 and not source.is_equivalent_to(target, array.ndim):
        if isinstance(target, NamedSharding) and [*source.mesh.devices.flat] == [*target.mesh.devices.flat]:  # type: ignore[attr-defined]
            return _resharding(target)(array)
        if source.is_fully_addressable:  # one device's whole copy is cut up where it is
            array = _resharding(NamedSharding(source.mesh, P()))(array).addressable_data(0)
    return jax.device_put(array, target)


@functools.lru_cache(maxsize=64)
def _resharding(target: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(lambda array: array, out_shardings=target)


def with_automatic_axes(function: Callable, weight: Array) -> Callable:
    """Lets `function` run on weights from `jax.make_mesh`, whose axes are explicit. Its results are replicated."""
    mesh = mesh_of(weight)
    if mesh is None or not mesh.explicit_axes:
        return function

    def wrapped(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=P())(*args)

    return wrapped
