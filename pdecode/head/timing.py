"""Times a head by itself, beside the dense one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pdecode.devices import tuning
from pdecode.head import DenseHead, Head
from pdecode.head.coarse import typical_states
from pdecode.models import PagedModel
from pdecode.sampling import Draw, Sampler
from pdecode.sampling.history import History

_PASSES = 16  # in one timed call


@jax.jit
def picked_tokens(
    model: PagedModel, head: Head, hidden: jax.Array, temperature: Any = 0.0, first: Any = 0
) -> jax.Array:
    """Runs the head alone on hidden states [n, B, E], for one of the n positions from the `first` at a time."""
    rows, vocab = hidden.shape[1], model.config.vocab_size
    sampler = Sampler.greedy(rows).replace(temperature=jnp.full(rows, temperature, jnp.float32))

    def tokens(turn: jax.Array) -> jax.Array:
        position, banned, state = jnp.full(rows, first + turn), jnp.zeros((rows, 0), jnp.int32), hidden[turn]
        draw = Draw(sampler, position, History.empty(1), banned, vocab, wide=model.device.wide, backend=model.backend)
        estimates = head.scan(model, state[:, None], sampler)[:, 0]
        return head.pick(model, state, estimates, draw, lambda _: jnp.ones(rows, bool))[0].token

    return jax.lax.map(tokens, jnp.arange(len(hidden)))


def seconds_by_head(model: PagedModel, head: Head, tokens: int = 1) -> tuning.Timings:
    """Returns the time of the dense head and of this one, for greedy passes of so many tokens."""
    states = typical_states(model := model.located().without_draft())
    hidden = jnp.resize(states, (_PASSES, tokens, states.shape[-1]))
    heads = {"dense": DenseHead(), "certified": head}
    return tuning.seconds_of({x: functools.partial(picked_tokens, model, heads[x], hidden) for x in heads}, rounds=4)


def speed_ratio(model: PagedModel, head: Head) -> float:
    seconds = seconds_by_head(model, head)
    return seconds["dense"] / seconds["certified"]
