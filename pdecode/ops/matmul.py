"""Products of tokens with matrices in any format, on a mesh. `pallas_kernels.linear` has the accelerators' kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pallas_kernels import samples
from pallas_kernels.fp8 import FP8
from pallas_kernels.launch import dot_transposed, pad_to
from pallas_kernels.linear import Gating, Weights, grid, reference
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.operation import Operation
from pdecode.ops.quantization import describe
from pdecode.ops.totals import row_sum
from pdecode.ops.trial import Trial, budget_of

Axes = tuple[str, str] | None  # These are a matrix's logical axes, which give its sharding.

_MOST_TRIED = 2**15  # rows of a matrix in a trial
_SMALL = 2**21  # weights


def _trial(backend: Backend, x: Any, matrices: Sequence[Weights], gating: Gating | None, **_: Any) -> Trial:
    rows, sizes = budget_of(len(x)), [min(matrix.outs, _MOST_TRIED) for matrix in matrices]

    def sample() -> tuple[Array, list[Weights]]:
        return samples.inputs(rows, x.shape[1], x.dtype), [
            *map(samples.matrix_like, range(len(sizes)), matrices, sizes)
        ]

    formats = ", ".join(f"{outs} by {matrix.width} in {describe(matrix)}" for outs, matrix in zip(sizes, matrices))
    title = f"products of {rows} rows in {x.dtype} with {formats}{f', under {gating}' * bool(gating)}"
    exact = gating is None and x.dtype != FP8
    return Trial(title, lambda backend, x, own: matmul(x, own, None, backend, gating), sample, 1e-3 if exact else 3e-2)


# Its kernels take `x` [rows, in] and a list of `Weights` of one kind, with the settings `gating` and `splits`. They
# return what `pallas_kernels.linear` describes, and may use fewer splits than they are offered.
MATMUL = Operation(_trial, "products")


def matmul(
    x: Array, matrices: Sequence[Weights], axes: Axes, backend: Backend, gating: Gating | None = None
) -> list[Array]:
    """Returns `x` [..., in] times each matrix in float32. A `gating` gives one result, in the type of `x`."""
    return [*map(summed, matmul_in_parts(x, matrices, axes, backend, gating))]


def summed(parts: Array) -> Array:
    """Adds up [parts, ...] in order, which leaves XLA no choice of another."""
    return functools.reduce(jnp.add, parts)


def gated(parts: Sequence[Array], gating: Gating | None, dtype: Any) -> list[Array]:
    """Applies the gating, if there is one, to products that were made without it."""
    return list(parts) if gating is None else [gating.apply(*map(summed, parts)).astype(dtype)[None]]


def matmul_in_parts(
    x: Array, matrices: Sequence[Weights], axes: Axes, backend: Backend, gating: Gating | None = None
) -> list[Array]:
    """Is `matmul`, but each result is [parts, ..., out] and still to be `summed`, which the next kernel can do."""
    mesh = sharding.mesh_of(matrices[0].values)
    shapes = [
        (w.scale if w.scale is not None and w.grouped else w.values).shape for w in matrices
    ]  # Groups stay whole.
    specs = [sharding.weight_spec(mesh if axes else None, axes or ("", ""), shape) for shape in shapes]
    (outputs, inputs), rows = specs[0], sharding.row_spec(mesh, x.shape)[:-1]
    if len({(matrix.kind, spec) for matrix, spec in zip(matrices, specs)}) > 1:
        return gated([matmul_in_parts(x, [matrix], axes, backend)[0] for matrix in matrices], gating, x.dtype)
    if inputs and (
        gating or any(matrix.bias is not None for matrix in matrices)
    ):  # Both must wait for the shards' sum.
        bare = matmul(x, [matrix._replace(bias=None) for matrix in matrices], axes, backend)
        return gated([(y if w.bias is None else y + w.bias)[None] for y, w in zip(bare, matrices)], gating, x.dtype)

    by_array = [jax.tree.map(lambda y: specs[0] if y.ndim == 2 else P(outputs), matrix) for matrix in matrices]
    in_specs = P(*rows, inputs), by_array
    own_x, own_matrices = sharding.shard_outlines((x, list(matrices)), mesh, in_specs)
    operands = own_x.update(shape=(own_x.size // own_x.shape[-1], own_x.shape[-1])), own_matrices
    small = backend.invariant and all(w.outs * w.width <= _SMALL for w in matrices)
    if small and not MATMUL.can_run(backend, *operands, gating=gating):
        return gated([_by_row_sums(x, matrix, backend)[None] for matrix in matrices], gating, x.dtype)
    split = backend.device.platform == "gpu" and MATMUL.choose(backend, mesh, *operands, gating=gating)
    splits = grid.splits_for(own_matrices, backend.chip.cores) if split else 1
    parts = 1 if gating or inputs else splits

    def on_shards(kernel: Callable) -> Callable:
        def on_shard(x: Array, matrices: list[Weights]) -> list[Array]:
            results = [y.reshape(len(y), *x.shape[:-1], -1) for y in kernel(x.reshape(-1, x.shape[-1]), matrices)]
            if inputs and not sharding.is_foreign(mesh):
                return [across_shards(summed(y), inputs, backend)[None] for y in results]
            return [pad_to(y, 0, parts) for y in results]

        return sharding.per_shard(on_shard, mesh, in_specs, P(None, *rows, outputs))

    def plain(x: Array, matrices: list[Weights]) -> list[Array]:
        dot = _mixed_precision if backend.training and x.dtype == jnp.bfloat16 else dot_transposed

        def by(product: Callable, x: Array, matrices: list[Weights]) -> list[Array]:
            return gated([product(x, matrix, dot)[None] for matrix in matrices], gating, x.dtype)

        if needs_widening(x, matrices[0], backend) and not sharding.is_foreign(mesh):
            return on_shards(functools.partial(by, reference.narrow_product))(x, matrices)
        return [pad_to(y, 0, parts) for y in by(reference.whole_product, x, matrices)]

    run = MATMUL.select(backend, mesh, plain, on_shards, *operands, gating=gating, splits=splits)
    return list(run(x, list(matrices)))


def across_shards(x: Array, axis: str, backend: Backend) -> Array:
    """Sums over a mesh axis. An all-reduce picks its order by the array's size, so an invariant model gathers."""
    return summed(lax.all_gather(x, axis)) if backend.invariant else lax.psum(x, axis)


def _by_row_sums(x: Array, matrix: Weights, backend: Backend) -> Array:
    """Returns an invariant product with a matrix that is too small for the kernels, such as a router or a LoRA."""
    x = x.astype(jnp.bfloat16) if x.dtype == FP8 else x
    terms = x[..., None, :].astype(jnp.float32) * reference.widened(matrix, x).astype(jnp.float32)
    return reference.finished(row_sum(terms, backend)[..., 0], matrix)


def needs_widening(x: Array, matrix: Weights, backend: Backend) -> bool:
    """Returns whether XLA would write the weights out before it multiplied by them."""
    narrow = matrix.values.dtype.itemsize == 1 and matrix.values.dtype != x.dtype
    return matrix.grouped or (narrow and not backend.device.widens_in_products(matrix.values.dtype))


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
