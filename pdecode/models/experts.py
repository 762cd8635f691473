"""A feed-forward part that is a set of experts, of which each token chooses a few (arXiv 1701.06538).

The experts' matrices are stacked along their rows, so they are quantised, stored and sharded like any other matrix.
A shard of the `model` axis then holds whole experts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import dot_transposed, precision
from pdecode import native
from pdecode.models import quantized, sharding
from pdecode.models.backends import Backend, dispatch
from pdecode.models.matrix import Matrix
from pdecode.native import Weights


class Router(struct.PyTreeNode):
    weight: Array  # [experts, E] float32, whatever the other weights are


class Experts(struct.PyTreeNode):
    router: Router
    gate: Matrix  # [experts * inner, E]
    up: Matrix  # [experts * inner, E]
    down: Matrix  # [experts * E, inner]
    chosen: int = struct.field(pytree_node=False)  # by each token
    normalised: bool = struct.field(pytree_node=False)  # whether the chosen ones' shares add up to 1

    @property
    def count(self) -> int:
        return self.router.weight.shape[0]

    def read_by(self, tokens: int, kernel: bool) -> float:
        """How many a pass reads, if its tokens choose independently. The CPU's `kernel` reads none twice."""
        distinct = self.count * (1 - (1 - self.chosen / self.count) ** tokens)
        return distinct if kernel else min(tokens * self.chosen, self.count)

    def __call__(self, x: Array, real: Array | None, dtype: str, backend: Backend) -> Array:
        """[B, T, E] float32 for the normed `x`. Tokens that are not `real` [B, T] choose nothing."""
        logits = dot_transposed(x, self.router.weight)
        best, ids = lax.top_k(logits, self.chosen)
        shares = jnp.exp(best - jax.nn.logsumexp(best if self.normalised else logits, -1, keepdims=True))
        ids = ids if real is None else jnp.where(real[..., None], ids, -1)
        mesh, matrices = sharding.mesh_of(self.up.weight), [m.for_kernel for m in (self.gate, self.up, self.down)]
        axis = None if sharding.is_foreign(mesh) else sharding.axis_for(mesh, "model", self.count)

        def on_shards(kernel: Callable) -> Callable:
            def merged(x: Array, ids: Array, shares: Array, matrices: list[Weights]) -> Array:
                held = len(matrices[-1].values) // x.shape[-1]
                ids -= lax.axis_index(axis) * held if axis else 0
                operands = x, jnp.where((ids >= 0) & (ids < held), ids, -1), shares
                result = kernel(*(y.reshape(-1, y.shape[-1]) for y in operands), matrices).reshape(x.shape)
                return lax.psum(result, axis) if axis else result

            rows = sharding.row_spec(mesh, x.shape)
            return sharding.per_shard(merged, mesh, (rows, rows, rows, sharding.P(axis)), rows)

        fits = all(matrix.suits(dtype) for matrix in matrices) and not sharding.is_foreign(mesh)
        plain = on_shards(functools.partial(_plain, self.count, backend.device.free_width))
        run = dispatch(backend, plain, native=on_shards(native.experts) if fits else None)
        return run(x.astype(dtype), ids, shares, matrices)


def read_by_a_token(tree: Any, size: Callable[[Any], float]) -> float:
    """The `size` of some weights, without the experts that a token does not choose."""
    sets = [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, Experts)) if isinstance(x, Experts)]
    return size(tree) - sum((1 - x.chosen / x.count) * size((x.gate, x.up, x.down)) for x in sets)


def _plain(count: int, free: int, x: Array, ids: Array, shares: Array, matrices: Sequence[Weights]) -> Array:
    """[N, E] for x [N, E], and [N, chosen] of this shard's experts, or -1, with their shares.

    `lax.ragged_dot` would be shorter, but for CPUs and GPUs XLA makes it a product of every row with every expert.
    """
    held = len(matrices[-1].values) // x.shape[1]
    stacks = [jax.tree.map(lambda y: y.reshape(held, -1, *y.shape[1:]), matrix) for matrix in matrices]
    if ids.size <= count:
        return _weighted(_one_by_one(x, ids, stacks), shares, ids >= 0)
    return _in_rounds(x, ids, shares, stacks, min(max(2 * ids.size // count, free), len(x)))


def _one_by_one(x: Array, ids: Array, stacks: Sequence[Weights]) -> Array:
    """[N, chosen, E]. Each product is a reduction, into which XLA fuses the gathering of its expert."""

    def product(x: Array, stack: Weights) -> Array:
        chosen = jax.tree.map(lambda y: y.at[jnp.maximum(ids, 0)].get(mode="promise_in_bounds"), stack)
        weight, scale = _for_a_product(chosen, x)
        return (x[..., None, :].astype(jnp.float32) * weight.astype(jnp.float32)).sum(-1) * scale

    return _gated(x[:, None], stacks, product)


def _in_rounds(x: Array, ids: Array, shares: Array, stacks: Sequence[Weights], room: int) -> Array:
    """In a round, every expert takes `room` of its tokens. Later rounds run only if some expert has more."""
    held, flat = len(stacks[0].values), ids.ravel()
    picks = flat[:, None] == jnp.arange(held)
    ranks = jnp.where(flat < 0, -1, (picks * (jnp.cumsum(picks, 0) - 1)).sum(1)).reshape(ids.shape)
    tokens = lax.broadcasted_iota(jnp.int32, ids.shape, 0)

    def product(x: Array, stack: Weights) -> Array:
        weight, scale = _for_a_product(stack, x)
        options = {"precision": precision(x.dtype), "preferred_element_type": jnp.float32}
        return jnp.einsum("eri,eoi->ero", x, weight, **options) * scale[:, None]  # type: ignore[call-overload]

    def one(first: Array | int) -> Array:
        now = (ranks >= first) & (ranks < first + room)
        places = jnp.where(now, ids * room + ranks - first, held * room)
        taken = jnp.zeros(held * room, jnp.int32).at[places].set(tokens, mode="drop")
        results = _gated(x[taken].reshape(held, room, -1), stacks, product).reshape(held * room, -1)
        return _weighted(jnp.take(results, places, 0, mode="clip"), shares, now)

    def add(turn: Array, total: Array) -> Array:
        return lax.cond(ranks.max() >= turn * room, lambda: total + one(turn * room), lambda: total)

    rounds = -(-len(x) // room)
    return one(0) if rounds == 1 else lax.fori_loop(0, rounds, add, jnp.zeros(x.shape, jnp.float32))


def _gated(x: Array, stacks: Sequence[Weights], product: Callable[[Array, Weights], Array]) -> Array:
    gate, up, down = stacks
    return product((jax.nn.silu(product(x, gate)) * product(x, up)).astype(x.dtype), down)


def _weighted(results: Array, shares: Array, used: Array) -> Array:
    return jnp.where(used[..., None], results * shares[..., None], 0).sum(1)


def _for_a_product(stack: Weights, x: Array) -> tuple[Array, Array]:
    """Weights [..., out, in] in the type of `x`, and what is left to scale each output by."""
    values, scale, _ = stack
    if scale is None or scale.ndim < values.ndim:
        return values.astype(x.dtype), jnp.ones(values.shape[:-1]) if scale is None else scale
    wide = quantized.widened_for(x, values.reshape(-1, values.shape[-1]), scale.reshape(-1, scale.shape[-1]))
    return wide.reshape(*values.shape[:-1], -1), jnp.ones(values.shape[:-1])
