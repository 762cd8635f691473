"""Constraints on the device: each row follows tables, which `grammar/tables.py` describes.

A pass's drafts are pruned, the nodes that are free take forced text, and every node gets its mask.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.drafting.guesses import SUFFIX, Guesser
from pdecode.decoding.methods.blocks import Proposal
from pdecode.decoding.state import Rows
from pdecode.decoding.tree import Tree
from pdecode.grammar.tables import MASK, MOVES, ONLY
from pdecode.models import at_places
from pdecode.sampling import Logprobs
from pdecode.sampling.scores import no_scores

FREE = -1  # the base of a row with no constraint


class _Walk(NamedTuple):
    """A tree whose favourite path is being followed, and lengthened."""

    tokens: Array  # [B, T], as are the next two
    parents: Array
    states: Array
    node: Array  # [B, 1] where it stands
    suffix: Array  # [B, SUFFIX] the tokens up to there
    chance: Array  # [B, 1] that the verifier gets there
    room: Array  # [B, 1] the steps that it may still take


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

    def apply(self, rows: Rows, tree: Tree, price: float = 0.0, guess: Guesser | None = None) -> tuple[Tree, Array]:
        """Returns the tree, pruned and with forced text added, and the state after each node.

        Args:
            rows: The rows that it was drafted for.
            tree: The draft.
            price: A node is added only if the chance that the verifier accepts it is at least this.
            guess: Carries the path on where the text is not forced, so that it may reach more that is.
        """
        slots = jnp.zeros(tree.tokens.shape, bool) if tree.blocks is None else tree.blocks > 0
        states = self._of_nodes(rows, tree, slots)
        tree = tree._replace(tokens=jnp.where((states >= 0) | slots | self._free, tree.tokens, -1))
        return self._with_forced(rows, tree, slots, states, price, guess)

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

    def _with_forced(
        self, rows: Rows, tree: Tree, slots: Array, states: Array, price: float, guess: Guesser | None
    ) -> tuple[Tree, Array]:
        """Adds forced text along the drafter's favourite path.

        A block of masks moves down to the end of the forced text.
        """
        nodes = jnp.arange(slots.shape[1], dtype=jnp.int32)
        anchors = ((tree.parents[:, :, None] == nodes) & slots[:, :, None]).any(1)
        steps = jnp.ones(slots.shape, jnp.float32)  # Each node's chance, once its parent is accepted.
        if price and tree.confidences is not None:
            steps = tree.confidences / jnp.maximum(at_places(tree.confidences, tree.parents), 1e-9)

        def descend(walk: _Walk) -> _Walk:
            here = at_places(walk.states, walk.node)
            children, only = (walk.parents == walk.node) & (walk.states >= 0) & (nodes > 0), self._only(here)
            free, follows = (walk.states < 0) & ~slots & ~anchors, children.any(1, keepdims=True)
            target = jnp.where(follows, children, free).argmax(1, keepdims=True).astype(jnp.int32)
            token, step = only, jnp.zeros_like(walk.chance)
            if guess is not None:
                doubtful = ~follows & (only < 0) & ~slots.any(1, keepdims=True)  # A block must not hang from a guess.
                token, step = lax.cond(
                    doubtful.any(),
                    lambda: self._likeliest(here, *guess(walk.suffix, (room - walk.room)[:, 0])),
                    lambda: (only, jnp.zeros_like(walk.chance)),
                )
                token = jnp.where(doubtful, token, only)
            token = jnp.where(follows, at_places(walk.tokens, target), token)
            chance = walk.chance * jnp.where(only >= 0, 1, jnp.where(follows, at_places(steps, target), step))
            wanted = (token >= 0) & ~rows.is_stop(token) & (walk.room > 0) & (chance >= price)
            adds = wanted & ~follows & free.any(1, keepdims=True)
            new, moved = adds & (nodes == target), adds & slots & (walk.parents == walk.node)
            return _Walk(
                tokens=jnp.where(new, token, walk.tokens),
                parents=jnp.where(new, walk.node, jnp.where(moved, target, walk.parents)),
                states=jnp.where(new, self._moved(here, token), walk.states),
                node=target,
                suffix=jnp.concatenate([walk.suffix[:, 1:], token], 1),
                chance=chance,
                room=jnp.where(adds | (wanted & follows), walk.room - 1, 0),
            )

        room = jnp.minimum(self.rooms - rows.lengths - 1, self.depths)[:, None]
        room = jnp.where(rows.running[:, None] & ~self._free, room, 0)
        at_the_root = jnp.zeros_like(room), rows.newest(SUFFIX), jnp.ones(room.shape, jnp.float32), room
        first = _Walk(tree.tokens, tree.parents.astype(jnp.int32), states, *at_the_root)
        last = lax.while_loop(lambda walk: (walk.room > 0).any(), descend, first)
        return tree._replace(tokens=last.tokens, parents=last.parents), last.states

    def _likeliest(self, states: Array, tokens: Array, chances: Array) -> tuple[Array, Array]:
        """Returns [B, 1] twice: the likeliest of the `tokens` [B, n] that the `states` allow, and its chance then."""
        allowed = self._moved(states, tokens) >= 0
        rest = 1 - jnp.where(allowed, 0, chances).sum(1, keepdims=True)
        chances = jnp.where(allowed, chances, 0) / jnp.maximum(rest, 1e-9)
        best = chances.argmax(1, keepdims=True)
        return at_places(jnp.where(allowed, tokens, -1), best), at_places(chances, best)
