"""Fills recycling's tables from text that the model writes itself, with no prompt but the opening of a turn."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdecode.decoding.drafting.successors import ORDERS, SLOTS, SUCCESSORS, Successors, address, chances_of, packed
from pdecode.decoding.method import Drafter
from pdecode.decoding.pure import decode
from pdecode.decoding.state import State
from pdecode.decoding.tree import Verdict
from pdecode.models import PagedModel
from pdecode.sampling import Sampling, ranking

_LENGTH = 128  # of a text
_FEWEST_ROWS, _MOST_ROWS = 12, 32
_SAMPLING = Sampling(temperature=0.9, top_k=40)
# What an entry weighs beside one that the current text has filled: for a token never seen, and then by order.
_MASSES = 0.006, 0.075, 0.14, 0.16
_HALF_SURE = 2  # sightings of a context


class Sightings(NamedTuple):
    contexts: np.ndarray  # [n, ORDERS] newest token first
    chances: np.ndarray  # [n, SUCCESSORS]
    tokens: np.ndarray  # [n, SUCCESSORS]


@dataclass(frozen=True)
class _Witness(Drafter):
    """Decodes plainly. Its memory holds the likeliest tokens that the model saw after each position of each row."""

    shape: tuple[int, int]  # It has so many rows and positions.

    def new_memory(self, model: PagedModel) -> tuple[Array, Array]:
        return jnp.zeros((*self.shape, SUCCESSORS)), jnp.zeros((*self.shape, SUCCESSORS), jnp.int32)

    def observe(self, state: State, verdict: Verdict) -> State:
        logits, ids = ranking.top_k(verdict.estimates[:, 0], SUCCESSORS, state.rows.backend)
        at = jnp.arange(len(ids)), verdict.before.lengths - 1
        return state.replace(memory=tuple(x.at[at].set(new) for x, new in zip(state.memory, (chances_of(logits), ids))))


def write(
    model: PagedModel, opening: Sequence[int], count: int, progress: Callable[[range], Iterable[int]]
) -> Sightings:
    """Returns what the model expects after about `count` tokens of its own."""
    rows, first, found = min(max(count // _LENGTH, _FEWEST_ROWS), _MOST_ROWS), len(opening), []
    steps = min(-(-count // rows), _LENGTH, model.config.max_model_len - first - 1)
    prompts, method = np.tile(np.array(opening, np.int32), (rows, 1)), _Witness((rows, first + steps))
    options = {"sampling": _SAMPLING, "max_new_tokens": steps + 1, "stop_tokens": [], "logprobs": False}
    for seed in progress(range(max(round(count / rows / max(steps, 1)), 1))):
        decoded = jax.device_get(decode(model, prompts, np.full(rows, first), seed, method=method, **options))
        text = np.concatenate([np.full((rows, ORDERS - 1), -1, np.int32), prompts, decoded.tokens], 1)
        contexts = np.lib.stride_tricks.sliding_window_view(text, ORDERS, 1)[:, :, ::-1]
        found.append([x[:, first : first + steps].reshape(-1, x.shape[2]) for x in (contexts, *decoded.memory)])
    return Sightings(*map(np.concatenate, zip(*found)))


def tabulate(seen: Sightings) -> Successors:
    """Builds the tables on the host.

    Each context gets the mean of its predictions, and a token that was never seen the mean of all.
    """
    tags, tokens = np.zeros(ORDERS * SLOTS, np.int32), np.zeros((ORDERS * SLOTS, SUCCESSORS), np.int32)
    chances = np.zeros(tokens.shape, np.float32)
    every_token = np.tile(np.arange(SLOTS, dtype=np.int32)[:, None], ORDERS)
    slots, hashes = map(np.asarray, jax.jit(address)(np.concatenate([every_token, seen.contexts])))
    tags[:SLOTS] = hashes[:SLOTS, 0]
    _, _, tokens[:SLOTS], means = _means(np.zeros(len(seen.tokens)), seen)
    chances[:SLOTS] = _MASSES[0] * means
    for order, mass in enumerate(_MASSES[1:]):
        examples, counts, best, means = _means(hashes[SLOTS:, order], seen)
        by_count = np.argsort(-counts, kind="stable")
        at, winners = np.unique(slots[SLOTS + examples[by_count], order], return_index=True)
        kept = by_count[winners]  # of the contexts that share a slot, the commonest
        tags[at], tokens[at] = hashes[SLOTS + examples[kept], order], best[kept]
        chances[at] = mass * means[kept] * (counts / (counts + _HALF_SURE))[kept, None]
    return Successors(np.asarray(jax.jit(packed)(tags, tokens, chances)).ravel())  # type: ignore[arg-type]


def _means(contexts: np.ndarray, seen: Sightings) -> tuple[np.ndarray, ...]:
    """Returns, for each distinct context, one of its sightings, their number, and its likeliest tokens and chances."""
    _, examples, groups, counts = np.unique(contexts, return_index=True, return_inverse=True, return_counts=True)
    pairs, at = np.unique(groups[:, None].astype(np.int64) << 32 | seen.tokens, return_inverse=True)
    totals = np.bincount(at.ravel(), seen.chances.ravel())
    order = np.lexsort((-totals, pairs >> 32))
    groups, ids, totals = pairs[order] >> 32, pairs[order] & 0xFFFFFFFF, totals[order]
    ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
    tokens, means = np.zeros((2, len(counts), SUCCESSORS))
    top = ranks < SUCCESSORS
    tokens[groups[top], ranks[top]], means[groups[top], ranks[top]] = (
        ids[top],
        (totals / counts[groups])[top],
    )
    return examples, counts, tokens, means
