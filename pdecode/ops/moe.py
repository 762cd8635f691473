"""The products of a mixture of experts (MoE), once each token has chosen its experts.

Every implementation takes one shard's part: tokens `x` [N, E], their experts `ids` [N, k] with -1 for those that
another shard holds, their routing weights [N, k], and the stacked gate, up and down matrices. It returns [N, E].
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import samples
from pallas_kernels.launch import power_of_two, precision
from pallas_kernels.ragged import TILES, reference
from pdecode import sharding
from pdecode.ops import quantization
from pdecode.ops.backend import Backend
from pdecode.ops.context import ForwardContext
from pdecode.ops.linear import as_a_reduction
from pdecode.ops.operation import Operation
from pdecode.ops.quantization import Weights
from pdecode.ops.self_test import SelfTest


class Gating(NamedTuple):
    """The experts' activation: g sigmoid(slope g + cubic g^3) (u + offset), with g under the limit and u within it."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0

    @staticmethod
    def of(activation: str, clamp: tuple[float, float] | None) -> "Gating":
        if clamp is not None:
            return Gating(clamp[0], limit=clamp[1], offset=1.0)
        slope = math.sqrt(8 / math.pi)  # tanh(x) is 2 sigmoid(2x) - 1.
        return {"silu": Gating(), "gelu_tanh": Gating(slope, 0.044715 * slope)}[activation]

    def apply(self, gate: Array, up: Array) -> Array:
        if self.limit < math.inf:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        slope = self.slope + self.cubic * gate**2 if self.cubic else self.slope
        return gate * jax.nn.sigmoid(slope * gate) * (up + self.offset)


def ragged_test(backend: Backend, dtype: str, choices: int, matrices: Sequence[Weights], **_: object) -> SelfTest:
    def results(name: str) -> Iterator[tuple[Array, Array]]:
        for tile, outs in zip(TILES, (192, 256, 256)):
            given = samples.ragged(tile, outs, 384, matrices[0].values.dtype, dtype)
            yield jax.jit(RAGGED_DOT.bound(name, backend))(*given)[:-tile], reference.product(*given)[:-tile]

    return SelfTest(f"ragged products ({dtype} with {matrices[0].values.dtype})", results, 1e-3)


# A kernel is judged by the arithmetic's type, the number of choices in a shard's pass, and the matrices.
MOE = Operation(ragged_test)
RAGGED_DOT = Operation()  # Its kernels multiply each tile of rows by one expert. `in_tiles` builds an MoE on them.


def moe(
    context: ForwardContext, x: Array, ids: Array, routing_weights: Array, matrices: list[Weights], gating: Gating
) -> Array:
    """Returns [B, T, E] in float32, for `x` [B, T, E] and each token's choices [B, T, k]. An id of -1 is no choice."""
    backend, mesh = context.backend, sharding.mesh_of(matrices[0].values)
    count = len(matrices[-1].values) // x.shape[-1]
    axis = None if sharding.is_foreign(mesh) else sharding.axis_for(mesh, "model", count)

    def on_shards(kernel: Callable) -> Callable:
        def merged(x: Array, ids: Array, routing_weights: Array, matrices: list[Weights]) -> Array:
            held = len(matrices[-1].values) // x.shape[-1]
            ids -= lax.axis_index(axis) * held if axis else 0
            operands = x, jnp.where((ids >= 0) & (ids < held), ids, -1), routing_weights
            result = kernel(*(y.reshape(-1, y.shape[-1]) for y in operands), matrices, gating).reshape(x.shape)
            return lax.psum(result, axis) if axis else result

        rows = sharding.row_spec(mesh, x.shape)
        return sharding.per_shard(merged, mesh, (rows, rows, rows, sharding.P(axis)), rows)

    choices = sharding.share(mesh, "data", len(x)) * math.prod(ids.shape[1:])
    plain = on_shards(functools.partial(_reference, count, backend.device.free_width))
    run = MOE.select(backend, mesh, plain, on_shards, context.dtype, choices, matrices, count=count)
    return run(x.astype(context.dtype), ids, routing_weights, matrices)


