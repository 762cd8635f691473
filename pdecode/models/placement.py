"""How a model's weights are held: their types, their quantisation and their place on the mesh."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.fp8 import FP8
from pdecode import sharding
from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.models.config import ModelConfig
from pdecode.models.names import named_arrays, named_linears, with_linears
from pdecode.ops import Linear, Norm, QuantizationConfig, quantization

READ_BY_ROWS = "vocab", "context"  # Matrices with one of these as their first axis can have no groups.


@dataclass(frozen=True)
class Placement:
    """Makes abstract weights, in which each array is a `jax.ShapeDtypeStruct`.

    Attributes:
        dtype: The type of the arithmetic.
        weights: The type of the matrices: float32, bfloat16, int8 or int4.
        target: The device. None stands for the mesh's devices, or for JAX's default one.
        grouped: Whether quantised matrices have a scale for each group of columns, where they can.
        wide: Whether float32 was asked for, and so holds even where bfloat16 would lose nothing.
        fp8_cache: Whether keys and values are cached in fp8.
    """

    dtype: str = "float32"
    weights: str = "float32"
    kernels: str = "auto"
    mesh: sharding.AnyMesh | None = None
    target: Device | None = None
    grouped: bool = False
    wide: bool = False
    fp8_cache: bool = False

    @property
    def device(self) -> Device:
        return self.target or Device.of_mesh(self.mesh)

    @staticmethod
    def of(model: Any, weights: str) -> "Placement":
        """Returns the placement of more `weights` beside a model, which may be abstract."""
        mesh = getattr(model.anchor.sharding, "mesh", None)
        return Placement(model.dtype, weights, model.kernels, mesh, model.target)

    def array(self, shape: tuple[int, ...], dtype: str = "float32", spec: P | None = None) -> Any:
        where = None if self.mesh is None else NamedSharding(self.mesh, spec or P())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

    def norm(self, config: ModelConfig, size: int | None = None) -> Norm:
        """Returns a norm over so many values, which by default are the residual stream's."""
        weight = self.array((size or config.hidden_size,))
        return Norm(weight, weight if config.norm.centered else None, config.norm.eps, config.norm.offset)

    def linear(self, axes: tuple[str, str], shape: tuple[int, int], bias: bool = False) -> Linear:
        """If it is read by rows, or its width is no multiple of a group, it is quantised with a scale for each row."""
        group = quantization.GROUPS.get(self.weights)
        if group and self.grouped and shape[1] % group == 0 and axes[0] not in READ_BY_ROWS:
            return self.quantized_linear(axes, shape, bias, QuantizationConfig(self.weights, group, "bfloat16"))
        return self.quantized_linear(axes, shape, bias, QuantizationConfig("int8", 0) if group else None)

    def quantized_linear(
        self, axes: tuple[str, str], shape: Any, bias: bool, form: QuantizationConfig | None
    ) -> Linear:
        (outs, width), kind = shape, quantization.stored_type(form.kind if form else self.weights)
        groups = (outs, width // form.group) if form and form.group else None
        spec = sharding.weight_spec(self.mesh, axes, groups or shape)
        linear = Linear(self.array((outs, width // quantization.PACKED.get(kind, 1)), kind, spec), axes)
        if form is not None:
            scale = self.array(groups, form.scale, spec) if groups else self.array((outs,))
            zero = self.array(scale.shape, "int8", spec) if form.zero else None
            linear = linear.replace(scale=scale, zero=zero, order=self.array((width,), "int32") if form.order else None)
        return linear.replace(bias=self.array((outs,)) if bias else None)

    def with_quantization(self, plan: Any, forms: Mapping[str, QuantizationConfig]) -> Any:
        """Returns an abstract model with some named linear layers quantised as a checkpoint has them."""
        named = named_linears(plan).items()
        shapes = {name: (x.axes, quantization.full_shape(x.weight), x.bias is not None) for name, x in named}
        return with_linears(plan, {name: self.quantized_linear(*shapes[name], form) for name, form in forms.items()})


def unquantized_arrays(plan: Any) -> dict[str, Any]:
    """Returns the arrays that an abstract model is filled from, with the shapes that they have before quantising."""
    arrays = {name: x for name, x in named_arrays(plan).items() if not name.endswith((".scale", ".zero", ".order"))}
    return {name: x.update(shape=quantization.full_shape(x)) for name, x in arrays.items()}


def with_fp8_inputs(model: Any) -> Any:
    """Returns the model with fp8 activations for all its layers' matrices that are in fp8, but for the experts'.

    Raises:
        SettingError: It has none.
    """
    linears = named_linears(model).items()
    chosen = {name: x for name, x in linears if x.weight.dtype == FP8 and x.axes[0] not in ("experts", *READ_BY_ROWS)}
    if not chosen:
        raise SettingError("activations='fp8' needs a checkpoint whose attention or dense MLPs have fp8 weights.")
    return with_linears(model, {name: linear.replace(fp8_inputs=True) for name, linear in chosen.items()})


def has_fp8_inputs(model: Any) -> bool:
    return any(linear.fp8_inputs for linear in named_linears(model).values())


def total_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def bytes_per_device(tree: Any) -> int:
    def size(x: Any) -> int:
        return math.prod(x.sharding.shard_shape(x.shape) if getattr(x, "sharding", None) else x.shape)

    return sum(size(x) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def is_quantised(model: Any) -> bool:
    """Returns whether any of a model's linear layers is. A draft's do not count."""
    return any(linear.scale is not None for linear in named_linears(model.without_draft()).values())
