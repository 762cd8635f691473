"""Recycling: drafts from what the model has already predicted, and from the text itself.

After Token Recycling (arXiv 2408.08696) and suffix matching (arXiv 2411.10666). Every node of every pass, accepted or
not, leaves its likeliest successors in tables. Those are blended with the token that followed the longest earlier
occurrence of the current suffix, and the tree grows best first by the chance that a path is accepted.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.checks import check_integer
from pdecode.decoding.method import MAX_WIDTH, Drafter
from pdecode.decoding.methods import growth
from pdecode.decoding.methods.guesses import SUFFIX
from pdecode.decoding.methods.successors import ORDERS, Successors, likeliest
from pdecode.decoding.prefill import Chunk
from pdecode.decoding.state import State
from pdecode.decoding.tree import Tree, Verdict
from pdecode.head import Head
from pdecode.models import Model

_PROMPT_TAIL = 80  # tokens to learn from: running the head on a whole long prompt costs more than it saves


@dataclass(frozen=True)
class Recycling(Drafter):
    width: int = 8  # tokens per pass, the newest included

    def __post_init__(self) -> None:
        check_integer("width", self.width, 1, MAX_WIDTH)

    def new_memory(self, model: Model) -> Successors:
        return Successors.empty()

    def follow_prompt(self, model: Model, head: Head, memory: Successors, chunk: Chunk) -> Successors:
        contexts = jnp.stack([chunk.read(back) for back in range(ORDERS)], -1)
        tail = max(_PROMPT_TAIL, chunk.real.shape[1] * model.device.wide)  # where the head is free, a whole chunk
        valid, hidden = chunk.real & (chunk.remaining <= tail), chunk.hidden
        if (most := tail * chunk.texts.shape[1]) < valid.shape[1]:
            places = jnp.argsort(~valid, 1)[:, :most]
            contexts, hidden, valid = (jax.vmap(lambda x, at: x[at])(x, places) for x in (contexts, hidden, valid))

        def predict() -> tuple[Array, Array]:
            return likeliest(head.scan(model, jnp.where(valid[..., None], hidden, 0)))

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(predict))
        return memory.learn(contexts, lax.cond(valid.any(), predict, lambda: nothing), valid)

    def propose(self, state: State) -> Tree:
        rows = state.rows
        grow = functools.partial(growth.cheaper_form(rows, self.width), width=self.width)
        return jax.vmap(grow, (0, 0, None))(rows, rows.newest(SUFFIX), state.memory)

    def observe(self, state: State, verdict: Verdict) -> State:
        tree, before = verdict.tree, verdict.before
        is_root = jnp.arange(self.width) == 0
        history = before.newest(ORDERS)
        contexts = [tree.tokens]
        for back in range(1, ORDERS):
            inherited = jnp.take_along_axis(contexts[-1], tree.parents, 1, mode="clip")
            contexts.append(jnp.where(is_root, history[:, -1 - back, None], inherited))
        valid = before.running[:, None] & (tree.tokens >= 0)
        return state.replace(memory=state.memory.learn(jnp.stack(contexts, -1), likeliest(verdict.estimates), valid))