def _reference(
    count: int, free: int, x: Array, ids: Array, weights: Array, matrices: Sequence[Weights], gating: Gating
) -> Array:
    """`lax.ragged_dot` would be shorter, but for CPUs and GPUs XLA then multiplies every row by every expert."""
    stacks = _stacks(matrices, x)
    if ids.size <= count:
        return _weighted(_one_by_one(x, ids, stacks, gating), weights, ids >= 0)
    return _in_rounds(x, ids, weights, stacks, gating, min(max(2 * ids.size // count, free), len(x)))


def in_tiles(
    kernel: Callable, count: int, x: Array, ids: Array, weights: Array, matrices: Sequence[Weights], gating: Gating
) -> Array:
    """Sorts the tokens so that each expert's fill whole tiles, and multiplies them with a `RAGGED_DOT` kernel."""
    stacks, tile = _stacks(matrices, x), min(max(power_of_two(2 * ids.size // count), TILES[0]), TILES[-1])
    held = len(stacks[0].values)
    ranks, sizes = _ranks(ids, held)
    tiles, ends = (ids.size + min(held, ids.size) * (tile - 1)) // tile, jnp.cumsum(-(-sizes // tile))
    groups = (jnp.arange(tiles)[:, None] >= ends).sum(1, dtype=jnp.int32)
    places = jnp.where(ids < 0, tiles * tile, jnp.append(0, ends)[ids] * tile + ranks)

    def product(x: Array, stack: Weights) -> Array:
        result = kernel(x, stack.values, jnp.where(groups < held, groups, -1)).reshape(tiles, tile, -1)
        result = result if stack.scale is None else result * jnp.take(stack.scale, groups, 0, mode="clip")[:, None]
        result = result if stack.bias is None else result + jnp.take(stack.bias, groups, 0, mode="clip")[:, None]
        return result.reshape(len(x), -1)

    results = _gated(_placed(x, places, tiles * tile), stacks, gating, product)
    return _weighted(jnp.take(results, places, 0, mode="clip"), weights, ids >= 0)


def _stacks(matrices: Sequence[Weights], x: Array) -> list[Weights]:
    held = len(matrices[-1].values) // x.shape[1]
    return [jax.tree.map(lambda y: y.reshape(held, -1, *y.shape[1:]), matrix) for matrix in matrices]


def _ranks(ids: Array, held: int) -> tuple[Array, Array]:
    """Returns each choice's place among those of its expert, or -1, and how many choices each expert has."""
    picks = ids.reshape(-1, 1) == jnp.arange(held)
    counts = jnp.cumsum(picks, 0)
    return ((picks * counts).sum(1) - 1).reshape(ids.shape), counts[-1]


def _placed(x: Array, places: Array, rows: int) -> Array:
    """Returns so many rows, with each token in its `places` [N, k]."""
    return x[jnp.zeros(rows, jnp.int32).at[places].set(lax.broadcasted_iota(jnp.int32, places.shape, 0), mode="drop")]


def _one_by_one(x: Array, ids: Array, stacks: Sequence[Weights], gating: Gating) -> Array:
    """Returns [N, k, E]. Each product is a reduction, into which XLA fuses the gathering of its expert."""

    def product(x: Array, stack: Weights) -> Array:
        chosen = jax.tree.map(lambda y: y.at[jnp.maximum(ids, 0)].get(mode="promise_in_bounds"), stack)
        weight, scale, bias = _for_a_product(chosen, x)
        return as_a_reduction(x, weight) * scale + bias

    return _gated(x[:, None], stacks, gating, product)


def _in_rounds(x: Array, ids: Array, weights: Array, stacks: Sequence[Weights], gating: Gating, room: int) -> Array:
    """In a round, every expert takes `room` of its tokens. Later rounds run only if some expert has more."""
    held = len(stacks[0].values)
    ranks = _ranks(ids, held)[0]

    def product(x: Array, stack: Weights) -> Array:
        weight, scale, bias = _for_a_product(stack, x)
        options = {"precision": precision(x.dtype), "preferred_element_type": jnp.float32}
        return jnp.einsum("eri,eoi->ero", x, weight, **options) * scale[:, None] + bias[:, None]  # type: ignore[call-overload]

    def one(first: Array | int) -> Array:
        now = (ranks >= first) & (ranks < first + room)
        places = jnp.where(now, ids * room + ranks - first, held * room)
        taken = _placed(x, places, held * room).reshape(held, room, -1)
        results = _gated(taken, stacks, gating, product).reshape(held * room, -1)
        return _weighted(jnp.take(results, places, 0, mode="clip"), weights, now)

    def add(turn: Array, total: Array) -> Array:
        return lax.cond(ranks.max() >= turn * room, lambda: total + one(turn * room), lambda: total)

    rounds = -(-len(x) // room)
    return one(0) if rounds == 1 else lax.fori_loop(0, rounds, add, jnp.zeros(x.shape, jnp.float32))


def _gated(x: Array, stacks: Sequence[Weights], gating: Gating, product: Callable[[Array, Weights], Array]) -> Array:
    gate, up, down = stacks
    return product(gating.apply(product(x, gate), product(x, up)).astype(x.dtype), down)


def _weighted(results: Array, weights: Array, used: Array) -> Array:
    return jnp.where(used[..., None], results * weights[..., None], 0).sum(1)


def _for_a_product(stack: Weights, x: Array) -> tuple[Array, Array, Array]:
    """Returns weights [..., out, in] in the type of `x`, with the scale and the bias that each output still needs."""
    values, scale, bias, zero = stack
    ones = jnp.ones(values.shape[:-1])
    bias = 0 * ones if bias is None else bias
    if scale is None or scale.ndim < values.ndim:
        return values.astype(x.dtype), ones if scale is None else scale, bias
    return quantization.dequantize_for(x, values, scale, zero), ones, bias
