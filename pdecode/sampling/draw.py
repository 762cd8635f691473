"""One token for each row, from that row's logits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from pdecode.sampling import noise, ranking
from pdecode.sampling.scores import Logprobs, no_scores, scores_of
from pdecode.sampling.settings import Sampling

IN_PROMPT, ENDS_TEXT, IN_OUTPUT = 1, 2, 4  # `Draw.seen` is their sum, with the last once for each time
_LAST_RESORT = -1e30  # an end token's logit before `min_new_tokens`: it wins only where a constraint allows no other


class Sampler(struct.PyTreeNode):
    """`Sampling` with a value for each row."""

    keys: Array  # [B, 2]
    logprobs: Array  # [B] a `Logprobs`
    top_logprobs: Array  # [B], as are the rest
    min_new_tokens: Array
    biased: Array  # whether the row has a `logit_bias`
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array
    room: int = struct.field(pytree_node=False, default=0)  # for so many of the likeliest tokens in each score

    @staticmethod
    def greedy(rows: int, room: int = 0) -> "Sampler":
        numbers = {name: jnp.full(rows, getattr(Sampling(), name), jnp.float32) for name in Sampling.numbers}
        zeros = jnp.zeros(rows, jnp.int32)
        return Sampler(jnp.zeros((rows, 2), jnp.uint32), zeros, zeros, zeros, zeros > 0, **numbers, room=room)

    @property
    def random(self) -> Array:
        return self.temperature > 0

    @property
    def divisor(self) -> Array:
        """[B, 1] the temperature, or 1 for a greedy row."""
        return jnp.where(self.random, self.temperature, 1)[:, None]


class Pick(NamedTuple):
    token: Array  # [B]
    scores: Array  # [B, 1 + 2n] as `scores` describes; 0 unless they were asked for
    finite: Array  # [B] whether the logits could be used


class Bias(NamedTuple):
    """Each row's `logit_bias`, as lists."""

    ids: Any  # [B, n]; one past the vocabulary is none
    values: Any  # [B, n]

    @staticmethod
    def of(biases: Sequence[Mapping[int, float]], size: int) -> "Bias":
        ids, values = np.full((len(biases), size), 2**31 - 1, np.int32), np.zeros((len(biases), size), np.float32)
        for row, bias in enumerate(biases):
            ids[row, : len(bias)], values[row, : len(bias)] = list(bias), list(bias.values())
        return Bias(ids, values)


