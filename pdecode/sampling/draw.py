"""One token for each row, from that row's logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode import sharding
from pdecode.ops import Backend
from pdecode.sampling import noise, ranking
from pdecode.sampling.history import History, add_at, fold_text
from pdecode.sampling.scores import Logprobs, no_scores, scores_of, tempered
from pdecode.sampling.settings import Sampling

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


class Draw(struct.PyTreeNode):
    """Everything besides the logits that decides the next token."""

    sampler: Sampler
    position: Array  # [B] in the output
    history: History  # It may have fewer rows, each of which then serves so many adjacent ones.
    banned: Array  # [B, n] ids, or -1
    vocab: int = struct.field(pytree_node=False)
    allowed: Array | None = None  # [B, ceil(V / 32)] a constraint's bitmask
    drafts: Array | None = None  # [B, n] the tokens that follow the history; an id past the vocabulary is none
    wide: bool = struct.field(pytree_node=False, default=False)  # see `Device.wide`
    backend: Backend | None = struct.field(pytree_node=False, default=None)

    def ahead(self, offsets: Array, allowed: Array | None, drafts: Array | None = None) -> "Draw":
        """Returns a draw [B * n] for each of the `offsets` [B, n] from this one.

        Each has its own `allowed` [B, n, words] and `drafts` [B, n, m].
        """
        by_row = self.sampler, self.position, self.banned
        sampler, position, banned = jax.tree.map(lambda x: jnp.repeat(x, offsets.shape[1], 0), by_row)
        allowed, drafts = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (allowed, drafts))
        position += offsets.ravel()
        return self.replace(sampler=sampler, position=position, banned=banned, allowed=allowed, drafts=drafts)

    def every_id(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, (len(self.position), self.vocab), 1)

    @property
    def neutral(self) -> Array | bool:
        """Whether `adjust` changes nothing."""
        return False if self.banned.size or self.allowed is not None else ~self._needs_history

    def adjust(self, logits: Array, ids: Array | None = None) -> Array:
        """Biases, penalties and bans, on the vocabulary or on `ids`. It never swaps two values of a token's logit."""
        choose: Any = _either if ids is None else lax.cond
        return self._masked(choose(self._needs_history, lambda x: self._with_history(x, ids), lambda x: x, logits), ids)

    @property
    def _penalised(self) -> Array:
        sampler = self.sampler
        return (sampler.repetition_penalty != 1) | (sampler.presence_penalty != 0) | (sampler.frequency_penalty != 0)

    @property
    def _too_early(self) -> Array:
        return self.position < self.sampler.min_new_tokens

    @property
    def _needs_history(self) -> Array:
        return jnp.any(self._penalised | self.sampler.biased | self._too_early)

    def _with_history(self, logits: Array, ids: Array | None) -> Array:
        """Applies the bias, then the penalties, and then `min_new_tokens`."""

        def held_back(logits: Array) -> Array:
            own, stops = self.every_id() if ids is None else ids, self._by_draw(self.history.stop_tokens)
            ends = functools.reduce(jnp.logical_or, (own == stop[:, None] for stop in stops.T))
            return jnp.where(ends & self._too_early[:, None], jnp.minimum(logits, _LAST_RESORT), logits)

        if (
            ids is not None
        ):  # A draft asks in each round, where a further branch would cost more launches than it saves.
            return held_back(self._with_penalties(logits, ids))
        penalised = self._penalised.any() | self.sampler.biased.any()
        return _either(penalised, lambda x: held_back(self._with_penalties(x, None)), held_back, logits)

    def _with_penalties(self, logits: Array, ids: Array | None) -> Array:
        """Each device makes whole tables, which takes no exchange."""
        sampler, history = self.sampler, self.history
        bias = self._by_draw(add_at(jnp.zeros((len(history.text), self.vocab), logits.dtype), *history.bias))
        tables = sharding.constrain_rows((bias, *self._occurrences()), sharding.mesh_of(logits))
        bias, in_text, times = (x if ids is None else jnp.take_along_axis(x, ids, 1, mode="clip") for x in tables)
        logits, penalty = logits + bias, sampler.repetition_penalty[:, None]
        logits = jnp.where(in_text, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
        repeated = sampler.presence_penalty[:, None] + times * sampler.frequency_penalty[:, None]
        return logits - jnp.where(times > 0, repeated, 0)

    def _occurrences(self) -> tuple[Array, Array]:
        """Returns [B, V] twice: whether each token is in the text, and how often it is in the output."""
        history, (rows, capacity) = self.history, self.history.text.shape

        def count(counts: tuple[Array, Array], positions: Array, fresh: Array) -> tuple[Array, Array]:
            ids, real = history.text[:, positions], fresh & (positions < history.lengths[:, None])
            prompt = positions < history.prompt_lengths[:, None]
            return add_at(counts[0], ids, real & prompt), add_at(counts[1], ids, real & ~prompt)

        zeros, lengths = jnp.zeros((rows, self.vocab), jnp.int32), self._by_draw(history.lengths)
        counts = fold_text(count, (zeros, zeros), jnp.where(self._penalised, lengths, 0).max(), capacity, self.wide)
        in_prompt, in_output = map(self._by_draw, counts)
        in_output = in_output if self.drafts is None else add_at(in_output, self.drafts, 1)
        return in_prompt + in_output > 0, in_output

    def _by_draw(self, values: Array) -> Array:
        return jnp.repeat(values, len(self.position) // len(values), 0)

    def _masked(self, logits: Array, ids: Array | None = None) -> Array:
        """Drops the tokens that are banned, or that the constraint does not allow."""
        own = self.every_id() if ids is None else ids
        for banned in self.banned.T:
            logits = jnp.where(own == banned[:, None], -jnp.inf, logits)
        if self.allowed is None:
            return logits
        if ids is None:
            words = jnp.repeat(self.allowed, 32, 1)[:, : self.vocab]
        else:
            words = jnp.take_along_axis(self.allowed, ids >> 5, 1, mode="clip")
        return jnp.where((words >> (own & 31).astype(jnp.uint32)) & 1 == 1, logits, -jnp.inf)

    def noise(self, ids: Array) -> Array:
        return jnp.where(self.sampler.random[:, None], noise.gumbel(self.sampler.keys, self.position, ids), 0)

    def floor(self, scaled: Array, outside: Array | float = 0.0) -> Array:
        """Returns [B, 1], the level under which the cut-offs drop `scaled` logits, whose largest is 0.

        `outside` is the weight of tokens that `scaled` leaves out.
        """
        sampler = self.sampler
        by_count = ranking.cutoff(scaled, lambda: (1.0, sampler.top_k), sampler.random & (sampler.top_k > 0), self.wide)

        def masses() -> tuple[Array, Array]:
            weights = jnp.where(scaled >= by_count, jnp.exp(scaled), 0)
            return weights, sampler.top_p * (weights.sum(-1) + outside)

        by_mass = ranking.cutoff(scaled, masses, sampler.random & (sampler.top_p < 1), self.wide)
        return jnp.maximum(jnp.maximum(by_count, by_mass), jnp.log(sampler.min_p)[:, None])

    def pick(self, logits: Array) -> Pick:
        """Greedy decoding reads the logits once, and once more for scores. Nobody pays for a setting unasked."""
        (peak, total), best = ranking.peak_and_sum(logits), ranking.argmax(self._masked(logits))
        top = self._masked(ranking.take(logits, best[:, None]), best[:, None])

        def plain() -> tuple[Array, Array, Array]:
            return best, self._scores(logits, peak, best, lambda: self._only(best)), top

        unusual = self._needs_history | self.sampler.random.any()
        token, scores, top = lax.cond(unusual, lambda: self._pick_with_settings(logits, peak, top), plain)
        # A NaN or an infinity spoils the sum. A single -inf does not, since it is just a token that cannot occur.
        return Pick(token, scores, (total < jnp.inf) & (top[:, 0] > -jnp.inf))

    def _pick_with_settings(self, logits: Array, peak: Array, top: Array) -> tuple[Array, Array, Array]:
        """Returns the tokens, their scores, and the largest adjusted logits. Without a history, those are `top`."""
        logits, sampler = ranking.kept_split(logits), self.sampler

        def scaled(adjusted: Array, top: Array) -> tuple[Array, Array]:
            return ranking.kept_split(tempered(adjusted - top, sampler.divisor)), top

        def after_history() -> tuple[Array, Array]:
            adjusted = self._masked(self._with_history(ranking.kept_split(logits), None))
            return scaled(adjusted, adjusted.max(-1, keepdims=True))

        # Neither branch hands the logits on as they are, for which XLA would copy them in every pass.
        levels, top = lax.cond(self._needs_history, after_history, lambda: scaled(self._masked(logits), top))
        levels = ranking.kept_split(levels)

        def greedy() -> tuple[Array, Array]:
            return ranking.argmax(levels), jnp.zeros((len(logits), 1), jnp.float32)

        def sample() -> tuple[Array, Array]:
            floor = self.floor(levels)
            return ranking.argmax(jnp.where(levels >= floor, levels + self.noise(self.every_id()), -jnp.inf)), floor

        def warped() -> Array:
            return jnp.where(sampler.random[:, None], jnp.where(levels >= floor, levels, -jnp.inf), self._only(token))

        token, floor = lax.cond(sampler.random.any(), sample, greedy)
        return token, self._scores(logits, peak, token, warped), top

    def _only(self, token: Array) -> Array:
        """Returns the logits that a greedy row draws from."""
        return jnp.where(self.every_id() == token[:, None], 0.0, -jnp.inf)

    def _scores(self, logits: Array, peak: Array, token: Array, warped: Callable[[], Array]) -> Array:
        """`warped` gives the logits that the token was drawn from, whose largest is 0."""
        sampler, asked = self.sampler, self.sampler.logprobs != Logprobs.NONE

        def score() -> Array:
            mode = sampler.logprobs[:, None]
            divisor, of_warped = jnp.where(mode == Logprobs.TEMPERED, sampler.divisor, 1), mode == Logprobs.WARPED
            basis = ranking.kept_split(jnp.where(of_warped, warped(), tempered(ranking.kept_split(logits), divisor)))
            top = jnp.where(of_warped, 0, tempered(peak[:, None], divisor))
            scores = scores_of(basis, token, sampler.room, sampler.top_logprobs.any(), self.backend, top)
            return jnp.where(asked[:, None], scores, 0)

        return lax.cond(asked.any(), score, lambda: no_scores(token.shape, sampler.room))


def _either(first: Array, one: Callable[[Array], Array], other: Callable[[Array], Array], logits: Array) -> Array:
    """Is `lax.cond` for logits [B, V], which stay on their shards."""
    pinned = ranking.kept_split
    return pinned(lax.cond(first, lambda x: pinned(one(pinned(x))), lambda x: pinned(other(pinned(x))), pinned(logits)))
