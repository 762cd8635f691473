"""Log-probabilities of a token and of the likeliest ones in its place.

They travel as one array [..., 1 + 2n], so that a pass writes them at once: the token's own log-probability, then the n
likeliest ids, which float32 holds exactly, then theirs.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdecode.errors import SettingError
from pdecode.ops import Backend
from pdecode.ops.totals import log_total, unfused
from pdecode.sampling import ranking


class Logprobs(enum.IntEnum):
    NONE = 0
    RAW = 1  # the model's own
    WARPED = 2  # of the distribution that was sampled
    TEMPERED = 3  # the model's own at the temperature, before any penalty or cut-off

    @staticmethod
    def parse(value: Any) -> "Logprobs":
        names: dict[Any, Logprobs] = {False: Logprobs.NONE, True: Logprobs.RAW}
        names |= {x.name.lower(): x for x in Logprobs if x}
        if not isinstance(value, bool | str) or value not in names:
            raise SettingError(f"logprobs must be True, False, 'raw', 'tempered' or 'warped', not {value!r}.")
        return names[value]


class Score(NamedTuple):
    """One token's, on the host."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest first

    @staticmethod
    def unpacked(scores: np.ndarray, count: int) -> list["Score"]:
        """Returns the scores, each with up to `count` of the likeliest tokens.

        Tokens that could not occur are left out.
        """
        ids, values = (part[:, :count].tolist() for part in np.split(scores[:, 1:], 2, 1))
        tops = ([(int(token), x) for token, x in zip(*pair) if x > -np.inf] for pair in zip(ids, values))
        return list(map(Score, scores[:, 0].tolist(), tops))


def tempered(logits: Array, temperature: Array) -> Array:
    """Divides by the temperature in one way. XLA would take the reciprocal in some programs, and fuse it in some."""
    return unfused(logits * (1 / temperature))


def log_probability(logits: Array, tokens: Array, backend: Backend | None = None) -> Array:
    return (ranking.take(logits, tokens[..., None]) - log_total(logits, backend))[..., 0]


def no_scores(shape: tuple[int, ...], room: int) -> Array:
    return jnp.zeros((*shape, 1 + 2 * room), jnp.float32)


def scores_of(
    logits: Array, tokens: Array, room: int, listed: Array, backend: Backend | None, peak: Array | None = None
) -> Array:
    """Returns the packed scores [B, ..., 1 + 2 * room]. The likeliest are searched for only if `listed` holds.

    `peak` is as for `log_total`.
    """
    total = log_total(logits, backend, peak)
    own = ranking.take(logits, tokens[..., None]) - total
    if not room:
        return own

    def likeliest() -> Array:
        values, ids = ranking.top_k(logits, room)
        return jnp.concatenate([ids.astype(jnp.float32), values - total], -1)

    return jnp.concatenate([own, lax.cond(listed, likeliest, lambda: no_scores(tokens.shape, room)[..., 1:])], -1)
