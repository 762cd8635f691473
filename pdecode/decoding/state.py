"""The state of a batch being decoded, and the one rule by which tokens enter it and rows stop."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.head import Tally
from pdecode.models import Cache, PagedModel
from pdecode.ops import Backend
from pdecode.sampling import Draw, Sampler
from pdecode.sampling.history import Bias, History, fold_text
from pdecode.sampling.scores import no_scores

NO_TEMPLATE = -2
OCCURRENCE_SLOTS = 2**14


class Status(enum.IntEnum):
    """How a row stands.

    Attributes:
        RUNNING: It has not ended.
        STOP: It wrote an end token.
        LENGTH: It met its token limit, or the model's context.
        NON_FINITE: The logits held NaN or infinity.
        BAD_PROMPT: Its prompt is empty, is past the context, or has an id outside the vocabulary.
        STALE_HEAD: The certified head was built for other weights.
    """

    RUNNING = 0
    STOP = 1
    LENGTH = 2
    NON_FINITE = 3
    BAD_PROMPT = 4
    STALE_HEAD = 5


class Prompts(NamedTuple):
    """What each row is asked to do."""

    text: Any  # [B, capacity] the prompt, then room for the output
    lengths: Any  # [B]
    limits: Any  # [B] new tokens
    stop_tokens: Any  # [B, n] ids, or -1
    sampler: Sampler
    bias: Bias
    template: Any = None  # [B, outputs] for infilling: given tokens, or -1; `NO_TEMPLATE` throughout for none
    produced: Any = 0  # [B] for a row that resumes: how much of its text is output
    passes: Any = 0  # [B] likewise
    private: Any = False  # [B]
    scratch: Any = None  # If the method keeps it, [B] says which rows bring one along, and then comes theirs.


class Rows(struct.PyTreeNode):
    text: Array  # [B, capacity] the prompt, then the output
    lengths: Array  # [B] of the text so far
    prompt_lengths: Array  # [B]
    limits: Array  # [B]
    stop_tokens: Array  # [B, n]
    banned: Array  # [B, n]
    sampler: Sampler
    template: Array | None
    bias: Bias
    occurrences: Array  # [B, OCCURRENCE_SLOTS] see `may_contain`
    private: Array  # [B] whether a drafter must keep nothing of its text for other rows
    status: Array  # [B]
    passes: Array  # [B]
    scores: Array  # [B, outputs, 1 + 2n]; or fewer, in a ring, where the host takes them away as they come
    commits: Array  # [B, outputs], or a ring likewise: the pass that settled each token, from 1
    tally: Tally
    outputs: int = struct.field(pytree_node=False)  # the highest limit
    vocab: int = struct.field(pytree_node=False)
    wide: bool = struct.field(pytree_node=False, default=False)  # see `Device.wide`
    backend: Backend | None = struct.field(pytree_node=False, default=None)

    @staticmethod
    def start(model: PagedModel, prompts: Prompts, outputs: int, ring: int | None = None) -> "Rows":
        config, (batch, capacity) = model.config, prompts.text.shape
        prompt_lengths = prompts.lengths - prompts.produced
        text = jnp.where(jnp.arange(capacity) < prompts.lengths[:, None], prompts.text, 0)
        limits = jnp.minimum(jnp.minimum(prompts.limits, outputs), config.max_model_len - prompt_lengths)
        unknown_id = ((text < 0) | (text >= config.vocab_size)).any(1)
        bad = unknown_id | (prompts.lengths < 1) | (prompts.lengths >= config.max_model_len)

        def mark(occurrences: Array, positions: Array, _: Array) -> Array:
            return _marked(occurrences, text[:, positions], positions < prompts.lengths[:, None])

        unmarked = jnp.zeros((batch, OCCURRENCE_SLOTS), bool)
        banned = jnp.full((batch, int(config.mask_token is not None)), config.mask_token or 0, jnp.int32)
        if prompts.template is not None:  # an end token in a gap would cut off the text after it
            infills = prompts.template[:, :1] != NO_TEMPLATE
            banned = jnp.concatenate([banned, jnp.where(infills, prompts.stop_tokens, -1)], 1)
        return Rows(
            text=text,
            lengths=prompts.lengths,
            prompt_lengths=prompt_lengths,
            limits=limits,
            stop_tokens=prompts.stop_tokens,
            banned=banned,
            sampler=prompts.sampler,
            template=prompts.template,
            bias=prompts.bias,
            occurrences=fold_text(mark, unmarked, prompts.lengths.max(), capacity, model.device.wide),
            private=jnp.zeros(batch, bool) | prompts.private,
            status=_status((bad, Status.BAD_PROMPT), (limits < 1, Status.LENGTH)),
            passes=jnp.zeros(batch, jnp.int32) + prompts.passes,
            scores=no_scores((batch, ring or outputs), prompts.sampler.room),
            commits=jnp.zeros((batch, ring or outputs), jnp.int32),
            tally=Tally.zeros(batch),
            outputs=outputs,
            vocab=config.vocab_size,
            wide=model.device.wide,
            backend=model.backend.anywhere(),
        )

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING

    @property
    def produced(self) -> Array:
        return self.lengths - self.prompt_lengths

    def read(self, starts: Array, count: int) -> Array:
        """Returns [B, count] tokens of the text from `starts` [B]; -1 before its beginning."""
        at = starts[:, None] + jnp.arange(count)
        return jnp.where(at < 0, -1, jnp.take_along_axis(self.text, jnp.maximum(at, 0), 1, mode="clip"))

    def newest(self, count: int = 1) -> Array:
        return self.read(self.lengths - count, count)

    def draw(self, allowed: Array | None = None) -> Draw:
        history = History(self.text, self.lengths, self.prompt_lengths, self.stop_tokens, self.bias)
        return Draw(
            self.sampler, self.produced, history, self.banned, self.vocab, allowed, None, self.wide, self.backend
        )

    def may_contain(self, tokens: Array) -> Array:
        """Returns whether each of one row's `tokens` is in its text. Ids share slots, so a few others are too."""
        return self.occurrences[tokens % OCCURRENCE_SLOTS]

    def is_stop(self, tokens: Array) -> Array:
        return (tokens[:, :, None] == self.stop_tokens[:, None, :]).any(-1)

    def count_pass(self) -> "Rows":
        return self.replace(passes=self.passes + self.running)

    def fail(self, failed: Array, status: Status) -> "Rows":
        return self.replace(status=jnp.where(failed & self.running, jnp.int32(status), self.status))

    def commit(self, tokens: Array, counts: Array, scores: Array, commits: Array) -> "Rows":
        """Adds up to `counts` [B] of `tokens` [B, n] to each running row: none after an end token or the limit."""
        offsets, stops = jnp.arange(tokens.shape[1]), self.is_stop(tokens)
        taken = self.running[:, None] & (offsets < jnp.minimum(counts, self.limits - self.produced)[:, None])
        taken &= jnp.cumsum(stops, 1) == stops
        lengths = self.lengths + taken.sum(1, dtype=jnp.int32)
        full = lengths - self.prompt_lengths >= self.limits
        status = _status(((taken & stops).any(1), Status.STOP), (full, Status.LENGTH))

        def write(array: Array, at: Array, values: Array) -> Array:
            return _set(array, jnp.where(taken, at, array.shape[1]), values)

        in_ring = (self.produced[:, None] + offsets) % self.scores.shape[1]
        return self.replace(
            text=write(self.text, self.lengths[:, None] + offsets, tokens),
            scores=write(self.scores, in_ring, scores),
            commits=write(self.commits, in_ring, commits),
            occurrences=_marked(self.occurrences, tokens, taken),
            lengths=lengths,
            status=jnp.where(self.running, status, self.status),
        )


