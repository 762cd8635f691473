"""Lookahead parallelism (arXiv 2402.02057): the devices along the mesh's `tree` share out the branches of a tree.

Each has the whole model and cache. It owns an equal run of the nodes, and computes their ancestors too, so a pass needs
no exchange. Logits stay where they were made. Only tokens cross, and then the state of the accepted path.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pallas_kernels.launch import pad_to
from pdecode import sharding
from pdecode.decoding.state import State
from pdecode.head import Head
from pdecode.models import ForwardBatch, PagedModel, at_places

_DEEP = 8  # ancestors that the middle width allows for, beyond a second run


def are_split(model: PagedModel, width: int) -> bool:
    return width > 1 and sharding.tree_shards(model.mesh) > 1


def widths_on_a_device(model: PagedModel, width: int) -> list[int]:
    """Returns the widths that are compiled, in rising order.

    The first nearly always does; only a long chain needs the last.
    """
    own = -(-width // sharding.tree_shards(model.mesh))
    return [*(n for n in (own + max(own // 2, 2), 2 * own + _DEEP) if 4 * n <= 3 * width), width]


def run_split(
    run: Callable, model: PagedModel, head: Head, state: State, forward_batch: ForwardBatch
) -> tuple[Array, Array, Any, Array]:
    """Calls `run(model, head, cache, sampler, forward_batch)` on each device's branches.

    Its results stay split by node.
    """
    mesh, (batch, width) = model.mesh, forward_batch.tokens.shape
    shards, widths = sharding.tree_shards(mesh), widths_on_a_device(model, width)

    def on_a_device(model: PagedModel, head: Head, cache: Any, sampler: Any, forward_batch: ForwardBatch) -> Any:
        count = -(-width // shards)
        own = jnp.minimum(lax.axis_index("tree") * count + jnp.arange(count), width - 1)
        needed = forward_batch.mask[:, own].any(1)
        order, places = jnp.argsort(~needed, 1), jnp.maximum(jnp.cumsum(needed, 1)[:, own] - 1, 0)

        def of_width(size: int) -> Any:
            part = at_places(forward_batch.only(needed), order[:, :size])
            part = part._replace(mask=jnp.take_along_axis(part.mask, order[:, None, :size], 2, mode="clip"))
            hidden, estimates, new_kv, states = run(model, head, cache, sampler, part)
            hidden, estimates, states = at_places((hidden, estimates, states), places)
            return hidden, estimates, _at_nodes(new_kv, places), states

        choice = (needed.sum(1).max() > jnp.array(widths[:-1])).sum()
        return lax.switch(choice, [functools.partial(of_width, size) for size in widths])

    rows = sharding.axis_for(mesh, "data", batch)
    given, nodes = (P(), P(), state.cache.specs(mesh), P(rows), P(rows)), P(rows, "tree")
    split = sharding.per_shard(on_a_device, mesh, given, (nodes, nodes, P(None, *nodes), nodes))
    hidden, estimates, new_kv, states = split(model, head, state.cache, state.rows.sampler, forward_batch)
    return hidden[:, :width], estimates[:, :width], jax.tree.map(lambda x: x[:, :, :width], new_kv), states[:, :width]


def along_path(model: PagedModel, values: Any, path: Array, counts: Array) -> Any:
    """Gives every device the `values` [L, B, T, ...] at the first `counts` [B] nodes of each `path` [B, T].

    They cross one depth at a time, so the traffic follows the tokens that were accepted and not the tree's width.
    """
    mesh = model.mesh

    def exchange(values: Any, path: Array, most: Array) -> Any:
        count = jax.tree.leaves(values)[0].shape[2]

        def one(depth: Array, found: Any) -> Any:
            owner, place = jnp.divmod(path[:, depth], count)
            taken = _at_nodes(values, place)
            mine = owner == lax.axis_index("tree")
            taken = jax.tree.map(lambda x: jnp.where(mine.reshape(-1, *[1] * (x.ndim - 2)), x, 0), taken)
            return jax.tree.map(lambda x, new: x.at[:, :, depth].set(new), found, lax.psum(taken, "tree"))

        empty = jax.tree.map(lambda x: jnp.zeros((*x.shape[:2], path.shape[1], *x.shape[3:]), x.dtype), values)
        return lax.fori_loop(0, most, one, empty)

    rows = sharding.axis_for(mesh, "data", len(path))
    padded = jax.tree.map(lambda x: pad_to(x, 2, sharding.tree_shards(mesh)), values)
    run = sharding.per_shard(exchange, mesh, (P(None, rows, "tree"), P(rows), P()), P(None, rows))
    return run(padded, path, counts.max())


def _at_nodes(layered: Any, places: Array) -> Any:
    return jax.tree.map(lambda x: jax.vmap(at_places, (0, None))(x, places), layered)
