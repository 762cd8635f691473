"""Linear layers in any weight format, with their LoRAs. This is the one place where a model multiplies by weights."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels import samples
from pallas_kernels.launch import dot_transposed
from pdecode import sharding
from pdecode.ops import quantization
from pdecode.ops.backend import Backend
from pdecode.ops.operation import Operation
from pdecode.ops.quantization import QuantizationConfig, Weights
from pdecode.ops.self_test import SelfTest

_FUSED_ROWS = 4  # Up to here a product is a reduction, into which XLA fuses dequantizing. A dot has it written out.


def _embedding_test(backend: Backend, *_: Array) -> SelfTest:
    def results(name: str) -> list[tuple[Array, Array]]:
        _, weight, ids, _ = samples.chosen(5, 301, 256, jnp.int8, jnp.float32)
        return [(EMBEDDING.bound(name, backend)(weight, ids), weight[ids])]

    return SelfTest("rows of an int8 embedding", results, 0)


MATMUL = Operation()  # Its kernels take `x` and a list of `Weights` of one kind, and return a list of products.
EMBEDDING = Operation(_embedding_test)  # Its kernels take a matrix and ids, and return those rows in float32.


class Lora(struct.PyTreeNode):
    """A low-rank addition, `up @ down` (arXiv 2106.09685)."""

    down: Array  # [rank, in]
    up: Array  # [out, rank]


class Linear(struct.PyTreeNode):
    """A weight matrix, which may be quantised and may have a bias and a LoRA. An embedding is one too."""

    weight: Array  # [out, in] holds float32, bfloat16, or codes as `quantization` describes.
    axes: tuple[str, str] = struct.field(pytree_node=False)  # These logical names decide the sharding.
    scale: Array | None = None  # [out], or [out, groups]
    bias: Array | None = None  # [out]
    lora: Lora | None = None
    zero: Array | None = None  # [out, groups] int8
    order: Array | None = None  # [in] gives the input's column for each stored one.

    @property
    def grouped(self) -> bool:
        return self.weights.grouped

    @property
    def weights(self) -> Weights:
        return Weights(self.weight, self.scale, self.bias, self.zero)

    @property
    def quantization(self) -> QuantizationConfig | None:
        if self.scale is None:
            return None
        kind, group = quantization.kind_of(self.weight), self.weights.group if self.grouped else 0
        return QuantizationConfig(kind, group, self.scale.dtype.name, self.zero is not None, self.order is not None)

    def rows(self, ids: Array, backend: Backend) -> Array:
        """Looks up `ids` [B, ...], and returns [B, ..., in] in float32. A matrix that is read so has no groups."""

        def on_shards(take_rows: Callable) -> Callable:
            """Each shard gives the rows that it holds. For a single id, XLA would gather the whole matrix."""

            def on_shard(weight: Array, ids: Array) -> Array:
                if not outputs or sharding.is_foreign(mesh):
                    return take_rows(weight, ids)
                ids -= lax.axis_index(outputs) * len(weight)
                held = (ids >= 0) & (ids < len(weight))
                return lax.psum(jnp.where(held[..., None], take_rows(weight, jnp.where(held, ids, 0)), 0), outputs)

            outputs, inputs = spec = sharding.weight_spec(mesh, self.axes, self.weight.shape)
            out_spec = sharding.row_spec(mesh, (*ids.shape, 0), inputs)
            return sharding.per_shard(on_shard, mesh, (spec, sharding.row_spec(mesh, ids.shape)), out_spec)

        mesh = sharding.mesh_of(self.weight)
        reference = on_shards(lambda weight, ids: weight[ids].astype(jnp.float32))
        rows = EMBEDDING.select(backend, mesh, reference, on_shards, self.weight, ids)(self.weight, ids)
        return rows if self.scale is None else rows * self.scale[ids][..., None]

    def dense(self) -> Array:
        """Returns the whole matrix in float32, with its LoRA merged."""
        weight = self.weight if self.scale is None else quantization.dequantize(self.weight, self.scale, self.zero)
        weight = (weight if self.order is None else weight[:, jnp.argsort(self.order)]).astype(jnp.float32)
        if self.lora is None:
            return weight
        return weight + dot_transposed(self.lora.up.astype(jnp.float32), self.lora.down.astype(jnp.float32).T)


def project(x: Array, linears: Sequence[Linear], backend: Backend, adapted: Array | bool = True) -> list[Array]:
    """Returns `x` [..., in] through each linear layer, in float32. `adapted` [...] says which tokens get the LoRAs."""
    weights = [Weights(each.weight, each.scale if each.grouped else None, zero=each.zero) for each in linears]
    if all(linear.order is None for linear in linears):
        results = matmul(x, weights, linears[0].axes, backend)
    else:
        inputs = (x if linear.order is None else jnp.take(x, linear.order, -1, mode="clip") for linear in linears)
        results = [matmul(own, [w], linears[0].axes, backend)[0] for own, w in zip(inputs, weights)]
    for index, linear in enumerate(linears):
        if linear.scale is not None and not linear.grouped:
            results[index] *= linear.scale
        if linear.bias is not None:
            results[index] += linear.bias
    loras = {index: linear.lora for index, linear in enumerate(linears) if linear.lora is not None}
    if loras and adapted is not False:
        lows = matmul(x, [Weights(lora.down) for lora in loras.values()], None, backend)
        for (index, lora), low in zip(loras.items(), lows):
            low = low if adapted is True else jnp.where(adapted[..., None], low, 0)
            results[index] += dot_transposed(low.astype(x.dtype), lora.up.astype(x.dtype))
    return results


def matmul(x: Array, matrices: Sequence[Weights], axes: tuple[str, str] | None, backend: Backend) -> list[Array]:
    """Returns `x @ w.T` in float32 for each matrix. Only groups' scales are applied. `axes` gives their sharding."""

    def reference(x: Array, matrices: list[Weights]) -> list[Array]:
        dot = _mixed_precision if backend.training and x.dtype == jnp.bfloat16 else dot_transposed
        return [dot(x, w.astype(x.dtype)) if s is None else _by_groups(x, w, s, z) for w, s, _, z in matrices]

    def on_shards(kernel: Callable, x: Array, matrices: list[Weights]) -> list[Array]:
        shapes = [(w.values if w.scale is None else w.scale).shape for w in matrices]  # No group is cut in two.
        specs = [sharding.weight_spec(mesh if axes else None, axes or ("", ""), shape) for shape in shapes]
        if len({(matrix.kind, spec) for matrix, spec in zip(matrices, specs)}) > 1:
            return [on_shards(kernel, x, [matrix])[0] for matrix in matrices]
        outputs, inputs = specs[0]
        summed = (lambda *operands: lax.psum(kernel(*operands), inputs)) if inputs else kernel
        in_specs = (sharding.row_spec(mesh, x.shape, inputs), specs)
        return sharding.per_shard(summed, mesh, in_specs, sharding.row_spec(mesh, x.shape, outputs))(x, matrices)

    mesh = sharding.mesh_of(matrices[0].values)
    run = MATMUL.select(backend, mesh, reference, lambda kernel: functools.partial(on_shards, kernel), x, matrices)
    return list(run(x, list(matrices)))


