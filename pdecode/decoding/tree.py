"""Draft trees and the one verifier.

Node 0 is the newest token of the text, which is not cached yet. A node sits `depth` positions after it and sees the
cache and its ancestors. The verifier takes the model's token at a node and descends to the children that hold it, so
what a drafter proposes can change only the speed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.state import Rows, State, Status
from pdecode.head import Head
from pdecode.models import Feed, KeysValues, Transformer, forward


class Tree(NamedTuple):
    tokens: Array  # [B, T]
    parents: Array  # [B, T] 0 for node 0
    blocks: Array | None = None  # [B, T] above 0: a mask that sees all nodes with its number, and is never accepted

    @staticmethod
    def chain(tokens: Array) -> "Tree":
        parents = jnp.maximum(jnp.arange(tokens.shape[1], dtype=jnp.int32) - 1, 0)
        return Tree(tokens, jnp.broadcast_to(parents, tokens.shape))

    def lineage(self) -> Array:
        """[B, T, T] whether node j is node i or one of its ancestors."""
        nodes = jnp.arange(self.tokens.shape[1])
        reach = ((nodes[:, None] == nodes) | (self.parents[:, :, None] == nodes)).astype(jnp.float32)
        for _ in range(max(len(nodes) - 2, 0).bit_length()):
            reach = jnp.minimum(reach @ reach, 1)
        return reach > 0


class Pass(NamedTuple):
    """A tree after the model has seen it."""

    tree: Tree
    lineage: Array  # [B, T, T]
    hidden: Array  # [B, T, E]
    estimates: Array  # [B, T, V] of the logits after each node; at a mask, of the token in its place
    fresh: KeysValues


class Verdict(NamedTuple):
    """What a drafter learns from a pass."""

    tree: Tree
    estimates: Array  # [B, T, V]
    hidden: Array  # [B, T, E]
    last: Array  # [B] the deepest accepted node; the row's newest token follows it
    before: Rows  # as they were when the tree was proposed


def run_tree(model: Transformer, head: Head, state: State, tree: Tree) -> Pass:
    mask = lineage = tree.lineage()
    positions = state.cache.position[:, None] + lineage.sum(-1, dtype=jnp.int32) - 1
    slots = None
    if tree.blocks is not None:
        slots = tree.blocks > 0
        mask |= slots[:, :, None] & (tree.blocks[:, :, None] == tree.blocks[:, None, :])
    tokens = jnp.clip(tree.tokens, 0, model.config.vocab - 1)
    hidden, fresh = forward(model, state.cache, Feed(tokens, positions, mask, slots, slots))
    return Pass(tree, lineage, hidden, head.scan(model, hidden), fresh)


def extend(
    model: Transformer, head: Head, rows: Rows, hidden: Array, estimates: Array, allowed: Array | None, live: Array
) -> tuple[Rows, Array]:
    """Commits the model's token after one node [B, ...] of each `live` row, and returns it."""
    pick, tally = head.pick(model, hidden, estimates, rows.draw(allowed), live)
    rows = rows.fail(live & ~pick.finite, Status.NON_FINITE)
    rows = rows.replace(tally=jax.tree.map(lambda total, x: total + jnp.where(live, x, 0), rows.tally, tally))
    return rows.commit(pick.token[:, None], 1 * live, pick.logprob[:, None], rows.passes[:, None]), pick.token


def verify(model: Transformer, head: Head, state: State, seen: Pass, allowed: Array | None) -> tuple[State, Verdict]:
    """Commits the longest path that the model agrees with. `allowed` [B, T, words] is a constraint's mask per node."""
    tree, before = seen.tree, state.rows
    batch, width = tree.tokens.shape
    nodes = jnp.arange(width)
    drafts = (nodes > 0) if tree.blocks is None else (nodes > 0) & (tree.blocks == 0)

    # Siblings may hold the same token. All that match stay in the frontier, so that the longest path wins.
    def descend(walk: tuple[Rows, Array, Array, Array]) -> tuple[Rows, Array, Array, Array]:
        rows, frontier, node, live = walk

        def at_node(x: Array) -> Array:
            return jnp.take_along_axis(x, node[:, None, None], 1, mode="clip")[:, 0]

        mask = None if allowed is None else at_node(allowed)
        rows, token = extend(model, head, rows, at_node(seen.hidden), at_node(seen.estimates), mask, live)
        frontier = (
            drafts & jnp.take_along_axis(frontier, tree.parents, 1, mode="clip") & (tree.tokens == token[:, None])
        )
        live &= rows.running & frontier.any(1)
        return rows, frontier, jnp.where(live, frontier.argmax(1).astype(jnp.int32), node), live

    with jax.named_scope("verify"):
        walk = (before.count_pass(), jnp.tile(nodes == 0, (batch, 1)), jnp.zeros(batch, jnp.int32), before.running)
        rows, _, last, _ = descend(walk) if width == 1 else lax.while_loop(lambda walk: walk[3].any(), descend, walk)

    on_path = jnp.take_along_axis(seen.lineage, last[:, None, None], 1, mode="clip")
    path = (on_path & (seen.lineage.sum(-1)[:, None, :] == nodes[:, None] + 1)).argmax(-1)
    cache = state.cache.append(seen.fresh.take(path), rows.lengths - before.lengths, model.mesh)
    return state.replace(cache=cache, rows=rows), Verdict(tree, seen.estimates, seen.hidden, last, before)
