"""Jacobi decoding (arXiv 2305.10427): a fixed-point iteration over a chain of guesses."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from pdecode.checks import check_integer
from pdecode.decoding.drafting.window import random_prompt_tokens
from pdecode.decoding.method import MAX_WIDTH, Drafter
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Tree, Verdict
from pdecode.models import PagedModel
from pdecode.sampling import ranking


@dataclass(frozen=True)
class Jacobi(Drafter):
    """Jacobi decoding (arXiv 2305.10427): each guess becomes the prediction of the one before it. It is lossless.

    Attributes:
        window: The number of guesses after the newest token. A pass is one token wider.

    Raises:
        SettingError: It is out of range.
    """

    window: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("window", self.window, 1, MAX_WIDTH - 1)

    @property
    def pass_width(self) -> int:
        return 1 + self.window

    def new_scratch(self, model: PagedModel, rows: Rows) -> Array:
        return random_prompt_tokens(rows, self.window)

    def propose(self, state: State) -> Tree:
        return Tree.chain(jnp.concatenate([state.rows.newest(), state.scratch], 1))

    def observe(self, state: State, verdict: Verdict) -> State:
        """Each guess becomes the prediction of the node before it, and the window slides past what was accepted."""
        nodes = verdict.last[:, None] + 1 + jnp.arange(self.window)
        return state.replace(scratch=jnp.take_along_axis(ranking.argmax(verdict.estimates), nodes, 1, mode="clip"))