@jax.custom_vjp
def _mixed_precision(x: Array, weight: Array) -> Array:
    """Computes a product whose gradient is narrowed to the operands' type.

    A wide gradient would widen the weights too.
    """
    return dot_transposed(x, weight)


def _narrowed_gradients(operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = operands
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    narrow = gradient.astype(x.dtype)
    return product("...o,oi->...i", narrow, weight).astype(x.dtype), product("...o,...i->oi", narrow, x).astype(x.dtype)


_mixed_precision.defvjp(lambda *operands: (dot_transposed(*operands), operands), _narrowed_gradients)


def _by_groups(x: Array, codes: Array, scale: Array, zero: Array | None) -> Array:
    weight = quantization.dequantize_for(x, codes, scale, zero)
    return dot_transposed(x, weight) if x.size > _FUSED_ROWS * x.shape[-1] else as_a_reduction(x, weight)


def as_a_reduction(x: Array, weight: Array) -> Array:
    """Multiplies `x` [..., in] by `weight` [..., out, in], in a form into which XLA fuses what makes the weights."""
    return (x[..., None, :].astype(jnp.float32) * weight.astype(jnp.float32)).sum(-1)


@jax.jit
def gathered(node: Linear | Array) -> Array:
    """Returns an array, or a linear layer's `dense` matrix, whole on every device."""
    array = node.dense() if isinstance(node, Linear) else node
    return sharding.replicate(array, sharding.mesh_of(array))
