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
from pdecode.models.arithmetic import Norm
from pdecode.models.config import Config
from pdecode.models.experts import Experts, Router
from pdecode.models.layer import Convolution, Delta, ExpertNorms, Layer
from pdecode.models.layer_inputs import Conditioning, LayerInputs, OwnInput
from pdecode.models.matrix import Matrix, named_arrays, named_matrices, with_arrays, with_matrices
from pdecode.models.quantized import Form
from pdecode.models.transformer import Transformer
from pdecode.native import Gating

READ_BY_ROWS = "vocab", "context"  # the first axes of matrices that can have no groups


@dataclass(frozen=True)
class Storage:
    """How a model is held and run."""

    dtype: str = "float32"  # of the arithmetic
    weights: str = "float32"  # of the matrices: float32, bfloat16, int8 or int4
    kernels: str = "auto"
    mesh: sharding.AnyMesh | None = None
    target: Device | None = None  # None: the mesh's devices, or JAX's default one
    grouped: bool = False  # whether quantised matrices have a scale for each group of columns, where they can
    wide: bool = False  # whether float32 was asked for, and holds even where bfloat16 would lose nothing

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
        group = quantized.GROUPS.get(self.weights)
        if group and self.grouped and shape[1] % group == 0 and axes[0] not in READ_BY_ROWS:
            return self.in_form(axes, shape, bias, Form(self.weights, group, "bfloat16"))
        return self.in_form(axes, shape, bias, Form("int8", 0) if group else None)

    def in_form(self, axes: tuple[str, str], shape: tuple[int, ...], bias: bool, form: Form | None) -> Matrix:
        (outs, width), kind = shape, quantized.stored_type(form.kind if form else self.weights)
        groups = (outs, width // form.group) if form and form.group else None
        spec = sharding.weight_spec(self.mesh, axes, groups or shape)
        matrix = Matrix(self.array((outs, width // quantized.PACKED.get(kind, 1)), kind, spec), axes)
        if form is not None:
            scale = self.array(groups, form.scale, spec) if groups else self.array((outs,))
            zero = self.array(scale.shape, "int8", spec) if form.zero else None
            matrix = matrix.replace(scale=scale, zero=zero, order=self.array((width,), "int32") if form.order else None)
        return matrix.replace(bias=self.array((outs,)) if bias else None)

    def with_forms(self, plan: Any, forms: Mapping[str, Form]) -> Any:
        """The plan, with some named matrices in the forms that a checkpoint has."""
        named = named_matrices(plan).items()
        shapes = {name: (x.axes, quantized.full_shape(x.weight), x.bias is not None) for name, x in named}
        return with_matrices(plan, {name: self.in_form(*shapes[name], form) for name, form in forms.items()})

    def norm(self, config: Config, size: int) -> Norm:
        return Norm(self.array((size,)), self.array((size,)) if config.layer_norm else None)

    def layer(self, config: Config, index: int = 0, inputs: int = 1) -> Layer:
        """Its attention reads so many `inputs` of the model's width, side by side."""
        width, norm, extra = config.width, self.norm(config, config.width), config.layer_input_width
        before, after = norm if config.input_norms else None, norm if config.output_norms else None
        mixer = self._recurrence(config) if index in config.recurrent_layers else self._attention(config, index, inputs)
        own = (self.matrix(("mlp", "width"), (extra, width)), self.matrix(("width", "mlp"), (width, extra)), norm)
        return Layer(
            attention_norm=before,
            mlp_norm=before,
            attention_output_norm=after,
            mlp_output_norm=after,
            own_input=OwnInput(*own) if extra else None,
            multiplier=self.array((1,)) if config.layer_multipliers else None,
            canvas_multiplier=self.array((1,)) if config.canvas else None,
            **mixer,
            **self._feed_forward(config, index),
        )

    def _attention(self, config: Config, index: int, inputs: int) -> dict[str, Any]:
        window, own, width = config.windows[index], not config.borrows(index), config.width
        config = config.for_window(window)
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        query = self.matrix(("heads", "width"), (queries, inputs * width), config.qkv_bias)
        key = self.matrix(("key_heads", "width"), (keys, inputs * width), config.qkv_bias) if own else None
        norms = [self.norm(config, size if config.joint_head_norms else config.head_size) for size in (queries, keys)]
        return {
            "query": query,
            "key": key,
            "value": key if window is not None or config.full_values else None,
            "output": self.matrix(("width", "heads"), (width, queries), config.output_bias),
            "query_norm": norms[0] if config.head_norms else None,
            "key_norm": norms[1] if config.head_norms and own else None,
            "sinks": self.array((config.heads,)) if config.sinks else None,
            "attention_gate": query if config.gated_attention else None,
        }

    def _recurrence(self, config: Config) -> dict[str, Any]:
        key_heads, heads, key_size, value_size = config.delta or (1, 1, config.width, config.width)
        keys, values, bias = key_heads * key_size, heads * value_size, config.convolution_bias
        key, value, rate = (self.matrix(("heads", "width"), (n, config.width), bias) for n in (keys, values, heads))
        channels = 2 * keys + values if config.delta else values
        convolution = Convolution(self.array((channels, 1, config.taps)), self.array((channels,)) if bias else None)
        output = self.matrix(("width", "heads"), (config.width, values), bias)
        parts = {"query": key, "key": key, "value": value, "output": output, "convolution": convolution}
        delta = Delta(rate, rate, self.array((heads,)), self.array((heads,)), self.norm(config, value_size))
        return parts | ({"attention_gate": value, "delta": delta} if config.delta else {})

    def mlp(self, config: Config, inner: int) -> dict[str, Any]:
        up = self.matrix(("mlp", "width"), (inner, config.width), config.mlp_bias)
        down = self.matrix(("width", "mlp"), (config.width, inner), config.mlp_bias)
        return {"gate": up if config.gated_mlp else None, "up": up, "down": down}

    def _feed_forward(self, config: Config, index: int) -> dict[str, Any]:
        dense = self.mlp(config, config.borrowing_mlp_width if config.borrows(index) else config.mlp_width)
        if not config.experts or index in config.dense_layers:
            return dense
        parts, norm = {"experts": self._experts(config)}, self.norm(config, config.width)
        if config.beside_experts == "gated":
            return parts | dense | {"dense_share": Router(self.array((1, config.width)))}
        return parts | dense | {"expert_norms": ExpertNorms(norm, norm, norm)} if config.beside_experts else parts

    def _experts(self, config: Config) -> Experts:
        count, shards, bias = config.experts, sharding.axis_size(self.mesh, "model"), config.expert_bias
        if count % shards:
            raise SettingError(f"The mesh's model axis, {shards}, must divide this model's {count} experts.")
        up = self.matrix(("experts", "width"), (count * config.expert_width, config.width), bias)
        down = self.matrix(("experts", "mlp"), (count * config.width, config.expert_width), bias)
        router = Router(self.array((count, config.width)), self.array((count,)) if bias else None)
        if config.beside_experts == "normed":
            router = router.replace(input_gains=self.array((config.width,)), gains=self.array((count,)))
        gating = Gating.of(config.activation, config.expert_clamp)
        return Experts(router, up, up, down, config.chosen_experts, config.normalised_shares, gating)


def blueprint(config: Config, storage: Storage) -> Transformer:
    """The model with a `jax.ShapeDtypeStruct` for each array."""
    width, matrix, norm = config.width, storage.matrix, functools.partial(storage.norm, config)
    vocabulary, extra = matrix(("vocab", "width"), (config.vocab, width)), config.layers * config.layer_input_width
    inputs = matrix(("vocab", "width"), (config.vocab, extra)), matrix(("mlp", "width"), (extra, width))
    return Transformer(
        embedding=vocabulary,
        layers=tuple(storage.layer(config, index) for index in range(config.layers)),
        final_norm=norm(width),
        head=None if config.tied else vocabulary,
        positions=matrix(("context", "width"), (config.context, width)) if config.learned_positions else None,
        layer_inputs=LayerInputs(*inputs, norm(config.layer_input_width)) if extra else None,
        conditioning=Conditioning(norm(width), **storage.mlp(config, config.mlp_width)) if config.canvas else None,
        config=config,
        dtype=storage.dtype,
        kernels=storage.kernels,
        target=storage.target,
    )


def unquantized_arrays(plan: Any) -> dict[str, Any]:
    """The arrays that a plan is filled from, with the shapes that they have before they are quantised."""
    arrays = {name: x for name, x in named_arrays(plan).items() if not name.endswith((".scale", ".zero", ".order"))}
    return {name: x.update(shape=quantized.full_shape(x)) for name, x in arrays.items()}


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
            offset = config.norm_offset if name.endswith("_norm.weight") else 0
            arrays[name] = jnp.full(target.shape, 0 if name.endswith("bias") else 1 - offset, jnp.float32)
        arrays[name] = jax.device_put(arrays[name], target.sharding)
    return with_arrays(plan, arrays)
