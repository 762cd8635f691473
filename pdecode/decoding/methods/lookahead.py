"""Lookahead decoding (arXiv 2402.02057).

A window of Jacobi trajectories runs ahead of the text and leaves n-grams in a pool. The pool's n-grams that start
with the newest token are verified in the same pass.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdecode.checks import check_integer
from pdecode.decoding.drafting import window
from pdecode.decoding.method import MAX_WIDTH, Drafter
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Tree, Verdict
from pdecode.models import PagedModel
from pdecode.sampling import ranking

_USUAL = {"window": 5, "ngram": 4, "guesses": 5}
_POOL = 2048  # n-grams from the window that are kept, beside the prompt's


class Scratch(NamedTuple):
    grid: Array  # [B, window, ngram - 1]: a trajectory for each place, its oldest token first
    pool: Array  # [B, ngram, entries], oldest entry first; an empty one starts with -1


@dataclass(frozen=True)
class Lookahead(Drafter):
    """Lookahead decoding (arXiv 2402.02057), in which a window of Jacobi trajectories finds n-grams. It is lossless.

    With no arguments it sizes itself to the device and the load. It then keeps its n-grams in `Recycling`'s tables,
    checks the likeliest as one tree, and runs a window only where that costs next to nothing. A CPU seldom has room.

    With any argument it is the paper's, and a pass is `(window + guesses) * (ngram - 1)` wide. Its pool keeps the
    prompt's n-grams and the window's last 2,048.

    Attributes:
        window: The number of trajectories. It is 5 if only others are given.
        ngram: The length of an n-gram, likewise 4.
        guesses: So many of the most recent n-grams that start with the newest token are checked, likewise 5.

    Raises:
        SettingError: A value is out of range.
    """

    window: Any = None
    ngram: Any = None
    guesses: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if given := {name: x for name, x in vars(self).items() if x is not None}:
            vars(self).update(_USUAL | given)
            check_integer("window", self.window, 1)
            check_integer("ngram", self.ngram, 2)
            check_integer("guesses", self.guesses, 1)
            check_integer("(window + guesses) * (ngram - 1)", self.pass_width, 2, MAX_WIDTH)

    @property
    def pass_width(self) -> int:
        return 1 if self.window is None else (self.window + self.guesses) * (self.ngram - 1)

    def new_scratch(self, model: PagedModel, rows: Rows) -> Scratch:
        grams = jnp.stack([jnp.roll(rows.text, -offset, 1) for offset in range(self.ngram)], 1)
        whole = jnp.arange(rows.text.shape[1]) + self.ngram <= rows.lengths[:, None, None]
        pool = jnp.pad(jnp.where(whole, grams, -1), [(0, 0), (0, 0), (_POOL, 0)], constant_values=-1)
        return Scratch(window.random_prompt_tokens(rows, self.window, self.ngram - 1), pool)

    def propose(self, state: State) -> Tree:
        root = state.rows.newest()[:, 0]
        grid = state.scratch.grid.at[:, 0, 0].set(root)
        candidates = jax.vmap(self._most_recent)(state.scratch.pool, root)
        tokens = jnp.concatenate([part.reshape(len(root), -1) for part in (grid, candidates)], 1)
        return Tree(tokens, jnp.broadcast_to(self._parents(), tokens.shape))

    def observe(self, state: State, verdict: Verdict) -> State:
        size = (self.ngram - 1) * self.window
        grid = verdict.tree.tokens[:, :size].reshape(state.scratch.grid.shape)
        grams = window.ngrams(grid, ranking.argmax(verdict.estimates)[:, :size])
        pool = jnp.concatenate([state.scratch.pool[:, :, self.window :], grams.mT], 2)
        return state.replace(scratch=Scratch(grams[:, :, 1:], pool))

    def _parents(self) -> np.ndarray:
        """The window's first node is the root itself, from which each candidate hangs as a chain."""
        length = self.ngram - 1
        nodes = np.arange(self.window * length, self.pass_width, dtype=np.int32)
        return np.append(window.parents(self.window, length, 0), np.where(nodes % length == 0, 0, nodes - 1))

    def _most_recent(self, pool: Array, key: Array) -> Array:
        """Returns [guesses, ngram - 1], the distinct continuations of `key` that entered the pool last; -1 for none."""

        def take(ages: Array, _: None) -> tuple[Array, Array]:
            gram = jnp.where(ages.max() >= 0, pool[:, ages.max()], -1)
            return jnp.where((pool == gram[:, None]).all(0), -1, ages), gram[1:]

        return lax.scan(take, jnp.where(pool[0] == key, jnp.arange(pool.shape[1]), -1), length=self.guesses)[1]