class Draw(struct.PyTreeNode):
    """Everything besides the logits that decides the next token."""

    sampler: Sampler
    position: Array  # [B] in the output
    seen: Array  # [B, V] int32
    bias: Array  # [B, V]
    banned: Array  # [B, n] ids, or -1
    allowed: Array | None = None  # [B, ceil(V / 32)] a constraint's bitmask
    wide: bool = struct.field(pytree_node=False, default=False)  # see `Device.wide`

    def ahead(self, offsets: Array, allowed: Array | None, drafts: Array | None = None) -> "Draw":
        """Returns a draw [B * n] for each of the `offsets` [B, n] from this one, with its own `allowed` [B, n, words].

        `drafts` [B, n, m] are the tokens that each follows and `seen` lacks; an id past the vocabulary is none.
        """
        batch, size = offsets.shape
        draw = jax.tree.map(lambda x: jnp.repeat(x, size, 0), self.replace(allowed=None))
        if drafts is not None:
            draw = draw.replace(seen=counted(draw.seen, drafts.reshape(batch * size, -1)))
        allowed = None if allowed is None else allowed.reshape(batch * size, -1)
        return draw.replace(position=draw.position + offsets.ravel(), allowed=allowed)

    def every_id(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.seen.shape, 1)

    @property
    def neutral(self) -> Array | bool:
        """Whether `adjust` changes nothing."""
        if self.banned.size or self.allowed is not None:
            return False
        sampler = self.sampler
        penalised = (sampler.repetition_penalty != 1) | (sampler.presence_penalty != 0)
        penalised |= sampler.frequency_penalty != 0
        return ~jnp.any(penalised | sampler.biased | (self.position < sampler.min_new_tokens))

    def adjust(self, logits: Array, ids: Array | None = None) -> Array:
        """Biases, penalties and bans, on the vocabulary or on `ids`. It never swaps two values of a token's logit."""
        sampler = self.sampler
        seen, bias = (x if ids is None else ranking.take(x, ids) for x in (self.seen, self.bias))
        whole, ids = ids is None, self.every_id() if ids is None else ids
        logits, times, penalty = logits + bias, seen // IN_OUTPUT, sampler.repetition_penalty[:, None]
        logits = jnp.where(occurs(seen), jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
        repeated = sampler.presence_penalty[:, None] + times * sampler.frequency_penalty[:, None]
        logits -= jnp.where(times > 0, repeated, 0)
        too_early = (seen & ENDS_TEXT > 0) & (self.position < sampler.min_new_tokens)[:, None]
        logits = jnp.where(too_early, jnp.minimum(logits, _LAST_RESORT), logits)
        for banned in self.banned.T:
            logits = jnp.where(ids == banned[:, None], -jnp.inf, logits)
        if self.allowed is None:
            return logits
        if whole:
            words = jnp.repeat(self.allowed, 32, 1)[:, : ids.shape[1]]
        else:
            words = jnp.take_along_axis(self.allowed, ids >> 5, 1, mode="clip")
        return jnp.where((words >> (ids & 31).astype(jnp.uint32)) & 1 == 1, logits, -jnp.inf)

    def noise(self, ids: Array) -> Array:
        return jnp.where(self.sampler.random[:, None], noise.gumbel(self.sampler.keys, self.position, ids), 0)

    def floor(self, scaled: Array, outside: Array | float = 0.0) -> Array:
        """Returns [B, 1], the level under which the cut-offs drop `scaled` logits, whose largest is 0.

        `outside` is the weight of tokens that `scaled` leaves out.
        """
        sampler = self.sampler
        by_count = ranking.cutoff(scaled, 1.0, sampler.top_k, sampler.random & (sampler.top_k > 0), self.wide)
        weights = jnp.where(scaled >= by_count, jnp.exp(scaled), 0)
        target = sampler.top_p * (weights.sum(-1) + outside)
        by_mass = ranking.cutoff(scaled, weights, target, sampler.random & (sampler.top_p < 1), self.wide)
        return jnp.maximum(jnp.maximum(by_count, by_mass), jnp.log(sampler.min_p)[:, None])

    def pick(self, logits: Array) -> Pick:
        """Greedy decoding pays for neither noise nor cut-offs, and nobody for log-probabilities unasked."""
        sampler, adjusted = self.sampler, self.adjust(logits)

        def scaled() -> Array:
            return (adjusted - adjusted.max(-1, keepdims=True)) / sampler.divisor

        def greedy() -> tuple[Array, Array]:
            return ranking.argmax(adjusted), jnp.zeros((len(logits), 1), jnp.float32)

        def sample() -> tuple[Array, Array]:
            floor = self.floor(levels := scaled())
            return ranking.argmax(jnp.where(levels >= floor, levels + self.noise(self.every_id()), -jnp.inf)), floor

        def score() -> Array:
            kept = (sampler.random[:, None] & ((levels := scaled()) >= floor)) | (self.every_id() == token[:, None])
            mode = sampler.logprobs[:, None]
            plain = logits / jnp.where(mode == Logprobs.TEMPERED, sampler.divisor, 1)
            basis = jnp.where(mode == Logprobs.WARPED, jnp.where(kept, levels, -jnp.inf), plain)
            return jnp.where(asked[:, None], scores_of(basis, token, sampler.room, sampler.top_logprobs.any()), 0)

        token, floor = lax.cond(sampler.random.any(), sample, greedy)
        asked = sampler.logprobs != Logprobs.NONE
        scores = lax.cond(asked.any(), score, lambda: no_scores(token.shape, sampler.room))
        chosen = ranking.take(adjusted, token[:, None])[:, 0]
        total = jnp.where(logits == -jnp.inf, 0, logits).sum(-1)  # a single -inf is just a token that cannot occur
        return Pick(token, scores, jnp.isfinite(total) & (chosen > -jnp.inf))


def occurs(seen: Array) -> Array:
    """Whether a token is in the prompt or the output."""
    return seen & ~ENDS_TEXT > 0


def counted(seen: Array, tokens: Array) -> Array:
    """Returns the counts with `tokens` [B, n] added to each row's output. An id past the vocabulary is none."""
    return jax.vmap(lambda row, ids: row.at[ids].add(IN_OUTPUT, mode="drop"))(seen, tokens)
