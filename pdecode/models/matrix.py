"""A weight matrix, and the one place where the model multiplies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.embedding import tpu
from pallas_kernels.launch import dot_transposed
from pdecode import native
from pdecode.models import sharding
from pdecode.models.backends import Backend, dispatch


class Lora(struct.PyTreeNode):
    """A low-rank addition, `up @ down` (arXiv 2106.09685)."""

    down: Array  # [rank, in]
    up: Array  # [out, rank]


class Matrix(struct.PyTreeNode):
    weight: Array  # [out, in] float32, bfloat16, or int8 with a scale
    axes: tuple[str, str] = struct.field(pytree_node=False)  # logical names, which decide the sharding
    scale: Array | None = None  # [out]
    bias: Array | None = None  # [out]
    lora: Lora | None = None

    def rows(self, ids: Array, backend: Backend) -> Array:
        """[B, ..., in] float32 for `ids` [B, ...]."""

        def gather(weight: Array, ids: Array) -> Array:
            return weight[ids].astype(jnp.float32)

        def on_shards(take_rows: Callable) -> Callable:
            """Each shard gives the rows that it holds. For a single id, XLA would gather the whole matrix."""

            def on_shard(weight: Array, ids: Array) -> Array:
                if not outputs:
                    return take_rows(weight, ids)
                ids -= lax.axis_index(outputs) * len(weight)
                held = (ids >= 0) & (ids < len(weight))
                return lax.psum(jnp.where(held[..., None], take_rows(weight, jnp.where(held, ids, 0)), 0), outputs)

            outputs, inputs = spec = sharding.weight_spec(mesh, self.axes, self.weight.shape)
            out_spec = sharding.row_spec(mesh, (*ids.shape, 0), inputs)
            return sharding.per_shard(on_shard, mesh, (spec, sharding.row_spec(mesh, ids.shape)), out_spec)

        mesh, offered = sharding.mesh_of(self.weight), {}
        if self.weight.dtype == jnp.bfloat16:  # XLA's CPU back end would widen the whole matrix before it gathered
            offered["native"] = on_shards(native.take_rows)
        elif self.weight.dtype == jnp.int8 and ids.size <= tpu.MAX_ROWS:
            offered["tpu"] = on_shards(functools.partial(tpu.take_rows, interpret=backend.interprets))
        take = gather if sharding.is_foreign(mesh) else dispatch(backend, on_shards(gather), **offered)
        rows = take(self.weight, ids)
        return rows if self.scale is None else rows * self.scale[ids][..., None]

    def dense(self) -> Array:
        """The whole matrix in float32, with its LoRA merged."""
        weight = self.weight.astype(jnp.float32)
        weight = weight if self.scale is None else weight * self.scale[:, None]
        if self.lora is None:
            return weight
        return weight + dot_transposed(self.lora.up.astype(jnp.float32), self.lora.down.astype(jnp.float32).T)


def quantize(weight: Any) -> tuple[Any, Any]:
    """int8 codes [out, in] and a scale [out], as NumPy or JAX arrays like `weight`."""
    xp = weight.__array_namespace__()
    wide = weight.astype(xp.float32)
    scale = xp.maximum(xp.abs(wide).max(1), 1e-30) / 127
    return xp.round(wide / scale[:, None]).astype(xp.int8), scale


def project(x: Array, matrices: Sequence[Matrix], backend: Backend, adapted: Array | bool = True) -> list[Array]:
    """`x` [..., in] through each matrix, as float32. `adapted` [...] says which tokens get the LoRAs."""
    results = multiply(x, [matrix.weight for matrix in matrices], matrices[0].axes, backend)
    for index, matrix in enumerate(matrices):
        if matrix.scale is not None:
            results[index] *= matrix.scale
        if matrix.bias is not None:
            results[index] += matrix.bias
    loras = {index: matrix.lora for index, matrix in enumerate(matrices) if matrix.lora is not None}
    if loras and adapted is not False:
        lows = multiply(x, [lora.down for lora in loras.values()], None, backend)
        for (index, lora), low in zip(loras.items(), lows):
            low = low if adapted is True else jnp.where(adapted[..., None], low, 0)
            results[index] += dot_transposed(low.astype(x.dtype), lora.up.astype(x.dtype))
    return results


def multiply(x: Array, weights: Sequence[Array], axes: tuple[str, str] | None, backend: Backend) -> list[Array]:
    """`x @ w.T` in float32 for each of `weights`, which are sharded as `axes` says, or replicated."""

    def plain(x: Array, weights: list[Array]) -> list[Array]:
        return [dot_transposed(x, weight.astype(x.dtype)) for weight in weights]

    def on_cpu(x: Array, weights: list[Array]) -> list[Array]:
        return sharded_product(native.matmul, x, weights, axes)

    storable = {weight.dtype.name for weight in weights} <= {x.dtype.name, "bfloat16", "int8"}
    fits = storable and not sharding.is_foreign(sharding.mesh_of(weights[0]))
    return list(dispatch(backend, plain, native=on_cpu if fits else None)(x, list(weights)))


def sharded_product(kernel: Any, x: Array, weights: list[Array], axes: tuple[str, str] | None) -> list[Array]:
    """Runs `kernel(x, weights)` on each shard, in one call if the weights have one type and one sharding."""
    mesh = sharding.mesh_of(weights[0])
    specs = [sharding.weight_spec(mesh if axes else None, axes or ("", ""), weight.shape) for weight in weights]
    if len({(weight.dtype, spec) for weight, spec in zip(weights, specs)}) > 1:
        return [sharded_product(kernel, x, [weight], axes)[0] for weight in weights]
    outputs, inputs = specs[0]

    def on_shard(x: Array, weights: list[Array]) -> list[Array]:
        products = kernel(x, weights)
        return lax.psum(products, inputs) if inputs else products

    in_specs = (sharding.row_spec(mesh, x.shape, inputs), specs)
    return sharding.per_shard(on_shard, mesh, in_specs, sharding.row_spec(mesh, x.shape, outputs))(x, weights)


def is_matrix(node: Any) -> bool:
    return isinstance(node, Matrix)
