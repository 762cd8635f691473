"""Grows the tree of a learned draft, in rounds.

In a round the draft looks at all the promising nodes at once, and the tree becomes the likeliest paths among every
node's guesses. So a run that recycling copied is checked in one round, and over a block's predictions the rounds arrive
at DDTree's tree. They stop when too little rests on the nodes that are new.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.drafting.candidates import Candidates, blended, ranked
from pdecode.decoding.drafting.growth import Nodes, copy_of_longest_match
from pdecode.decoding.drafting.guesses import SUFFIX, guesses
from pdecode.decoding.drafting.successors import Successors
from pdecode.decoding.state import Rows
from pdecode.decoding.tree import Tree
from pdecode.models import Draft, ForwardBatch, Guess, at_places

_CANDIDATES = 8, 16  # of the draft's at each node: for trees of up to 16 nodes, and for wider ones


class _Round(NamedTuple):
    nodes: Nodes
    known: Array  # [B, T] whether the draft has been asked at a node
    ready: Array  # [B, T] whether it can be
    inherited: Array | None  # [B, T, E]


@dataclass(frozen=True)
class Grower:
    draft: Draft
    ask: Callable[[ForwardBatch, Array | None], Guess]  # the draft's `guess`
    rows: Rows
    tables: Successors | None  # recycling's, if its guesses share the tree
    boldness: Array  # [B]
    threshold: float

    def grow(self, first: Guess, width: int) -> Tree:
        """Grows the tree from the draft's `first` guesses.

        It starts as a chain, since rounds add only one level each.
        """
        rows, given = self.rows, first.logits.shape[1]
        opening = self._ranked(first, jnp.broadcast_to(jnp.arange(given), first.logits.shape[:2]), width)

        def from_the_opening(nodes: Nodes) -> _Round:
            drafted, carried = at_places((opening, first.carried), nodes.depths)
            return self._regrown(nodes, drafted, carried, nodes.depths < given)

        def another(last: _Round) -> _Round:
            nodes, asked = last.nodes, self._stakes(last) > 0
            if not self.draft.guess_cost:
                return from_the_opening(nodes)
            tree = Tree(nodes.suffixes[..., -1].clip(0, rows.vocab - 1), nodes.parents)
            batch = ForwardBatch(tree.tokens, rows.lengths[:, None] - 1 + nodes.depths, tree.lineage())
            guess = self.ask(batch.only(asked), last.inherited)
            return self._regrown(nodes, self._ranked(guess, nodes.depths, width), guess.carried, asked)

        def if_worth_it(_: Array, last: _Round) -> _Round:
            new = jnp.where(last.known, 0, self._stakes(last)).sum()
            return lax.cond(new > self.threshold * rows.running.sum(), another, lambda same: same, last)

        recent = rows.newest(SUFFIX)
        chain = jax.vmap(functools.partial(copy_of_longest_match, count=width - 1))(rows, recent)
        if given > 1:
            chain = chain.at[:, :given].set(opening.tokens[:, : width - 1, 0])
        start = from_the_opening(jax.vmap(Nodes.chain)(recent, chain))
        nodes = lax.fori_loop(1, min(self.draft.depth, width - 1), if_worth_it, start).nodes
        return Tree(jnp.where(nodes.reached > 0, nodes.suffixes[..., -1], -1), nodes.parents, confidences=nodes.reached)

    def _ranked(self, guess: Guess, depths: Array, width: int) -> Candidates:
        return ranked(guess, self.draft.vocabulary, self.rows, depths, _CANDIDATES[width > 16])

    def _stakes(self, last: _Round) -> Array:
        """Returns [B, T], by how much a child of each node could beat the weakest node, or 0 where the draft is not
        asked.
        """
        nodes = last.nodes
        promising = last.ready & (nodes.depths < self.draft.depth) & (nodes.reached > self.threshold / 2)
        return jnp.where(promising & self.rows.running[:, None], nodes.reached - nodes.reached[:, -1:], 0)

    def _regrown(self, nodes: Nodes, drafted: Candidates, carried: Any, asked: Array) -> _Round:
        """The draft may have changed the chances of the nodes, so those are found anew."""

        def of_row(row: Rows, nodes: Nodes, drafted: Candidates, asked: Array, boldness: Array) -> tuple[Any, ...]:
            free = None
            if self.tables is not None:
                free = Candidates(*jax.vmap(functools.partial(guesses, row, self.tables))(nodes.suffixes, nodes.depths))
            tokens, chances = blended(drafted, free, asked, boldness, self.draft.agreement)
            own, is_root = nodes.suffixes[:, -1], jnp.arange(len(asked)) == 0
            matches = tokens[nodes.parents] == own[:, None]
            steps = jnp.where(is_root, 1, jnp.where(matches, chances[nodes.parents], 0).max(1))
            reached = jnp.where(Tree(own[None], nodes.parents[None]).lineage()[0], steps, 1).prod(1)
            nodes = nodes._replace(slots=jnp.where(is_root, -1, matches.argmax(1)))
            new, origins = nodes.best(tokens, reached[:, None] * chances)
            same = (origins[:, None] == nodes.parents) & (new.slots[:, None] == nodes.slots)
            return new, (same & asked).any(1), origins

        new, known, origins = jax.vmap(of_row)(self.rows, nodes, drafted, asked, self.boldness)
        ready = jnp.ones_like(asked) if carried is None else at_places(asked, origins)
        return _Round(new, known, ready, at_places(carried, origins))
