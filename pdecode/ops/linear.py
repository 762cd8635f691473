"""Linear layers in any weight format, with their LoRAs. This is the one place where a model multiplies by weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels import fp8, samples
from pallas_kernels.launch import dot_transposed
from pallas_kernels.linear import Gating
from pdecode import sharding
from pdecode.ops import quantization
from pdecode.ops.backend import Backend
from pdecode.ops.lora import Lora, LoraBank, additions, banked_additions
from pdecode.ops.matmul import gated, matmul, matmul_in_parts, summed
from pdecode.ops.operation import Operation, with_gradient_of
from pdecode.ops.quantization import QuantizationConfig, Weights
from pdecode.ops.trial import Trial, budget_of

_MOST_TRIED = 2**15 + 13  # rows of an embedding in a trial; the last lies in no whole block


def _embedding_trial(backend: Backend, weight: Any, ids: Any) -> Trial:
    count, (vocab, width) = budget_of(ids.size), (min(len(weight), _MOST_TRIED), weight.shape[1])

    def sample() -> tuple[Array, Linear]:
        matrix = Linear(samples.matrix(0, vocab, width, "int8").values, ("vocab", "width"))
        return (vocab - 1 - 37 * jnp.arange(count)[None]) % vocab, matrix

    title = f"{count} rows of an int8 embedding of {vocab} by {width}"
    return Trial(title, lambda backend, ids, matrix: matrix.rows(ids, backend), sample, 0)


EMBEDDING = Operation(_embedding_trial)  # Its kernels take a matrix and ids, and return those rows in float32.


class Linear(struct.PyTreeNode):
    """A weight matrix, which may be quantised and may have a bias and a LoRA. An embedding is one too."""

    weight: Array  # [out, in] holds float32, bfloat16, or codes as `quantization` describes.
    axes: tuple[str, str] = struct.field(pytree_node=False)  # These logical names decide the sharding.
    scale: Array | None = None  # [out], or [out, groups]
    bias: Array | None = None  # [out]
    lora: Lora | None = None
    zero: Array | None = None  # [out, groups] int8
    order: Array | None = None  # [in] gives the input's column for each stored one.
    bank: LoraBank | None = None  # Only an engine's own view of a model has one.
    fp8_inputs: bool = struct.field(pytree_node=False, default=False)  # Whether each token is rounded to fp8 first.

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
        return weight + dot_transposed(self.lora.scaled_up.astype(jnp.float32), self.lora.down.astype(jnp.float32).T)


def project(
    x: Array,
    linears: Sequence[Linear],
    backend: Backend,
    adapted: Array | bool = True,
    gating: Gating | None = None,
    slots: Array | None = None,
) -> list[Array]:
    """Returns `x` [..., in] through each linear layer, in float32, in the parts that `matmul_in_parts` describes.

    Args:
        x: The tokens, in the type of the arithmetic.
        linears: Layers that take the same input, and so can share a launch.
        backend: The kernels that the user asked for, and the device.
        adapted: [...] says which tokens get the LoRAs.
        gating: With it, the one result is the gated product of two layers, in the type of `x`.
        slots: [...] says which adapter of the layers' banks each token gets.
    """
    loras = {at: linear.lora for at, linear in enumerate(linears) if linear.lora is not None and adapted is not False}
    banks = {at: linear.bank for at, linear in enumerate(linears) if linear.bank is not None and slots is not None}
    if not loras and not banks and all(linear.order is None and not linear.fp8_inputs for linear in linears):
        return matmul_in_parts(x, [linear.weights for linear in linears], linears[0].axes, backend, gating)
    if all(linear.order is None and linear.fp8_inputs == linears[0].fp8_inputs for linear in linears):
        results = _products(x, linears, backend)
    else:
        inputs = (x if linear.order is None else jnp.take(x, linear.order, -1, mode="clip") for linear in linears)
        results = [_products(own, [linear], backend)[0] for own, linear in zip(inputs, linears)]
    highs = additions(x, [*loras.values()], None if isinstance(adapted, bool) else adapted, backend) if loras else []
    highs += banked_additions(x, [*banks.values()], slots, backend) if banks and slots is not None else []
    for at, high in zip([*loras, *banks], highs):
        results[at] = (summed(results[at]) + high)[None]
    return gated(results, gating, x.dtype)


def _products(x: Array, linears: Sequence[Linear], backend: Backend) -> list[Array]:
    """Returns the products in parts, without the LoRAs."""
    matrices, exact = [own.weights for own in linears], functools.partial(matmul, axes=linears[0].axes, backend=backend)
    if not linears[0].fp8_inputs:
        return matmul_in_parts(x, matrices, linears[0].axes, backend)

    def rounded(x: Array, matrices: list[Weights]) -> list[Array]:
        codes, scale = fp8.by_rows(x)
        in_fp8 = backend.device.multiplies_fp8 and x.dtype == jnp.bfloat16
        results = exact(codes.astype(fp8.FP8 if in_fp8 else x.dtype), [w._replace(bias=None) for w in matrices])
        return [y * scale if w.bias is None else y * scale + w.bias for y, w in zip(results, matrices)]

    return [result[None] for result in with_gradient_of(exact, rounded)(x, matrices)]


@jax.jit
def gathered(node: Linear | Array) -> Array:
    """Returns an array, or a linear layer's `dense` matrix, whole on every device."""
    array = node.dense() if isinstance(node, Linear) else node
    return sharding.replicate(array, sharding.mesh_of(array))
