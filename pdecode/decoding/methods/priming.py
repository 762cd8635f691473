"""Fills recycling's tables from text that the model writes itself, with no prompt but the opening of a turn."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdecode.decoding.methods.successors import ORDERS, SLOTS, SUCCESSORS, Successors, address, chances_of, packed
from pdecode.models import Cache, Feed, Model, sharding
from pdecode.models.protocol import at_places
from pdecode.sampling import noise, ranking

_LENGTH = 128  # of a text
_FEWEST_ROWS, _MOST_ROWS = 12, 32
_CHOICES, _TEMPERATURE = 40, 0.9
# What an entry weighs beside one that the current text has filled: for a token never seen, and then by order.
_MASSES = 0.006, 0.075, 0.14, 0.16
_HALF_SURE = 2  # sightings of a context


class Sightings(NamedTuple):
    contexts: np.ndarray  # [n, ORDERS] newest token first
    chances: np.ndarray  # [n, SUCCESSORS]
    tokens: np.ndarray  # [n, SUCCESSORS]


def plan(model: Model, opening: Sequence[int], count: int) -> tuple[int, int]:
    """The rows that write so many tokens, and the length of their texts."""
    rows = min(max(count // _LENGTH, _FEWEST_ROWS), _MOST_ROWS)
    return rows, min(len(opening) - 1 + min(-(-count // rows), _LENGTH), model.config.context)


def write(model: Model, opening: Sequence[int], count: int, progress: Callable[[range], Iterable[int]]) -> Sightings:
    """What the model expects after about `count` tokens of its own."""
    (rows, length), first, found = plan(model, opening, count), len(opening) - 1, []
    cache, text = _empty_cache(model, rows, length), np.full((rows, ORDERS - 1 + length + 1), -1, np.int32)
    text[:, ORDERS - 1 :][:, : len(opening)] = opening
    for turn in progress(range(length * max(round(count / rows / (length - first)), 1))):
        at = turn % length
        contexts = text[:, at : at + ORDERS][:, ::-1].copy()
        cache, (drawn, *predictions) = _step(model, cache, contexts[:, 0], np.int32(at), np.int32(turn))
        if at >= first:
            text[:, at + ORDERS] = drawn
            found.append((contexts, *predictions))
    return Sightings(*map(np.concatenate, zip(*found)))


@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def _empty_cache(model: Model, rows: int, length: int) -> Cache:
    held, shards = model.paging.held(length), sharding.row_shards(model.mesh, rows)
    cache = model.empty_cache([rows // shards * pages for pages in held], shards)
    return cache.with_own_pages(rows, length, held).sharded(model.mesh)


@functools.partial(jax.jit, donate_argnums=1)
def _step(model: Model, cache: Cache, tokens: Array, at: Array, turn: Array) -> tuple[Cache, tuple[Array, ...]]:
    cache = cache.replace(lengths=jnp.full_like(cache.lengths, at))
    hidden, fresh, _ = model.forward(cache, Feed.chain(tokens[:, None], cache.lengths))
    logits, ids = ranking.top_k(model.logits(hidden[:, 0]), min(_CHOICES, model.config.vocab), model.backend)
    keys = jnp.tile(jnp.arange(len(tokens), dtype=jnp.uint32)[:, None], 2)
    drawn = at_places(ids, (logits / _TEMPERATURE + noise.gumbel(keys, jnp.full_like(tokens, turn), ids)).argmax(1))
    cache = model.commit(cache, fresh, jnp.ones_like(tokens)).sharded(model.mesh)
    return cache, (drawn, chances_of(logits[:, :SUCCESSORS]), ids[:, :SUCCESSORS])


def tabulate(seen: Sightings) -> Successors:
    """On the host. Each context gets the mean of its predictions, and a token that was never seen the mean of all."""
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
    """For each distinct context: one of its sightings, their number, and its likeliest tokens with their chances."""
    _, examples, owners, counts = np.unique(contexts, return_index=True, return_inverse=True, return_counts=True)
    pairs, at = np.unique(owners[:, None].astype(np.int64) << 32 | seen.tokens, return_inverse=True)
    totals = np.bincount(at.ravel(), seen.chances.ravel())
    order = np.lexsort((-totals, pairs >> 32))
    owners, ids, totals = pairs[order] >> 32, pairs[order] & 0xFFFFFFFF, totals[order]
    ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
    tokens, means = np.zeros((2, len(counts), SUCCESSORS))
    top = ranks < SUCCESSORS
    tokens[owners[top], ranks[top]], means[owners[top], ranks[top]] = ids[top], (totals / counts[owners])[top]
    return examples, counts, tokens, means
