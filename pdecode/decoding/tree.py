"""Draft trees, and their pass through the model.

Node 0 is the newest token of the text, which is not cached yet. A node sits `depth` positions after it and sees the
cache and its ancestors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode.decoding import branches
from pdecode.decoding.state import Rows, State
from pdecode.errors import SettingError
from pdecode.head import Head
from pdecode.models import Cache, Feed, Model
from pdecode.models.protocol import at_places
from pdecode.sampling import Sampler


class Tree(NamedTuple):
    tokens: Array  # [B, T]
    parents: Array  # [B, T] 0 for node 0
    blocks: Array | None = None  # [B, T] above 0: a mask that sees all nodes with its number, and is never accepted
    confidences: Array | None = None  # [B, T] the drafter's chance that the path to each node is accepted

    @staticmethod
    def chain(tokens: Array) -> "Tree":
        parents = jnp.maximum(jnp.arange(tokens.shape[1], dtype=jnp.int32) - 1, 0)
        return Tree(tokens, jnp.broadcast_to(parents, tokens.shape))

    def rooted(self, newest: Array) -> "Tree":
        """With `newest` [B, 1] as node 0 and every parent in the tree, so that no mistake can change the output."""
        shapes = {jnp.shape(x) for x in self if x is not None}
        if len(shapes) > 1 or len(shape := shapes.pop()) != 2 or shape[0] != len(newest) or not shape[1]:
            raise SettingError(
                f"A tree's arrays must all be [{len(newest)} rows, nodes], not {jax.tree.map(jnp.shape, self)}."
            )
        root = jnp.arange(shape[1]) == 0
        parents = jnp.where(root, 0, jnp.clip(self.parents, 0, shape[1] - 1))
        blocks = None if self.blocks is None else jnp.where(root, 0, self.blocks)
        return Tree(jnp.where(root, newest, self.tokens), parents, blocks, self.confidences)

    def widened(self, extra: int, pad: Callable[..., Any] = jnp.pad) -> "Tree":
        """With so many more nodes, which hold nothing."""
        padded = jax.tree.map(lambda x: pad(x, [(0, 0), (0, extra)]), self)
        return padded._replace(tokens=pad(self.tokens, [(0, 0), (0, extra)], constant_values=-1))

    def by_branch(self) -> "Tree":
        """Depth first, so that a run of nodes has few ancestors outside it. Siblings keep their order."""
        lineage, nodes = self.lineage(), jnp.arange(self.tokens.shape[1])
        after_parent = (nodes > 0) + jnp.where(self.elders(), lineage.sum(1)[:, None], 0).sum(2)
        places = jnp.where(lineage, after_parent[:, None], 0).sum(2, dtype=jnp.int32)
        moved = self._replace(parents=at_places(places, self.parents))
        return at_places(moved, (places[:, None] == nodes[:, None]).argmax(2))

    def elders(self) -> Array:
        """[B, T, T] whether node j is an earlier sibling of node i."""
        nodes = jnp.arange(self.tokens.shape[1])
        return (self.parents[:, :, None] == self.parents[:, None]) & (nodes > 0) & (nodes < nodes[:, None])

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
    fresh: Any
    states: Array  # [B, T, n, E]


class Verdict(NamedTuple):
    """What a drafter learns from a pass."""

    tree: Tree
    estimates: Array  # [B, T, V]
    hidden: Array  # [B, T, E]
    last: Array  # [B] the deepest accepted node; the row's newest token follows it
    before: Rows  # as they were when the tree was proposed
    states: Array  # [B, T, n, E] after each of the drafter's `target_layers`

    def within(self, width: int, lineage: Array) -> "Verdict":
        """As if the tree had only its first nodes."""
        path = path_to(self.last, lineage)
        places = jnp.arange(path.shape[1])
        own = (jnp.cumsum(path >= width, 1) == 0) & (places < at_places(lineage, self.last).sum(1, keepdims=True))
        tree, *parts = jax.tree.map(lambda x: x[:, :width], (self.tree, self.estimates, self.hidden, self.states))
        tree = tree._replace(parents=jnp.where(tree.parents < width, tree.parents, 0))
        last = at_places(path, own.sum(1) - 1).astype(self.last.dtype)
        return Verdict(tree, parts[0], parts[1], last, self.before, parts[2])


def path_to(last: Array, lineage: Array) -> Array:
    """[B, T] the node at each depth on the way to `last` [B], and 0 after it."""
    depths = lineage.sum(-1, dtype=jnp.int32) - 1
    return (at_places(lineage, last)[:, None] & (depths[:, None] == jnp.arange(depths.shape[1])[:, None])).argmax(-1)


def run_tree(
    model: Model, head: Head, state: State, tree: Tree, layers: Sequence[int], widths: Sequence[int] = ()
) -> Pass:
    """Rows that have ended, and nodes that hold no token, are padding.

    Given several `widths` in rising order, it runs the first that leaves out only padding.
    """
    mask = lineage = tree.lineage()
    positions = state.cache.lengths[:, None] + lineage.sum(-1, dtype=jnp.int32) - 1
    slots, real = None, tree.tokens >= 0
    if tree.blocks is not None:
        slots = tree.blocks > 0
        real |= slots
        mask |= slots[:, :, None] & (tree.blocks[:, :, None] == tree.blocks[:, None, :])
    tokens = jnp.clip(tree.tokens, 0, model.config.vocab - 1)
    feed = Feed(tokens, positions, mask, slots, slots).only(real & state.rows.running[:, None])

    def look(model: Model, head: Head, cache: Cache, sampler: Sampler, feed: Feed) -> tuple[Array, Array, Any, Array]:
        hidden, fresh, states = model.forward(cache, feed, layers)
        return hidden, head.scan(model, hidden, sampler), fresh, states

    def run(width: int) -> tuple[Array, Array, Any, Array]:
        narrow = jax.tree.map(lambda x: x[:, :width], feed)
        narrow = narrow._replace(mask=narrow.mask[..., :width])
        hidden, estimates, fresh, states = look(model, head, state.cache, state.rows.sampler, narrow)
        if width == mask.shape[1]:
            return hidden, estimates, fresh, states
        hidden, estimates, states = (pad_to(x, 1, mask.shape[1]) for x in (hidden, estimates, states))
        return hidden, estimates, jax.tree.map(lambda x: pad_to(x, 2, mask.shape[1]), fresh), states

    if branches.are_split(model, mask.shape[1]):
        return Pass(tree, lineage, *branches.run_split(look, model, head, state, feed))
    if len(widths) < 2:
        return Pass(tree, lineage, *run(mask.shape[1]))
    needed = jnp.where(feed.mask.any(2), jnp.arange(mask.shape[1]) + 1, 0).max()
    choice = (needed > jnp.array(widths[:-1])).sum()
    return Pass(tree, lineage, *lax.switch(choice, [functools.partial(run, width) for width in widths]))
