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

from pdecode.decoding import branches
from pdecode.decoding.state import Rows, State
from pdecode.errors import SettingError
from pdecode.head import Head
from pdecode.models import Cache, ForwardBatch, PagedModel, at_places
from pdecode.models.batch import Output
from pdecode.models.flat import Section, flatten
from pdecode.sampling import Logprobs, Sampler


class Tree(NamedTuple):
    """A draft: guesses at the next tokens, as a tree for each row.

    Attributes:
        tokens: [B, T]. Node 0 is the row's newest token, whatever you put there. A token of -1 marks a node as unused.
        parents: [B, T] holds each node's parent, and 0 for node 0.
        blocks: [B, T] is above 0 for a mask, which sees all the nodes with its number and is never accepted.
        confidences: [B, T] holds the drafter's chance that the path to each node is accepted.
    """

    tokens: Array
    parents: Array
    blocks: Array | None = None
    confidences: Array | None = None

    @staticmethod
    def chain(tokens: Array) -> "Tree":
        """Returns the tree in which each of the `tokens` [B, T] is the child of the one before it."""
        parents = jnp.maximum(jnp.arange(tokens.shape[1], dtype=jnp.int32) - 1, 0)
        return Tree(tokens, jnp.broadcast_to(parents, tokens.shape))

    def rooted(self, newest: Array) -> "Tree":
        """Returns the tree with `newest` [B, 1] as node 0 and every parent in range, so that no mistake can change the
        output.
        """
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
        """Returns the tree with so many more nodes, which hold nothing."""
        padded = jax.tree.map(lambda x: pad(x, [(0, 0), (0, extra)]), self)
        return padded._replace(tokens=pad(self.tokens, [(0, 0), (0, extra)], constant_values=-1))

    def by_branch(self) -> "Tree":
        """Orders the nodes depth first, so that a run of them has few ancestors outside it.

        Siblings keep their order.
        """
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
    new_kv: Any
    states: Array  # [B, T, n, E]
    forced: Array | None = None  # [B, T] as in a `Verdict`


class Verdict(NamedTuple):
    """What a drafter learns from a pass.

    Attributes:
        tree: The tree that was verified.
        estimates: [B, T, V] holds the logits after each node, or a certified head's estimates of them.
        hidden: [B, T, E] holds the final states.
        last: [B] holds the deepest accepted node. The row's newest token follows it.
        before: The rows as they were when the tree was proposed.
        states: [B, T, n, E] holds the residual stream after each of the drafter's `target_layers`.
        forced: [B, T] holds the only token that a constraint allows after a node, if its logits were therefore not
            computed and its estimates are zeros; and otherwise -1. It is None where no logits were left out.
    """

    tree: Tree
    estimates: Array
    hidden: Array
    last: Array
    before: Rows
    states: Array
    forced: Array | None = None

    def within(self, width: int, lineage: Array) -> "Verdict":
        """Returns the verdict as if the tree had only its first `width` nodes."""
        path = path_to(self.last, lineage)
        places = jnp.arange(path.shape[1])
        own = (jnp.cumsum(path >= width, 1) == 0) & (places < at_places(lineage, self.last).sum(1, keepdims=True))
        by_node = self.tree, self.estimates, self.hidden, self.states, self.forced
        tree, estimates, hidden, states, forced = jax.tree.map(lambda x: x[:, :width], by_node)
        tree = tree._replace(parents=jnp.where(tree.parents < width, tree.parents, 0))
        last = at_places(path, own.sum(1) - 1).astype(self.last.dtype)
        return Verdict(tree, estimates, hidden, last, self.before, states, forced)


def path_to(last: Array, lineage: Array) -> Array:
    """Returns [B, T], the node at each depth on the way to `last` [B], and 0 after it."""
    depths = lineage.sum(-1, dtype=jnp.int32) - 1
    return (at_places(lineage, last)[:, None] & (depths[:, None] == jnp.arange(depths.shape[1])[:, None])).argmax(-1)


