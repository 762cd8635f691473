"""A step on its way through the device: what goes in for each row, and what the host collects afterwards."""

import functools
from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pdecode.decoding.loop import Decoder
from pdecode.decoding.state import Status
from pdecode.engine.batch import Batch
from pdecode.engine.plans import Plan, Sequence
from pdecode.sampling import Logprobs, Sampling


class KeptScratch(NamedTuple):
    """A row's scratch after a program. It stays on the device, and is read only if the row must resume."""

    of_all_rows: Any
    row: int

    def read(self) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[self.row], self.of_all_rows)


class NewRequest(NamedTuple):
    """What a row needs, beside its text, to start or resume."""

    seed: int = 0
    sampling: Sampling = Sampling()
    logprobs: Logprobs = Logprobs.NONE
    stop_tokens: Items[int] = ()
    template: Items[int] = ()
    passes: int = 0
    allowed: np.ndarray | None = None  # a constraint's mask for the first token
    top_logprobs: int = 0
    min_new_tokens: int = 0
    bias: Mapping[int, float] = {}
    scratch: KeptScratch | None = None


class StepOutput(NamedTuple):
    """What one program did for one row."""

    status: Status
    passes: int  # in all
    cached: int  # in all
    tokens: list[int]
    scores: np.ndarray
    commits: list[int]
    tally: list[float]
    behind: int = 0  # see `Method.behind`
    scratch: KeptScratch | None = None  # see `Method.keeps_scratch`


class Report(NamedTuple):
    """What each row has gained in a program. It travels as one array, since each costs the host time."""

    # [B, 6] its status, new tokens and new passes; and in all, its passes, its cached tokens and those behind
    counters: Any
    tally: Any  # [B, 3]
    tokens: Any  # [B, n]
    commits: Any  # [B, n]
    scores: Any  # [B, n, m]

    def packed(self) -> jax.Array:
        """Returns [B, n, 11 + m]. The counters and the tally stand with the first token."""
        tally, scores = (x.view(jnp.int32) for x in (self.tally, self.scores))
        by_row = jnp.pad(
            jnp.concatenate([self.counters, tally], 1)[:, None], [(0, 0), (0, scores.shape[1] - 1), (0, 0)]
        )
        return jnp.concatenate([by_row, self.tokens[..., None], self.commits[..., None], scores], 2).astype(jnp.int32)

    @staticmethod
    def unpacked(array: np.ndarray) -> "Report":
        floats = array.view(np.float32)
        return Report(array[:, 0, :6], floats[:, 0, 6:9], array[..., 9], array[..., 10], floats[..., 11:])


Reported = tuple[jax.Array, Any]  # a packed `Report`, and the rows' scratch if the method keeps it


class _Unread(NamedTuple):
    report: jax.Array
    scratch: Any
    rows: list[tuple[Sequence, int, int]]  # each sequence with its tenure, and its row in the report
    decodes: bool


@dataclass(eq=False)
class Step:
    """The runner fills it in as it dispatches programs. Nothing waits for the device until it is collected.

    Attributes:
        requests: The settings of the sequences whose prefill ends in this step.
        lists: Whether the prompts' scores name the likeliest tokens.
        slots: The row in the `batch` of each sequence that decodes.
        passes: The most that its loop may run.
        prefilled: An output of the prefill, to wait for.
        scores: The prompts' scores in groups [shards, n, ...], and for each sequence its shard and slice of them.
        seconds: The time that the host has spent on it, waiting included.
        passes_run: How many it turned out to run.
    """

    plan: Plan
    requests: Mapping[Sequence, NewRequest]
    lists: bool
    decoder: Decoder
    batch: Batch
    slots: dict[Sequence, int]
    passes: int = 1
    prefilled: tuple[jax.Array, ...] = ()
    scores: tuple[list[Any], dict[Sequence, tuple[int, slice]]] = field(default_factory=lambda: ([], {}))
    seconds: float = 0.0
    passes_run: int = 0
    _unread: list[_Unread] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return len(self.batch.pauses)

    @functools.cached_property
    def sequences(self) -> list[Sequence]:
        """All that it was planned for."""
        return [*self.plan.pauses, *(chunk.sequence for chunk in self.plan.prefills)]

    @property
    def decoded(self) -> bool:
        """Whether it has outputs of decoding that have not been collected."""
        return any(unread.decodes for unread in self._unread)

    def withdraw(self, sequence: Sequence) -> None:
        """Keeps a sequence out of the programs that are still to be dispatched."""
        pauses = self.batch.pauses.copy()  # The device may be reading the old ones.
        pauses[self.slots.pop(sequence)] = 0
        self.batch = self.batch._replace(pauses=pauses)

    def expect(self, reported: Reported, rows: Mapping[Sequence, int], decodes: bool = True) -> None:
        """Notes a program's report, and has it sent to the host as soon as it exists."""
        reported[0].copy_to_host_async()
        for sequence in rows:
            sequence.in_flight += decodes
        self._unread.append(_Unread(*reported, [(x, x.tenure, row) for x, row in rows.items()], decodes))

    @property
    def pending(self) -> bool:
        """Whether it has anything that has not been collected."""
        return bool(self.prefilled or self._unread)

    def wait(self) -> None:
        """Waits for the programs that have been dispatched."""
        for array in (*self.prefilled, *self.scores[0], *(unread.report for unread in self._unread)):
            array.block_until_ready()
        self.prefilled = ()

    def collect_scores(self) -> dict[Sequence, np.ndarray]:
        (groups, spans), self.scores = self.scores, ([], {})
        scores: Any = np.concatenate(jax.device_get(groups), 1) if spans else None
        return {sequence: scores[span] for sequence, span in spans.items()}

    def collect(self) -> Iterator[tuple[Sequence, StepOutput]]:
        """Yields the outputs that have not been collected, but for those of sequences that have left their row."""
        while self._unread:
            report, scratch, rows, decodes = self._unread.pop(0)
            counters, tally, tokens, commits, scores = Report.unpacked(np.asarray(report))
            counts, tallies = counters.tolist(), tally.tolist()
            most = max(own[1] for own in counts)
            new_tokens, new_commits = tokens[:, :most].tolist(), commits[:, :most].tolist()
            self.passes_run += decodes * max(own[2] for own in counts)
            for sequence, tenure, row in rows:
                if sequence.tenure == tenure:
                    sequence.in_flight -= decodes
                    status, count, _, passes, cached, behind = counts[row]
                    gains = new_tokens[row][:count], scores[row, :count], new_commits[row][:count]
                    kept = None if scratch is None else KeptScratch(scratch, row)
                    yield sequence, StepOutput(Status(status), passes, cached, *gains, tallies[row], behind, kept)
