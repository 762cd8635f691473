"""A feed-forward part that is a set of experts, of which each token chooses a few (arXiv 1701.06538).

The experts' matrices are stacked along their rows, so they are quantised, stored and sharded like any other matrix.
A shard of the `model` axis then holds whole experts.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import dot_transposed
from pdecode import native
from pdecode.models import expert_forms, sharding
from pdecode.models.backends import Backend, dispatch
from pdecode.models.matrix import Matrix
from pdecode.native import Gating, Weights


class Router(struct.PyTreeNode):
    weight: Array  # [experts, E] float32, whatever the other weights are
    bias: Array | None = None
    input_gains: Array | None = None  # [E]
    gains: Array | None = None  # [experts] of the shares

    def __call__(self, x: Array) -> Array:
        logits = dot_transposed(x if self.input_gains is None else x * self.input_gains, self.weight)
        return logits if self.bias is None else logits + self.bias


class Experts(struct.PyTreeNode):
    router: Router
    gate: Matrix  # [experts * inner, E]
    up: Matrix  # [experts * inner, E]
    down: Matrix  # [experts * E, inner]
    chosen: int = struct.field(pytree_node=False)  # by each token
    normalised: bool = struct.field(pytree_node=False)  # whether the chosen ones' shares add up to 1
    gating: Gating = struct.field(pytree_node=False, default=Gating())

    @property
    def count(self) -> int:
        return self.router.weight.shape[0]

    def read_by(self, tokens: int, dtype: str, backend: Backend) -> float:
        """How many a pass reads, if its tokens choose independently. A kernel reads none twice."""
        distinct = self.count * (1 - (1 - self.chosen / self.count) ** tokens)
        kernel = set(backend.candidates) & {"native", *self._ragged_kernels(tokens, dtype, backend)}
        return distinct if kernel else min(tokens * self.chosen, self.count)

    def _ragged_kernels(self, tokens: int, dtype: str, backend: Backend) -> list[str]:
        """Those that take its matrices. While few choices can meet, it costs less to gather each token's own."""
        matrices = self.gate, self.up, self.down
        types = {matrix.grouped or matrix.weight.dtype.name for matrix in matrices}
        if 2 * tokens * self.chosen <= self.count or types not in ({dtype}, {"int8"}):
            return []
        shapes = [(matrix.weight.shape[0] // self.count, matrix.weight.shape[1]) for matrix in matrices]
        fitting = (name for name, own in expert_forms.RAGGED.items() if all(own.supports(*shape) for shape in shapes))
        return [name for name in fitting if name != "mosaic" or backend.chip.multiplies(dtype)]

    def __call__(
        self, x: Array, real: Array | None, dtype: str, backend: Backend, routed_by: Array | None = None
    ) -> Array:
        """[B, T, E] float32 for the normed `x`. Tokens that are not `real` [B, T] choose nothing."""
        logits = self.router(x if routed_by is None else routed_by)
        best, ids = lax.top_k(logits, self.chosen)
        shares = jnp.exp(best - jax.nn.logsumexp(best if self.normalised else logits, -1, keepdims=True))
        shares = shares if self.router.gains is None else shares * self.router.gains[ids]
        ids = ids if real is None else jnp.where(real[..., None], ids, -1)
        mesh, matrices = sharding.mesh_of(self.up.weight), [m.for_kernel for m in (self.gate, self.up, self.down)]
        axis = None if sharding.is_foreign(mesh) else sharding.axis_for(mesh, "model", self.count)

        def on_shards(kernel: Callable) -> Callable:
            def merged(x: Array, ids: Array, shares: Array, matrices: list[Weights]) -> Array:
                held = len(matrices[-1].values) // x.shape[-1]
                ids -= lax.axis_index(axis) * held if axis else 0
                operands = x, jnp.where((ids >= 0) & (ids < held), ids, -1), shares
                result = kernel(*(y.reshape(-1, y.shape[-1]) for y in operands), matrices, self.gating).reshape(x.shape)
                return lax.psum(result, axis) if axis else result

            rows = sharding.row_spec(mesh, x.shape)
            return sharding.per_shard(merged, mesh, (rows, rows, rows, sharding.P(axis)), rows)

        fits = all(matrix.suits(dtype) for matrix in matrices) and matrices[0].kind == matrices[1].kind
        offered = {"native": on_shards(native.experts) if fits and not sharding.is_foreign(mesh) else None}
        tokens = sharding.share(mesh, "data", len(x)) * x.shape[1]
        for name in () if sharding.is_foreign(mesh) else self._ragged_kernels(tokens, dtype, backend):
            product = expert_forms.ragged_product(name, backend)
            offered[name] = on_shards(functools.partial(expert_forms.in_tiles, product, self.count))
        plain = on_shards(functools.partial(expert_forms.plain, self.count, backend.device.free_width))
        run = dispatch(backend, plain, expert_forms.ragged_trial(self.up.weight.dtype, dtype, backend), **offered)
        return run(x.astype(dtype), ids, shares, matrices)


def read_by_a_token(tree: Any, size: Callable[[Any], float]) -> float:
    """The `size` of some weights, without the experts that a token does not choose."""
    sets = [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, Experts)) if isinstance(x, Experts)]
    return size(tree) - sum((1 - x.chosen / x.count) * size((x.gate, x.up, x.down)) for x in sets)