def run_tree(
    model: PagedModel,
    head: Head,
    state: State,
    tree: Tree,
    layers: Sequence[int],
    budgets: Sequence[int] = (),
    allowed: Array | None = None,
) -> Pass:
    """Runs a tree through the model.

    Given several token `budgets` for a shard, in rising order, it packs all rows' nodes into the first that holds them.
    Where `allowed` [B, T, words] leaves one token, the CPU computes no logits. An accelerator would gain nothing.
    """
    lineage = tree.lineage()
    batch, shards = _forward_batch(model, state, tree, lineage), state.cache.shards

    def look(
        model: PagedModel, head: Head, cache: Cache, sampler: Sampler, batch: ForwardBatch
    ) -> tuple[Array, Array, Any, Array]:
        hidden, new_kv, states = model.forward(cache, batch, layers)
        return hidden, head.scan(model, hidden, sampler), new_kv, states

    def run(budget: int) -> tuple[Array, Array, Any, Array]:
        if shards * budget >= tree.tokens.size:
            return look(model, head, state.cache, state.rows.sampler, batch)
        section = Section.packed(batch, shards, budget)
        hidden, estimates, *rest = look(model, head, state.cache, state.rows.sampler, flatten([section]))
        hidden, new_kv, states = section.output(Output(hidden, *rest))
        return hidden, model.by_token(section.own(estimates)), new_kv, states

    if branches.are_split(model, tree.tokens.shape[1]):
        return Pass(tree, lineage, *branches.run_split(look, model, head, state, batch))
    if allowed is not None and model.skips_padding:
        hidden, new_kv, states = model.forward(state.cache, batch, layers)
        forced = _only_tokens(allowed, state.rows.sampler)
        forced = forced if batch.slots is None else jnp.where(batch.slots, -1, forced)
        estimates = head.scan(model, unless_forced(hidden, forced), state.rows.sampler)
        return Pass(tree, lineage, hidden, estimates, new_kv, states, forced)
    if len(budgets) < 2:
        return Pass(tree, lineage, *run(tree.tokens.size))
    needed = batch.mask.any(2).reshape(shards, -1).sum(1).max()
    choice = (needed > jnp.array(budgets[:-1])).sum()
    return Pass(tree, lineage, *lax.switch(choice, [functools.partial(run, budget) for budget in budgets]))


def unless_forced(hidden: Array, forced: Array | None) -> Array:
    """Returns the states that the head is given. The CPU's kernels skip those that are zeros."""
    return hidden if forced is None else jnp.where(forced[..., None] < 0, hidden, 0)


def _only_tokens(allowed: Array, sampler: Sampler) -> Array:
    """Returns [B, T], the token of each mask that allows just one, and otherwise -1. A score or a bias needs logits."""
    sizes = lax.population_count(allowed).astype(jnp.int32)
    places = 32 * jnp.arange(allowed.shape[-1]) + 31 - lax.clz(allowed).astype(jnp.int32)
    plain = (sampler.logprobs == Logprobs.NONE) & ~sampler.biased
    return jnp.where((sizes.sum(-1) == 1) & plain[:, None], (sizes * places).sum(-1), -1).astype(jnp.int32)


def run_tree_beside(
    model: PagedModel, head: Head, state: State, tree: Tree, layers: Sequence[int], chunk: ForwardBatch
) -> tuple[Pass, Output]:
    """Runs a tree and a prefill `chunk` of other rows in one pass. Returns the chunk's output too."""
    lineage = tree.lineage()
    batch = flatten([Section(x, state.cache.shards) for x in (_forward_batch(model, state, tree, lineage), chunk)])
    output = model.forward(state.cache, batch, layers)
    (hidden, new_kv, states), of_chunk = (section.output(output) for section in batch.sections)
    return Pass(tree, lineage, hidden, head.scan(model, hidden, state.rows.sampler), new_kv, states), of_chunk


def _forward_batch(model: PagedModel, state: State, tree: Tree, lineage: Array) -> ForwardBatch:
    """Rows that have ended, and nodes that hold no token, are padding."""
    positions = state.cache.lengths[:, None] + lineage.sum(-1, dtype=jnp.int32) - 1
    mask, slots, real = lineage, None, tree.tokens >= 0
    if tree.blocks is not None:
        slots = tree.blocks > 0
        real |= slots
        mask |= slots[:, :, None] & (tree.blocks[:, :, None] == tree.blocks[:, None, :])
    tokens = jnp.clip(tree.tokens, 0, model.config.vocab_size - 1)
    return ForwardBatch(tokens, positions, mask, slots, slots).only(real & state.rows.running[:, None])
