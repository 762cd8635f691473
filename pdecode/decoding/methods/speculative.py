"""Speculative decoding with the model's learned draft, in one tree with recycling's free guesses.

A pass opens with the draft catching up on the tokens that the last one accepted, which gives its first guesses. The
tree then grows in rounds. In each, the draft looks at all the promising nodes at once, and the tree becomes the
likeliest paths among every node's guesses. So a run that recycling copied is checked in one round, and over a block's
predictions the rounds arrive at DDTree's tree. They stop when too little rests on the nodes that are new.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.checks import check_choice, check_number
from pdecode.decoding.methods.candidates import Candidates, blended, ranked
from pdecode.decoding.methods.growth import Nodes, copy_of_longest_match
from pdecode.decoding.methods.guesses import SUFFIX, guesses
from pdecode.decoding.methods.recycling import Recycling
from pdecode.decoding.prefill import Chunk
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Tree, Verdict, run_tree
from pdecode.decoding.verifier import verify
from pdecode.errors import SettingError
from pdecode.head import Head
from pdecode.models import Cache, Draft, Feed, Guess, Model

_CANDIDATES = 8, 16  # of the draft's, at each node: for a narrow tree and for a wide one
_WORTH = 3.0  # the threshold is this times what a round costs, as a share of the target's pass
_HIGHEST_THRESHOLD = 0.4
_LEARNING_RATE, _BOLDEST = 0.2, 4.0


class Progress(NamedTuple):
    behind: Array  # [B] accepted tokens that the draft has not followed yet
    states: Array  # [B, width, n, E] the target's, at those
    boldness: Array  # [B] see `blended`; it rises while the favourites are right more often than they promised


class _Growth(NamedTuple):
    nodes: Nodes
    known: Array  # [B, T] whether the draft has been asked at a node
    ready: Array  # [B, T] whether it can be
    inherited: Array | None  # [B, T, E]


@dataclass(frozen=True)
class Speculative(Recycling):
    threshold: float | None = None  # the chances that new nodes must hold for another round; None: from its cost
    recycle: bool = True  # whether recycling's guesses share the tree
    shared_noise: bool = True  # whether drafts are ranked with the verifier's sampling noise

    uses_draft = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None:
            check_number("threshold", self.threshold, 0)
        for name in ("recycle", "shared_noise"):
            check_choice(name, getattr(self, name), (True, False))

    def prepare(self, model: Model) -> "Speculative":
        super().prepare(model)
        if model.draft is None:
            raise SettingError("Speculative needs a draft. Load one with the model: pdecode.load(name, draft=...).")
        worth = round(min(_WORTH * model.draft_cost * model.draft.guess_cost, _HIGHEST_THRESHOLD), 2)
        return dataclasses.replace(self, threshold=worth if self.threshold is None else self.threshold)

    def new_memory(self, model: Model) -> Any:
        return super().new_memory(model) if self.recycle else ()

    def new_scratch(self, model: Model, rows: Rows) -> Progress:
        shape = len(rows.text), self.width, len(_draft_of(model).target_layers), model.config.width
        return Progress(jnp.zeros_like(rows.lengths), jnp.zeros(shape, model.dtype), jnp.zeros(shape[0], jnp.float32))

    def follow_prompt(self, model: Model, head: Head, memory: Any, chunk: Chunk) -> Any:
        return super().follow_prompt(model, head, memory, chunk) if self.recycle else memory

    def longest_commit(self, state: State) -> int:
        return self.width

    def behind(self, state: State) -> Array:
        return state.scratch.behind

    def open_pass(self, model: Model, state: State) -> tuple[State, Tree]:
        with jax.named_scope("draft"):
            cache, first, context = catch_up(model, state)
        with jax.named_scope("propose"):
            tree = self._grow(model, state, cache, first, context)
        progress = state.scratch._replace(behind=jnp.where(state.rows.running, 0, state.scratch.behind))
        return state.replace(cache=state.cache.with_draft(cache), scratch=progress), tree.rooted(state.rows.newest())

    def close_pass(self, model: Model, head: Head, state: State, draft: Tree, allowed: Array | None) -> State:
        seen = run_tree(model, head, state, draft, _draft_of(model).target_layers)
        state, verdict = verify(model, head, state, seen, allowed)
        with jax.named_scope("observe"):
            state = state.replace(scratch=_heard(state, verdict, seen.lineage))
            return self.observe(state, verdict) if self.recycle else state

    def _grow(self, model: Model, state: State, cache: Cache, first: Guess, context: Any) -> Tree:
        assert self.threshold is not None
        draft, rows, width, threshold = _draft_of(model), state.rows, self.width, self.threshold
        if not self.shared_noise:
            rows = rows.replace(sampler=rows.sampler.replace(temperature=0 * rows.sampler.temperature))
        rank = functools.partial(ranked, vocabulary=draft.vocabulary, rows=rows, count=_CANDIDATES[width > 16])
        given = first.logits.shape[1]
        opening = rank(first, depths=jnp.broadcast_to(jnp.arange(given), first.logits.shape[:2]))

        def regrown(nodes: Nodes, drafted: Candidates, asked: Array, carried: Array | None) -> _Growth:
            regrow = jax.vmap(functools.partial(_regrown, tables=state.memory if self.recycle else None))
            return regrow(rows, nodes, drafted, asked, carried, state.scratch.boldness)

        def from_the_opening(nodes: Nodes) -> _Growth:
            drafted, carried = jax.vmap(_rows_at)((opening, first.carried), nodes.depths)
            return regrown(nodes, drafted, nodes.depths < given, carried)

        def stakes(growth: _Growth) -> Array:
            """[B, T] by how much a node's child could beat the weakest node."""
            nodes = growth.nodes
            usable = rows.running[:, None] & growth.ready & (nodes.depths < draft.depth)
            return jnp.where(usable, nodes.reached - nodes.reached[:, -1:], 0)

        def another_round(growth: _Growth) -> _Growth:
            if not draft.guess_cost:
                return from_the_opening(growth.nodes)
            asked = (stakes(growth) > 0) & (growth.nodes.reached > threshold / 2)
            guess = draft.guess(model, cache, _feed(model, cache, growth.nodes).only(asked), growth.inherited, context)
            return regrown(growth.nodes, rank(guess, depths=growth.nodes.depths), asked, guess.carried)

        def if_worth_it(_: Array, growth: _Growth) -> _Growth:
            at_stake = jnp.where(growth.known | (growth.nodes.reached <= threshold / 2), 0, stakes(growth)).sum()
            return lax.cond(at_stake > threshold * rows.running.sum(), another_round, lambda same: same, growth)

        recent = rows.newest(SUFFIX)
        copied = jax.vmap(functools.partial(copy_of_longest_match, count=width - 1))(rows, recent)
        start = (
            jnp.concatenate([opening.tokens[:, :, 0], copied[:, given:]], 1)[:, : width - 1] if given > 1 else copied
        )
        growth = from_the_opening(jax.vmap(Nodes.chain)(recent, start))
        nodes = lax.fori_loop(1, min(draft.depth, width - 1), if_worth_it, growth).nodes
        return Tree(jnp.where(nodes.reached > 0, nodes.suffixes[..., -1], -1), nodes.parents, confidences=nodes.reached)


