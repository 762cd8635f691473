"""The residual stream, and the norms through which each half of a layer reads it and adds to it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels import samples
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.context import ForwardContext
from pdecode.ops.matmul import summed
from pdecode.ops.norm import Norm
from pdecode.ops.operation import Operation
from pdecode.ops.totals import unfused
from pdecode.ops.trial import Trial, budget_of


class Stream(NamedTuple):
    """The residual stream. The last addition may be left to the next norm's kernel, which saves launches."""

    base: Array  # [B, T, E]
    pending: Array | None = None  # [parts, B, T, E]

    @property
    def total(self) -> Array:
        return self.base if self.pending is None else self.base + summed(self.pending)


def _trial(backend: Backend, stream: Stream, norm: Norm, dtype: str) -> Trial:
    shape = 1, budget_of(stream.base.size // len(norm.weight)), len(norm.weight)
    parts = 0 if stream.pending is None else len(stream.pending)

    def sample() -> tuple[Stream, Norm]:
        base, pending = (jax.ShapeDtypeStruct(own, "float32") for own in (shape, (parts, *shape)))
        return samples.like((Stream(base, pending if parts else None), norm))  # type: ignore[arg-type]

    def run(backend: Backend, stream: Stream, norm: Norm) -> tuple[Array, Array]:
        return add_and_norm(ForwardContext(dtype, backend, None), stream, norm, dtype)

    return Trial(f"norms of {shape[1]} tokens of {shape[2]} to {dtype}, after {parts} additions", run, sample, 2e-2)


ADD_AND_NORM = Operation(_trial)  # Its kernels take a `Stream` and a `Norm`, with the setting `dtype`.


def add_and_norm(context: ForwardContext, stream: Stream, norm: Norm | None, dtype: str) -> tuple[Array, Array]:
    """Returns the stream's total, and that under the norm in `dtype`."""

    def reference(context: ForwardContext, stream: Stream, norm: Norm | None) -> tuple[Array, Array]:
        x = stream.base if stream.pending is None else context.by_rows(stream.total)
        return x, context.normed(norm, x).astype(dtype)

    if norm is None or not _has_kernel(context):
        return reference(context, stream, norm)
    rows = sharding.row_spec(context.mesh, stream.base.shape)
    in_specs = Stream(rows, None if stream.pending is None else P(None, *rows)), P()  # type: ignore[arg-type]

    def on_shards(kernel: Callable) -> Callable:
        return sharding.per_shard(kernel, context.mesh, in_specs, rows)

    plain, own = functools.partial(reference, context), sharding.shard_outlines((stream, norm), context.mesh, in_specs)
    return ADD_AND_NORM.select(context.backend, context.mesh, plain, on_shards, *own, dtype=dtype)(stream, norm)


def _has_kernel(context: ForwardContext) -> bool:
    """Training has no use for it, and would keep both arrays of a `Stream` for the gradient."""
    backend = context.backend
    return (
        context.token_mask is None and not backend.training and bool(ADD_AND_NORM.kernels.keys() & backend.candidates)
    )


class Residual(struct.PyTreeNode):
    """The residual stream, with the norms around the half of a layer that adds to it."""

    context: ForwardContext
    stream: Stream
    norm: Norm | None
    output_norm: Norm | None
    scale: float = struct.field(pytree_node=False)  # It multiplies what is added.

    def opened(self, dtype: Any = "float32") -> tuple["Residual", Array]:
        """Returns the residual with nothing pending, and the half's input in `dtype`."""
        x, normed = add_and_norm(self.context, self.stream, self.norm, dtype)
        return self.replace(stream=Stream(x)), normed

    def plus(self, parts: Array) -> Stream:
        """Returns the stream after a half whose result is the sum of `parts` [parts, B, T, E]."""
        if self.output_norm is None and self.scale == 1 and _has_kernel(self.context):
            return Stream(self.stream.total, parts)
        addition = summed(parts) if self.output_norm is None else self.output_norm(summed(parts), self.context.backend)
        return Stream(
            self.context.by_rows(self.stream.total + (addition if self.scale == 1 else unfused(addition * self.scale)))
        )
