"""Recycling: drafts from what the model has already predicted, and from the text itself.

After Token Recycling (arXiv 2408.08696) and suffix matching (arXiv 2411.10666). Every node of every pass, accepted or
not, leaves its likeliest successors in tables. Those are blended with the token that followed the longest earlier
occurrence of the current suffix, and with hints from the drafts that the last pass rejected. The tree grows best first
by the chance that a path is accepted.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode.checks import check_choice, check_integer
from pdecode.decoding import branches, widths
from pdecode.decoding.drafting import growth, window
from pdecode.decoding.drafting.guesses import SUFFIX, Guesser, Hints, guesses
from pdecode.decoding.drafting.successors import ORDERS, SUCCESSORS, Successors, likeliest, real_nodes, weight_of
from pdecode.decoding.method import MAX_WIDTH, Drafter
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Tree, Verdict
from pdecode.models import PagedModel, at_places

_HINTS = 3 * SUCCESSORS


@dataclass(frozen=True)
class Recycling(Drafter):
    """Speculative decoding with no draft model: it guesses from the model's earlier predictions. It is lossless.

    Attributes:
        width: The tokens in a pass, the newest included.
        adaptive: Makes `width` a limit. A guess then stays only if its chance is worth the time that it adds. The CPU
            kernels skip padding. Elsewhere a pass takes one of up to three token budgets, which goes to the likeliest
            guesses of all rows; there is only one budget where the widest costs under 10% more than a plain pass.
        window: So many of lookahead's Jacobi trajectories run beside the tree, and leave their n-grams in its tables.
            Each makes the pass three tokens wider. A mesh with a `tree` axis runs none.

    Raises:
        SettingError: A value is out of range.
    """

    width: int = 8
    adaptive: bool = field(default=False, kw_only=True)
    window: int = field(default=0, kw_only=True)

    sees_forced = True
    rate: ClassVar[float] = 1.4  # the tokens that it typically gains in the time of a plain pass

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("width", self.width, 1, MAX_WIDTH)
        check_choice("adaptive", self.adaptive, (True, False))
        check_integer("window", self.window, 0, (MAX_WIDTH - self.width) // ORDERS)

    @property
    def pass_width(self) -> int:
        return self.width + ORDERS * self.window

    @property
    def asks_the_model(self) -> bool:
        return self.adaptive or self.uses_draft

    def prepare(self, model: PagedModel) -> "Recycling":
        super().prepare(model)
        if self.adaptive:
            widths.slowdown(model, 1, 1)  # which cannot be measured once a program is being traced
        return replace(self, window=0) if branches.are_split(model, self.pass_width) else self

    def token_budgets(self, model: PagedModel, batch: int) -> tuple[int, ...]:
        return widths.token_budgets(model, batch, self.width, self.pass_width - self.width) if self.adaptive else ()

    def new_memory(self, model: PagedModel) -> Successors:
        return Successors.empty()

    def new_scratch(self, model: PagedModel, rows: Rows) -> Any:
        shape = len(rows.text), _HINTS
        return Hints(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), grid=self.new_grid(rows))

    def new_grid(self, rows: Rows) -> Array | None:
        return window.random_prompt_tokens(rows, self.window, ORDERS) if self.window else None

    def longest_commit(self, state: State) -> int:
        return self.pass_width

    def propose(self, state: State, prices: Array | None = None) -> Tree:
        rows, form = state.rows, growth.cheaper_form(state.rows, self.width)
        grow = jax.vmap(lambda row, recent, hints: form(row, recent, state.memory, self.width, hints, prices))
        return grow(rows, rows.newest(SUFFIX), state.scratch)

    def open_pass(self, model: PagedModel, state: State) -> tuple[State, Tree]:
        rows = state.rows
        with jax.named_scope("propose"):
            if not self.adaptive:
                return state, self.arranged(model, state, self.propose(state))
            prices = widths.prices(model, rows.running, self.width, self.rate)
            tree = self.propose(state, prices if model.skips_padding else None)
            return state, self.arranged(model, state, widths.narrowed(model, tree, rows.running, prices))

    def guesser(self, state: State) -> Guesser | None:
        if not isinstance(tables := state.memory, Successors):  # `Speculative` may run without them.
            return None
        return partial(jax.vmap(lambda row, suffix, depth: guesses(row, tables, suffix, depth)), state.rows)

    def arranged(self, model: PagedModel, state: State, tree: Tree) -> Tree:
        """Returns the tree as the model is to see it."""
        tree = tree.rooted(state.rows.newest())
        if self.window:
            return window.beside(tree, state.scratch.grid)
        return tree.by_branch() if branches.are_split(model, self.width) else tree

    def observe(self, state: State, verdict: Verdict) -> State:
        return self.recycled(state, verdict, likeliest(verdict))

    def recycled(self, state: State, verdict: Verdict, predictions: tuple[Array, Array]) -> State:
        hints = _hints(verdict, predictions)._replace(grid=self.next_grid(state, predictions[1]))
        return state.replace(memory=learned(state.memory, verdict, predictions), scratch=hints)

    def next_grid(self, state: State, predicted: Array) -> Array | None:
        """Moves the trajectories on by a token. `predicted` [B, T, n] are the likeliest ones after each node."""
        if not self.window:  # An engine under load leaves a wider method's as it is.
            return state.scratch.grid
        return window.ngrams(state.scratch.grid, predicted[:, self.width : self.pass_width, 0])[:, :, 1:]


def learned(tables: Successors, verdict: Verdict, predictions: tuple[Array, Array]) -> Successors:
    tree, before = verdict.tree, verdict.before
    is_root = jnp.arange(tree.tokens.shape[1]) == 0
    history = before.newest(ORDERS)
    contexts = [tree.tokens]
    for back in range(1, ORDERS):
        inherited = jnp.take_along_axis(contexts[-1], tree.parents, 1, mode="clip")
        contexts.append(jnp.where(is_root, history[:, -1 - back, None], inherited))
    return tables.learn(jnp.stack(contexts, -1), predictions, real_nodes(verdict) & ~before.private[:, None])


def _hints(verdict: Verdict, predictions: tuple[Array, Array]) -> Hints:
    depths, (chances, tokens) = verdict.tree.lineage().sum(-1), predictions
    displaced = (depths == at_places(depths, verdict.last)[:, None] + 1) & real_nodes(verdict)
    listed = jnp.where(displaced[..., None], chances, 0), tokens
    chances, tokens = (pad_to(lax.collapse(x, 1), 1, _HINTS) for x in listed)
    chances, at = lax.top_k(chances, _HINTS)
    return Hints(jnp.take_along_axis(tokens, at, 1, mode="clip"), weight_of(chances))
