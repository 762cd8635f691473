"""One token for each row, from that row's logits."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.errors import SettingError
from pdecode.sampling import noise, ranking

IN_PROMPT, IN_OUTPUT = 1, 2  # values of `Draw.seen`


class Logprobs(enum.IntEnum):
    NONE = 0
    RAW = 1  # the model's own
    WARPED = 2  # of the distribution that was sampled

    @staticmethod
    def parse(value: Any) -> "Logprobs":
        names = {False: Logprobs.NONE, True: Logprobs.RAW, "raw": Logprobs.RAW, "warped": Logprobs.WARPED}
        if not isinstance(value, bool | str) or value not in names:
            raise SettingError(f"logprobs must be True, False, 'raw' or 'warped', not {value!r}.")
        return names[value]


class Sampler(struct.PyTreeNode):
    """`Sampling` with a value for each row."""

    keys: Array  # [B, 2]
    logprobs: Array  # [B] a `Logprobs`
    temperature: Array  # [B], as are the rest
    top_k: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    presence_penalty: Array

    @property
    def random(self) -> Array:
        return self.temperature > 0

    @property
    def divisor(self) -> Array:
        """[B, 1] the temperature, or 1 for a greedy row."""
        return jnp.where(self.random, self.temperature, 1)[:, None]


class Pick(NamedTuple):
    token: Array  # [B]
    logprob: Array  # [B]; 0 unless it was asked for
    finite: Array  # [B] whether the logits could be used


class Draw(struct.PyTreeNode):
    """Everything besides the logits that decides the next token."""

    sampler: Sampler
    position: Array  # [B] in the output
    seen: Array  # [B, V] 0, IN_PROMPT or IN_OUTPUT
    banned: Array  # [B, n] ids, or -1
    allowed: Array | None = None  # [B, ceil(V / 32)] a constraint's bitmask
    wide: bool = struct.field(pytree_node=False, default=False)  # see `Device.wide`

    def ahead(self, offsets: Array, allowed: Array | None, drafts: Array | None = None) -> "Draw":
        """A draw [B * n] for each of the `offsets` [B, n] from this one, with its own `allowed` [B, n, words].

        `drafts` [B, n, m] are the tokens that each follows and `seen` lacks; an id past the vocabulary is none.
        """
        batch, size = offsets.shape
        draw = jax.tree.map(lambda x: jnp.repeat(x, size, 0), self.replace(allowed=None))
        if drafts is not None:
            at = drafts.reshape(batch * size, -1)
            draw = draw.replace(seen=jnp.put_along_axis(draw.seen, at, IN_OUTPUT, 1, inplace=False, mode="drop"))
        allowed = None if allowed is None else allowed.reshape(batch * size, -1)
        return draw.replace(position=draw.position + offsets.ravel(), allowed=allowed)

    def every_id(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.seen.shape, 1)

    @property
    def neutral(self) -> Array | bool:
        """Whether `adjust` changes nothing."""
        if self.banned.size or self.allowed is not None:
            return False
        return jnp.all((self.sampler.repetition_penalty == 1) & (self.sampler.presence_penalty == 0))

    def adjust(self, logits: Array, ids: Array | None = None) -> Array:
        """Penalties and bans, on the whole vocabulary or on `ids`. It never swaps two values of a token's logit."""
        seen = self.seen if ids is None else ranking.take(self.seen, ids)
        ids = self.every_id() if ids is None else ids
        penalty = self.sampler.repetition_penalty[:, None]
        logits = jnp.where(seen > 0, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
        logits -= jnp.where(seen == IN_OUTPUT, self.sampler.presence_penalty[:, None], 0)
        for banned in self.banned.T:
            logits = jnp.where(ids == banned[:, None], -jnp.inf, logits)
        if self.allowed is None:
            return logits
        words = jnp.take_along_axis(self.allowed, ids >> 5, 1, mode="clip")
        return jnp.where((words >> (ids & 31).astype(jnp.uint32)) & 1 == 1, logits, -jnp.inf)

    def noise(self, ids: Array) -> Array:
        return jnp.where(self.sampler.random[:, None], noise.gumbel(self.sampler.keys, self.position, ids), 0)

    def floor(self, scaled: Array, outside: Array | float = 0.0) -> Array:
        """[B, 1] the level under which the cut-offs drop `scaled` logits, whose largest is 0.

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

        def greedy() -> tuple[Array, Array]:
            return ranking.argmax(adjusted), jnp.zeros(len(logits), jnp.float32)

        def sample() -> tuple[Array, Array]:
            scaled = (adjusted - adjusted.max(-1, keepdims=True)) / sampler.divisor
            warped = jnp.where(scaled >= self.floor(scaled), scaled, -jnp.inf)
            token = ranking.argmax(warped + self.noise(self.every_id()))
            return token, jnp.where(sampler.random, log_probability(warped, token), 0)

        token, warped = lax.cond(sampler.random.any(), sample, greedy)
        raw = sampler.logprobs == Logprobs.RAW
        logprob = lax.cond(raw.any(), lambda: log_probability(logits, token), lambda: jnp.zeros_like(warped))
        logprob = jnp.where(raw, logprob, jnp.where(sampler.logprobs == Logprobs.WARPED, warped, 0))
        chosen = ranking.take(adjusted, token[:, None])[:, 0]
        total = jnp.where(logits == -jnp.inf, 0, logits).sum(-1)  # a single -inf is just a token that cannot occur
        return Pick(token, logprob, jnp.isfinite(total) & (chosen > -jnp.inf))


def log_probability(logits: Array, tokens: Array) -> Array:
    return ranking.take(logits, tokens[..., None])[..., 0] - jax.nn.logsumexp(logits, -1)
