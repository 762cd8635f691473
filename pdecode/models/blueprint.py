"""A model without its values. The one description gives names, shapes, shardings and restore targets."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.models import quantized, sharding
from pdecode.models.config import Config
from pdecode.models.experts import Experts, Router
from pdecode.models.layer import Layer, Norm
from pdecode.models.matrix import Matrix
from pdecode.models.transformer import Transformer


@dataclass(frozen=True)
class Storage:
    """How a model is held and run."""

    dtype: str = "float32"  # of the arithmetic
    weights: str = "float32"  # of the matrices: float32, bfloat16, int8 or int4
    kernels: str = "auto"
    mesh: sharding.AnyMesh | None = None
    target: Device | None = None  # None: the mesh's devices, or JAX's default one
    grouped: bool = False  # whether quantised matrices have a scale for each group of columns, where they can

    @property
    def device(self) -> Device:
        return self.target or Device.of_mesh(self.mesh)

    @staticmethod
    def of(model: Transformer, weights: str) -> "Storage":
        """For more `weights` beside a model that is real, or a blueprint."""
        mesh = getattr(model.embedding.weight.sharding, "mesh", None)
        return Storage(model.dtype, weights, model.kernels, mesh, model.target)

    def array(self, shape: tuple[int, ...], dtype: str = "float32", spec: P | None = None) -> Any:
        where = None if self.mesh is None else NamedSharding(self.mesh, spec or P())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

    def matrix(self, axes: tuple[str, str], shape: tuple[int, int], bias: bool = False) -> Matrix:
        """One that is read by rows, or whose width is no multiple of a group, is int8 with a scale for each row."""
        (outs, width), group = shape, quantized.GROUPS.get(self.weights)
        offsets = self.array((outs,)) if bias else None
        if group and self.grouped and width % group == 0 and axes[0] not in ("vocab", "context"):
            spec = sharding.weight_spec(self.mesh, axes, groups := (outs, width // group))
            columns = width // 2 if self.weights == "int4" else width
            codes = self.array((outs, columns), quantized.stored_type(self.weights), spec)
            return Matrix(codes, axes, self.array(groups, "bfloat16", spec), offsets)
        weight = self.array(shape, "int8" if group else self.weights, sharding.weight_spec(self.mesh, axes, shape))
        return Matrix(weight, axes, self.array((outs,)) if group else None, offsets)

    def norm(self, config: Config, size: int) -> Norm:
        return Norm(self.array((size,)), self.array((size,)) if config.layer_norm else None)

    def layer(self, config: Config, inputs: int = 1, dense: bool = False) -> Layer:
        """Its attention reads so many `inputs` of the model's width, side by side."""
        width, matrix, norm = config.width, self.matrix, functools.partial(self.norm, config)
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        layer = Layer(
            attention_norm=norm(width),
            query=matrix(("heads", "width"), (queries, inputs * width), config.qkv_bias),
            key=matrix(("key_heads", "width"), (keys, inputs * width), config.qkv_bias),
            value=matrix(("key_heads", "width"), (keys, inputs * width), config.qkv_bias),
            output=matrix(("width", "heads"), (width, queries), config.output_bias),
            mlp_norm=norm(width),
            query_norm=norm(config.head_size) if config.head_norms else None,
            key_norm=norm(config.head_size) if config.head_norms else None,
            attention_output_norm=norm(width) if config.output_norms else None,
            mlp_output_norm=norm(width) if config.output_norms else None,
        )
        if config.experts and not dense:
            return layer.replace(experts=self._experts(config))
        up = matrix(("mlp", "width"), (config.mlp_width, width), config.mlp_bias)
        down = matrix(("width", "mlp"), (width, config.mlp_width), config.mlp_bias)
        return layer.replace(up=up, down=down, gate=up if config.gated_mlp else None)

    def _experts(self, config: Config) -> Experts:
        count, shards = config.experts, sharding.axis_size(self.mesh, "model")
        if count % shards:
            raise SettingError(f"The mesh's model axis, {shards}, must divide this model's {count} experts.")
        up = self.matrix(("experts", "width"), (count * config.expert_width, config.width))
        down = self.matrix(("experts", "mlp"), (count * config.width, config.expert_width))
        router = Router(self.array((count, config.width)))
        return Experts(router, up, up, down, config.chosen_experts, config.normalised_shares)


def blueprint(config: Config, storage: Storage) -> Transformer:
    """The model with a `jax.ShapeDtypeStruct` for each array."""
    width = config.width
    vocabulary = storage.matrix(("vocab", "width"), (config.vocab, width))
    kinds = {dense: storage.layer(config, dense=dense) for dense in (False, True)}
    return Transformer(
        embedding=vocabulary,
        layers=tuple(kinds[index in config.dense_layers] for index in range(config.layers)),
        final_norm=storage.norm(config, width),
        head=None if config.tied else vocabulary,
        positions=storage.matrix(("context", "width"), (config.context, width)) if config.learned_positions else None,
        config=config,
        dtype=storage.dtype,
        kernels=storage.kernels,
        target=storage.target,
    )


def named_arrays(tree: Any) -> dict[str, Any]:
    """The leaves under their stable names, such as `layers.3.query.weight`."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def unquantized_arrays(plan: Any) -> dict[str, Any]:
    """The arrays that a plan is filled from, with the shapes that they have before they are quantised."""
    arrays = {name: x for name, x in named_arrays(plan).items() if not name.endswith(".scale")}
    return {name: x.update(shape=quantized.full_shape(x)) for name, x in arrays.items()}


def with_arrays(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """`tree` with the named leaves replaced."""
    return jax.tree.unflatten(jax.tree.structure(tree), [arrays.get(n, x) for n, x in named_arrays(tree).items()])


def bytes_per_device(tree: Any) -> int:
    shapes = [
        (x.sharding.shard_shape(x.shape) if getattr(x, "sharding", None) else x.shape, x.dtype)
        for x in jax.tree.leaves(tree)
    ]
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random_matrix(key: Array, shape: tuple[int, int], kind: str, grouped: bool) -> tuple[Array, Array | None]:
    """One program, so that no float32 copies pile up beside a model that nearly fills the device."""
    weight = jax.random.normal(key, shape) / math.sqrt(shape[1])
    if grouped:
        return quantized.by_groups(weight, kind)
    return quantized.by_rows(weight) if kind == "int8" else (weight.astype(kind), None)


def random_model(config: Config, storage: Storage, seed: int = 0) -> Transformer:
    """Random weights of ordinary size, made on the device, for benchmarks that cannot download."""
    plan = blueprint(config, storage)
    targets, arrays = named_arrays(plan), dict[str, Any]()
    for index, (name, target) in enumerate(targets.items()):
        if name not in arrays and target.ndim == 2:
            key, scale = jax.random.fold_in(jax.random.key(seed), index), name.removesuffix("weight") + "scale"
            form = (
                quantized.full_shape(target),
                quantized.kind_of(target),
                scale in targets and targets[scale].ndim == 2,
            )
            arrays[name], arrays[scale] = _random_matrix(key, *form)
        elif name not in arrays:
            arrays[name] = jnp.full(target.shape, 1 - config.norm_offset if name.endswith("weight") else 0, jnp.float32)
        arrays[name] = jax.device_put(arrays[name], target.sharding)
    return with_arrays(plan, arrays)
