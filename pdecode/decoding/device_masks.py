"""Constraints on the device: each row follows tables, which `grammar/tables.py` describes.

A pass's drafts are pruned, the nodes that are free take forced text, and every node gets its mask.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.methods.blocks import Proposal
from pdecode.decoding.state import Rows
from pdecode.decoding.tree import Tree
from pdecode.grammar.tables import MASK, MOVES, ONLY
from pdecode.sampling import Logprobs
from pdecode.sampling.scores import no_scores

FREE = -1  # the base of a row with no constraint


class DeviceMasks(NamedTuple):
    """The tables of a batch's constraints, and where each row stands in them."""

    words: Array  # the tables of one or more constraints
    bases: Array  # [B] where each row's begin
    states: Array  # [B] after its text
    rooms: Array  # [B] the length to which forced text may bring it
    depths: Array  # [B] how deep in a tree forced text may stand

    def allowed(self, states: Array, vocab: int) -> Array:
        """Returns the bit masks [B, n, words] of the tokens that may follow `states` [B, n]."""
        starts = self.bases[:, None] + self._read(states + MASK)
        masks = jax.vmap(jax.vmap(lambda at: lax.dynamic_slice_in_dim(self.words, at, -(-vocab // 32))))(starts)
        return lax.bitcast_convert_type(jnp.where(self._free[..., None], -1, masks), jnp.uint32)

    def apply(self, rows: Rows, tree: Tree) -> tuple[Tree, Array]:
        """Returns the tree, pruned and with forced text added, and the state after each node."""
        slots = jnp.zeros(tree.tokens.shape, bool) if tree.blocks is None else tree.blocks > 0
        states = self._of_nodes(rows, tree, slots)
        tree = tree._replace(tokens=jnp.where((states >= 0) | slots | self._free, tree.tokens, -1))
        return self._with_forced(rows, tree, slots, states)

    def reviewed(self, rows: Rows, proposal: Proposal) -> tuple[Proposal, Array]:
        """Returns a block's proposal as the host's review would leave it, and whether that has nothing to prove or to
        add.

        That is where the model's own picks fill the holes validly, and no forced text comes next.
        """
        slots, room = jnp.arange(proposal.tokens.shape[1]), (rows.limits - rows.produced)[:, None]
        unsettled = proposal.masked.any(1) & ~proposal.chosen.any(1)
        passed_over = self._free | (unsettled | ~rows.running)[:, None]
        masked = proposal.masked | (proposal.chosen & (slots >= room) & ~passed_over)

        def follow(states: Array, tokens: Array) -> tuple[Array, Array]:
            return self._moved(states, tokens[:, None]), states[:, 0]

        last, before = lax.scan(follow, self.states[:, None], proposal.tokens.T)
        allowed = jnp.concatenate([before.T[:, 1:], last], 1) >= 0
        stops = rows.is_stop(proposal.tokens) & allowed
        ended, shown = jnp.cumsum(stops, 1) > stops, ~masked & (slots < room)
        first_hole = (jnp.cumsum(masked, 1) == 1) & masked & (slots < room)
        faults = (shown & ~allowed & ~ended) | (first_hole & (self._only(before.T) >= 0))
        faults |= ~(shown & proposal.chosen).any(1, keepdims=True)
        return proposal._replace(masked=masked), ~(faults & ~passed_over).any()

    def caught_up(self, since: Array, rows: Rows) -> "DeviceMasks":
        """Follows each text from the length `since` [B], for which the states hold, to its end."""
        since = jnp.where(self._free[:, 0], rows.lengths, since)

        def follow(offset: Array, states: Array) -> Array:
            at = since + offset
            return jnp.where((at < rows.lengths)[:, None], self._moved(states, rows.read(at, 1)), states)

        return self._replace(states=lax.fori_loop(0, (rows.lengths - since).max(), follow, self.states[:, None])[:, 0])

    def after(self, before: Rows, rows: Rows) -> tuple["DeviceMasks", Rows]:
        """Follows what the rows have gained. An end token that is forced takes no pass, unless it is to be scored."""
        masks = self.caught_up(before.lengths, rows)
        only, sampler = self._only(masks.states[:, None]), rows.sampler
        ends = ((only >= 0) & rows.is_stop(only))[:, 0] & (sampler.logprobs == Logprobs.NONE) & ~sampler.biased
        rows = rows.commit(only, 1 * ends, no_scores(only.shape, sampler.room), rows.passes[:, None])
        return masks, rows

    @property
    def _free(self) -> Array:
        return self.bases[:, None] == FREE

    def _read(self, places: Array) -> Array:
        return self.words.at[self.bases[:, None] + places].get(mode="clip")

    def _moved(self, states: Array, tokens: Array) -> Array:
        """Returns the states after `tokens`, with -1 where a token is not allowed."""
        return jnp.where((states < 0) | (tokens < 0), -1, self._read(states + MOVES + self._read(tokens)))

    def _only(self, states: Array) -> Array:
        return jnp.where((states < 0) | self._free, -1, self._read(states + ONLY))

    def _of_nodes(self, rows: Rows, tree: Tree, slots: Array) -> Array:
        """Returns the state after each node, a level at a time.

        Nothing follows an end token, so a draft of one is dropped.
        """
        root = jnp.arange(slots.shape[1]) == 0
        tokens = jnp.where(slots | rows.is_stop(tree.tokens) | self._free, -1, tree.tokens)

        def deeper(states: Array) -> Array:
            moved = self._moved(jnp.take_along_axis(states, tree.parents, 1, mode="clip"), tokens)
            return jnp.where(root, self.states[:, None], moved)

        first = jnp.where(root, self.states[:, None], -1)
        return lax.while_loop(lambda x: (x[0] != x[1]).any(), lambda x: (x[1], deeper(x[1])), (first, deeper(first)))[1]

    def _with_forced(self, rows: Rows, tree: Tree, slots: Array, states: Array) -> tuple[Tree, Array]:
        """Adds forced text along the drafter's favourite path.

        A block of masks moves down to the end of the forced text.
        """
        nodes = jnp.arange(slots.shape[1], dtype=jnp.int32)
        anchors = ((tree.parents[:, :, None] == nodes) & slots[:, :, None]).any(1)

        def descend(walk: tuple[Array, ...]) -> tuple[Array, ...]:
            tokens, parents, states, node, room = walk
            here = jnp.take_along_axis(states, node, 1, mode="clip")
            children, only = (parents == node) & (states >= 0) & (nodes > 0), self._only(here)
            free, follows = (states < 0) & ~slots & ~anchors, children.any(1, keepdims=True)
            adds = ~follows & (only >= 0) & ~rows.is_stop(only) & free.any(1, keepdims=True) & (room > 0)
            target = jnp.where(follows, children, free).argmax(1, keepdims=True).astype(jnp.int32)
            new = adds & (nodes == target)
            parents = jnp.where(new, node, jnp.where(adds & slots & (parents == node), target, parents))
            states = jnp.where(new, self._moved(here, only), states)
            return jnp.where(new, only, tokens), parents, states, target, jnp.where(follows | adds, room - 1, 0)

        room = jnp.minimum(self.rooms - rows.lengths - 1, self.depths)[:, None]
        room = jnp.where(rows.running[:, None] & ~self._free, room, 0)
        walk: tuple[Array, ...] = tree.tokens, tree.parents.astype(jnp.int32), states, jnp.zeros_like(room), room
        tokens, parents, states, *_ = lax.while_loop(lambda walk: (walk[-1] > 0).any(), descend, walk)
        return tree._replace(tokens=tokens, parents=parents), states