class State(struct.PyTreeNode):
    """What a `Drafter` is shown between passes.

    Attributes:
        cache: The paged KV cache.
        rows: Each row's `text` and `lengths`. `newest(count)` gives its last tokens, and `read(starts, count)` any
            others.
        scratch: The method's own state for each row. Every array has a leading row axis.
        memory: The method's own state for all rows, which is carried from prompt to prompt.
        device_masks: The constraints' tables and states, where those are followed on the device.
    """

    cache: Cache
    rows: Rows
    scratch: Any = ()
    memory: Any = ()
    device_masks: Any = None


def _status(*cases: tuple[Array, Status]) -> Array:
    status = jnp.full(cases[0][0].shape, Status.RUNNING, jnp.int32)
    for holds, value in reversed(cases):
        status = jnp.where(holds, jnp.int32(value), status)
    return status


def _marked(occurrences: Array, tokens: Array, real: Array) -> Array:
    return _set(occurrences, jnp.where(real, tokens % OCCURRENCE_SLOTS, OCCURRENCE_SLOTS), True)


def _set(array: Array, columns: Array, values: Array | int) -> Array:
    """Sets `columns` [B, n] of each row. Columns past the end are dropped."""
    values = jnp.broadcast_to(jnp.asarray(values, array.dtype), (*columns.shape, *array.shape[2:]))
    return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(array, columns, values)
