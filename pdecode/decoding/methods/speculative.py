"""Speculative decoding with the model's learned draft, in one tree with recycling's free guesses.

A pass opens with the draft catching up on the tokens that the last one accepted. The same pass of the draft gives its
first guesses, from which `rounds` grows the tree.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode.checks import check_choice, check_number
from pdecode.decoding import branches, widths
from pdecode.decoding.drafting.rounds import Grower
from pdecode.decoding.drafting.successors import likeliest
from pdecode.decoding.methods.recycling import Recycling, learned
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Pass, Tree, Verdict, path_to
from pdecode.decoding.verifier import verify
from pdecode.errors import SettingError
from pdecode.head import Head
from pdecode.models import Cache, Draft, ForwardBatch, Guess, PagedModel, at_places

_THRESHOLD_PER_COST = 3.0  # the threshold is this times what a round costs, as a share of the target's pass
_HIGHEST_THRESHOLD = 0.4
_LEARNING_RATE, _MAX_BOLDNESS = 0.2, 4.0


class DraftProgress(NamedTuple):
    behind: Array  # [B] accepted tokens that the draft has not followed yet
    states: Array  # [B, width, n, E] the target's, at those
    boldness: Array  # [B] see `blended`; it rises while the favourites are right more often than they promised
    grid: Array | None = None  # the trajectories of a `window`


@dataclass(frozen=True)
class Speculative(Recycling):
    """Speculative decoding with the draft that `load(draft=...)` gave the model. It is lossless.

    It also has `Recycling`'s `width`, `adaptive` and `window`.

    Attributes:
        threshold: The least gain in expected tokens for which the draft runs another round, so that drafting stops
            where it is unsure. By default it follows from what a round costs.
        recycle: Whether recycling's guesses share the tree.
        shared_noise: Whether guesses are ranked with the verifier's sampling noise.

    Raises:
        SettingError: A value is out of range, or the model has no draft.
    """

    threshold: float | None = None
    recycle: bool = True
    shared_noise: bool = True

    uses_draft, rate = True, 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None:
            check_number("threshold", self.threshold, 0)
        for name in ("recycle", "shared_noise"):
            check_choice(name, getattr(self, name), (True, False))
        if self.window and not self.recycle:
            raise SettingError("A window feeds recycling's tables. Leave it out, or set recycle=True.")

    def prepare(self, model: PagedModel) -> "Speculative":
        prepared: Any = super().prepare(model)
        if model.draft is None:
            raise SettingError("Speculative needs a draft. Load one with the model: pdecode.load(name, draft=...).")
        worth = round(min(_THRESHOLD_PER_COST * model.draft_cost * model.draft.guess_cost, _HIGHEST_THRESHOLD), 2)
        return dataclasses.replace(prepared, threshold=worth if self.threshold is None else self.threshold)

    def new_memory(self, model: PagedModel) -> Any:
        return super().new_memory(model) if self.recycle else ()

    def new_scratch(self, model: PagedModel, rows: Rows) -> DraftProgress:
        shape = len(rows.text), self._most_behind, len(_draft_of(model).target_layers), model.config.hidden_size
        states, boldness = jnp.zeros(shape, model.dtype), jnp.zeros(len(rows.text), jnp.float32)
        return DraftProgress(jnp.zeros_like(rows.lengths), states, boldness, self.new_grid(rows))

    @property
    def _most_behind(self) -> int:
        """The most tokens that the draft can catch up on. A wide tree has room for forced text among its own nodes."""
        return max(self.pass_width, widths.MOST_FORCED)

    def forced_nodes(self, model: PagedModel, batch: int, width: int) -> int:
        return min(super().forced_nodes(model, batch, width), self._most_behind - width)

    def behind(self, state: State) -> Array:
        return state.scratch.behind

    def open_pass(self, model: PagedModel, state: State) -> tuple[State, Tree]:
        assert self.threshold is not None
        draft, rows, tables = _draft_of(model), state.rows, state.memory if self.recycle else None
        with jax.named_scope("draft"):
            cache, first, context = catch_up(model, state, self.width)
        if not self.shared_noise:
            rows = rows.replace(sampler=rows.sampler.replace(temperature=0 * rows.sampler.temperature))
        with jax.named_scope("propose"):
            ask = functools.partial(draft.guess, model, cache, opened=context)
            grower = Grower(draft, ask, rows, tables, state.scratch.boldness, self.threshold)
            root = Tree.chain(rows.newest())._replace(confidences=jnp.ones((len(rows.text), 1)))
            tree = grower.grow(first, self.width) if self.width > 1 else root
            if self.adaptive:
                prices = widths.prices(model, rows.running, self.width, self.rate)
                tree = widths.narrowed(model, tree, rows.running, prices)
        progress = state.scratch._replace(behind=jnp.where(state.rows.running, 0, state.scratch.behind))
        return state.replace(cache=state.cache.with_draft(cache), scratch=progress), self.arranged(model, state, tree)

    def accept(self, model: PagedModel, head: Head, state: State, seen: Pass, allowed: Array | None) -> State:
        state, verdict = verify(model, head, state, seen, allowed)
        with jax.named_scope("observe"):
            return self.observe(state.replace(scratch=_heard(model, state, verdict, seen.lineage)), verdict)

    def observe(self, state: State, verdict: Verdict) -> State:
        if not self.recycle or self.pass_width == 1:
            return state
        predictions = likeliest(verdict)
        progress = state.scratch._replace(grid=self.next_grid(state, predictions[1]))
        return state.replace(memory=learned(state.memory, verdict, predictions), scratch=progress)


def catch_up(model: PagedModel, state: State, width: int) -> tuple[Cache, Guess, Any]:
    """Returns the draft's cache with all but the newest token, and what its `open` gives.

    It is at most `width` tokens behind, unless the last pass was a wider method's or had forced text.
    """
    draft, rows, (behind, states, *_) = _draft_of(model), state.rows, state.scratch
    cache, running = state.cache.of_draft(len(draft.pools), behind), rows.running[:, None]
    after = 1 + draft.blanks  # the newest token and the blanks

    def follow(count: int) -> tuple[Any, Any]:
        places = jnp.arange(count + after) - behind[:, None]  # counted from the newest token
        batch = ForwardBatch.chain(rows.read(cache.lengths, count + after), cache.lengths)
        batch = batch._replace(masked=places > 0 if draft.blanks else None).only(running & (places <= draft.blanks))
        new_kv, output = draft.follow(
            model, cache, batch, jnp.pad(states[:, :count], [(0, 0), (0, after), (0, 0), (0, 0)])
        )
        new_kv = jax.tree.map(lambda x: pad_to(x, 2, states.shape[1] + after), new_kv)
        return new_kv, at_places(output, behind[:, None] + jnp.arange(after))

    if width == states.shape[1]:
        new_kv, output = follow(width)
    else:
        near = (behind * rows.running).max() <= width
        new_kv, output = lax.cond(near, lambda: follow(width), lambda: follow(states.shape[1]))
    cache = model.commit(cache, new_kv, behind * rows.running)
    return cache, *draft.open(model, cache, ForwardBatch.chain(rows.newest(), cache.lengths).only(running), output)


def _draft_of(model: PagedModel) -> Draft:
    assert model.draft is not None
    return model.draft


def _heard(model: PagedModel, state: State, verdict: Verdict, lineage: Array) -> DraftProgress:
    tree, before, progress = verdict.tree, verdict.before, state.scratch
    assert tree.confidences is not None
    nodes = jnp.arange(lineage.shape[1])
    accepted = at_places(lineage, verdict.last)

    # Siblings stand in the order of their chances, so a favourite is its parent's first child.
    elder = tree.elders()
    tried, above = at_places((accepted, tree.confidences), tree.parents)
    tried &= (nodes > 0) & ~elder.any(-1) & (tree.confidences > 0) & before.running[:, None]
    surprise = jnp.where(tried, accepted - tree.confidences / jnp.maximum(above, 1e-9), 0).sum(1)
    path, counts = path_to(verdict.last, lineage), state.rows.lengths - before.lengths
    split = branches.are_split(model, len(nodes)) and verdict.states.size
    states = verdict.states
    kept = branches.along_path(model, states[None], path, counts)[0] if split else at_places(states, path)
    boldness = jnp.clip(progress.boldness + _LEARNING_RATE * surprise, -1, _MAX_BOLDNESS)
    states = pad_to(kept, 1, progress.states.shape[1])
    return progress._replace(behind=progress.behind + counts, states=states, boldness=boldness)
