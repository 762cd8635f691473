"""Recycling: drafts from what the model has already predicted, and from the text itself.

After Token Recycling (arXiv 2408.08696) and suffix matching (arXiv 2411.10666). Every node of every pass, accepted or
not, leaves its likeliest successors in tables. Those are blended with the token that followed the longest earlier
occurrence of the current suffix, and the tree grows best first by the chance that a path is accepted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.checks import check_integer
from pdecode.decoding.method import MAX_WIDTH, Drafter
from pdecode.decoding.state import Rows, State
from pdecode.decoding.successors import ORDERS, Successors, likeliest, pooled
from pdecode.decoding.tree import Tree, Verdict
from pdecode.head import Head
from pdecode.models import Transformer
from pdecode.sampling import noise

# Rounded from a maximum-likelihood fit to SmolLM2-135M's answers, on other prompts than the benchmark's.
_MATCH_TRUST = (0.0, 0.01, 0.05, 0.2, 0.3, 0.35, 0.4, 0.6, 0.85)  # by the length of the suffix that matches
_TABLE_TRUST = (0.07, 0.09, 0.2)  # by order; each takes this share of what longer contexts leave
_FLATTENING = 0.72
_SEEN_ODDS = 6.0  # for a token that is already in the text
_UNLISTED = 0.58  # the weight of all the tokens that are no candidate

_UNLISTED_NOISE = 3.0  # what the noise typically does for the best of those
_PROMPT_TAIL = 64  # tokens to learn from: running the head on a whole long prompt costs more than it saves


class _Node(NamedTuple):
    token: Array
    parent: Array
    depth: Array
    context: Array  # [ORDERS] newest token first
    matches: Array  # [capacity] how many tokens up to each position of the text equal the node's last ones
    children: Array  # [candidates] tokens
    chances: Array  # [candidates] that the path to each is accepted; -1 once it is in the tree


@dataclass(frozen=True)
class Recycling(Drafter):
    width: int = 8  # tokens per pass, the newest included

    def __post_init__(self) -> None:
        check_integer("width", self.width, 1, MAX_WIDTH)

    def new_memory(self, model: Transformer) -> Successors:
        return Successors.empty()

    def read_prompt(
        self, model: Transformer, head: Head, rows: Rows, memory: Successors, chunk: tuple[Array, Array, Array]
    ) -> Successors:
        starts, counts, hidden = chunk
        size = hidden.shape[1]
        contexts = jnp.stack([rows.read(starts - back, size) for back in range(ORDERS)], -1)
        valid = (jnp.arange(size) < counts[:, None]) & (rows.lengths - starts < size + _PROMPT_TAIL)[:, None]

        def predict() -> tuple[Array, Array]:
            return likeliest(head.scan(model, hidden))

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(predict))
        return memory.learn(contexts, lax.cond(valid.any(), predict, lambda: nothing), valid)

    def propose(self, state: State) -> Tree:
        return Tree(*jax.vmap(self._grow, (0, 0, None))(state.rows, state.rows.newest(len(_MATCH_TRUST)), state.memory))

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

    def _grow(self, row: Rows, recent: Array, tables: Successors) -> tuple[Array, Array]:
        """One row's tokens and parents."""
        has_follower = jnp.arange(len(row.text)) < row.lengths - 1

        def advance(matches: Array, token: Array) -> Array:
            longer = jnp.minimum(jnp.pad(matches[:-1], (1, 0)) + 1, len(_MATCH_TRUST) - 1)
            return jnp.where(has_follower & (row.text == token), longer, 0)

        def node(parent: Array, depth: Array, context: Array, matches: Array, chance: Array) -> _Node:
            children, chances = _candidates(row, tables, context, matches, depth)
            return _Node(context[0], parent, depth, context, matches, children, chance * chances)

        def add_best(index: Array, nodes: _Node) -> _Node:
            parent, slot = jnp.divmod(nodes.chances.argmax().astype(jnp.int32), nodes.chances.shape[1])
            token = nodes.children[parent, slot]
            context = jnp.concatenate([token[None], nodes.context[parent, :-1]])
            matches = advance(nodes.matches[parent], token)
            new = node(parent, nodes.depth[parent] + 1, context, matches, nodes.chances[parent, slot])
            nodes = nodes._replace(chances=nodes.chances.at[parent, slot].set(-1))
            return jax.tree.map(lambda all_nodes, x: all_nodes.at[index].set(x), nodes, new)

        zero = jnp.int32(0)
        matches = lax.fori_loop(0, len(recent), lambda i, m: advance(m, recent[i]), jnp.zeros_like(row.text))
        root = node(zero, zero, recent[: -ORDERS - 1 : -1], matches, jnp.float32(1))
        nodes = jax.tree.map(lambda x: jnp.full((self.width, *x.shape), -1, x.dtype).at[0].set(x), root)
        nodes = lax.fori_loop(1, self.width, add_best, nodes)
        return nodes.token, nodes.parent


def _candidates(row: Rows, tables: Successors, context: Array, matches: Array, depth: Array) -> tuple[Array, Array]:
    """The tokens that may follow a node, and the chance of each."""
    tokens, chances, left = [], [], jnp.float32(1)
    capacity, followers = len(row.text), jnp.roll(row.text, -1)
    for _ in range(2):  # the longest, latest match, then the best one that goes on differently
        length, at = jnp.divmod((matches * capacity + jnp.arange(capacity)).max(), capacity)
        trust = jnp.array(_MATCH_TRUST)[length]
        tokens.append(followers[at][None])
        chances.append((left * trust)[None])
        matches, left = jnp.where(followers == followers[at], 0, matches), left * (1 - trust)
    successors, probabilities = tables.lookup(context)
    for order in reversed(range(ORDERS)):
        trust = _TABLE_TRUST[order] * probabilities[order].any()
        tokens.append(successors[order])
        chances.append(left * trust * probabilities[order])
        left *= 1 - trust
    children = jnp.concatenate(tokens)
    chance = pooled(children, jnp.concatenate(chances)) ** _FLATTENING
    chance *= jnp.where(row.seen[children] > 0, _SEEN_ODDS, 1)

    # The sampling noise is known in advance, so it can favour the candidates that it will favour in the verifier.
    strength = jnp.minimum(row.sampler.temperature, 1)
    chance *= jnp.exp(strength * noise.gumbel(row.sampler.keys, row.produced + depth, children))
    return children, chance / (chance.sum() + left * _UNLISTED * _UNLISTED_NOISE**strength)