def catch_up(model: Model, state: State) -> tuple[Cache, Guess, Any]:
    """The draft's cache with all but the newest token, and what its `open` gives."""
    draft, rows, (behind, states, _) = _draft_of(model), state.rows, state.scratch
    cache, running = state.cache.of_draft(len(draft.pools), behind), rows.running[:, None]
    places = jnp.arange(states.shape[1] + 1 + draft.blanks) - behind[:, None]  # counted from the newest token
    feed = Feed.chain(rows.read(cache.lengths, places.shape[1]), cache.lengths)
    feed = feed._replace(masked=places > 0 if draft.blanks else None).only(running & (places <= draft.blanks))
    fresh, output = draft.follow(model, cache, feed, jnp.pad(states, [(0, 0), (0, 1 + draft.blanks), (0, 0), (0, 0)]))
    cache = model.commit(cache, fresh, behind * rows.running)
    output = jax.vmap(_rows_at)(output, behind[:, None] + jnp.arange(1 + draft.blanks))
    return cache, *draft.open(model, cache, Feed.chain(rows.newest(), cache.lengths).only(running), output)


def _draft_of(model: Model) -> Draft:
    assert model.draft is not None
    return model.draft


def _rows_at(tree: Any, at: Array) -> Any:
    return jax.tree.map(lambda x: x.at[at].get(mode="clip"), tree)


def _feed(model: Model, cache: Cache, nodes: Nodes) -> Feed:
    tree = Tree(nodes.suffixes[..., -1].clip(0, model.config.vocab - 1), nodes.parents)
    return Feed(tree.tokens, cache.lengths[:, None] + nodes.depths, tree.lineage())


def _regrown(
    row: Rows, nodes: Nodes, drafted: Candidates, asked: Array, carried: Array | None, boldness: Array, tables: Any
) -> _Growth:
    """One row's next tree. The draft may have changed the chances of its nodes, so they are found anew."""
    free = None if tables is None else jax.vmap(functools.partial(guesses, row, tables))(nodes.suffixes, nodes.depths)
    tokens, chances = blended(drafted, free and Candidates(*free), asked, boldness)
    own, is_root = nodes.suffixes[:, -1], jnp.arange(len(asked)) == 0
    matches = tokens[nodes.parents] == own[:, None]
    steps = jnp.where(is_root, 1, jnp.where(matches, chances[nodes.parents], 0).max(1))
    reached = jnp.where(Tree(own[None], nodes.parents[None]).lineage()[0], steps, 1).prod(1)
    nodes = nodes._replace(slots=jnp.where(is_root, -1, matches.argmax(1)))
    new, origins = nodes.best(tokens, reached[:, None] * chances)
    same = (origins[:, None] == nodes.parents) & (new.slots[:, None] == nodes.slots)
    ready = jnp.ones_like(asked) if carried is None else asked[origins]
    return _Growth(new, (same & asked).any(1), ready, _rows_at(carried, origins))


def _heard(state: State, verdict: Verdict, lineage: Array) -> Progress:
    tree, before, progress = verdict.tree, verdict.before, state.scratch
    assert tree.confidences is not None and verdict.states is not None
    nodes = jnp.arange(lineage.shape[1])
    accepted = jax.vmap(_rows_at)(lineage, verdict.last)
    path = (accepted[:, None] & (lineage.sum(-1)[:, None] - 1 == nodes[:, None])).argmax(-1)  # the node at each depth

    # Nodes stand in the order of their chances, so a favourite is its parent's first child.
    elder = (tree.parents[:, :, None] == tree.parents[:, None]) & (nodes > 0) & (nodes < nodes[:, None])
    tried, above = jax.vmap(_rows_at)((accepted, tree.confidences), tree.parents)
    tried &= (nodes > 0) & ~elder.any(-1) & (tree.confidences > 0) & before.running[:, None]
    surprise = jnp.where(tried, accepted - tree.confidences / jnp.maximum(above, 1e-9), 0).sum(1)
    return Progress(
        progress.behind + state.rows.lengths - before.lengths,
        jax.vmap(_rows_at)(verdict.states, path),
        jnp.clip(progress.boldness + _LEARNING_RATE * surprise, -1, _BOLDEST),
    )
