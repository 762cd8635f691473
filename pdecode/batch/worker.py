"""Turns rows into records, a window at a time, so that memory does not grow with the input."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from pdecode.api import Job, answer
from pdecode.batch.inputs import JobInputs, Task
from pdecode.batch.journal import Journal
from pdecode.batch.sink import RESUMES, Record
from pdecode.engine.core import Core
from pdecode.errors import DataError, DecodingError, PdecodeError, failures_named
from pdecode.files import Row
from pdecode.options import Options
from pdecode.text.results import Result

_WINDOW_BATCHES = 32  # rows idle only while a window drains
_WINDOW_CHARACTERS = 50_000_000
_LONGEST_STREAK = 8


class _Work(NamedTuple):
    row: Row
    tasks: list[Task] | PdecodeError


class Outcome(NamedTuple):
    """Of one row, which fails or succeeds as a whole."""

    row: int
    records: list[Record]
    new_tokens: int = 0
    cause: str | None = None  # of its failure


Rows = Iterable[tuple[int, Row]]


class Worker:
    def __init__(self, core: Core, inputs: JobInputs, ordered: bool) -> None:
        self._core, self._inputs, self._ordered = core, inputs, ordered
        self._streak = 0  # of rows that the device failed on, one after another

    def windows(self, rows: Rows, journal: Journal | None) -> Iterator[Iterator[Outcome]]:
        """Returns the outcomes of each window. Rows that may have killed an earlier run are decoded alone."""
        suspects: list[tuple[int, Row]] = []

        def others() -> Iterator[tuple[int, Row]]:
            for pair in rows:
                if journal and pair[0] in journal.suspects:
                    suspects.append(pair)
                else:
                    yield pair

        remaining, size = others(), self._core.batch_size
        if journal:
            journal.note()
            yield from self._alone(itertools.islice(remaining, 2 * size * journal.careful), journal)
        while window := self._take(remaining, _WINDOW_BATCHES * size):
            yield _in_order(list(window), self._outcomes(window)) if self._ordered else self._outcomes(window)
        if journal:
            yield from self._alone(suspects, journal)

    def _take(self, rows: Rows, count: int) -> dict[int, _Work]:
        """Returns rows that make about so many tasks."""
        window, characters = {}, 0
        for index, row in rows:
            try:
                with failures_named(DataError, "The row cannot be used"):
                    window[index] = _Work(row, tasks := self._inputs.tasks(index, row, self._core.options))
            except PdecodeError as error:
                window[index], tasks = _Work(row, error), []
            count -= len(tasks) or 1
            characters += len(str(row.values)) * (len(tasks) or 1)
            if count <= 0 or characters > _WINDOW_CHARACTERS:
                break
        return window

    def _alone(self, rows: Rows, journal: Journal) -> Iterator[Iterator[Outcome]]:
        for index, row in rows:
            if journal.hopeless(index):
                yield iter([self._failure(index, row, DecodingError("The job died each time that it ran this row."))])
                continue
            journal.note(alone=index)
            outcomes = list(self._outcomes(self._take([(index, row)], 1)))
            journal.note()  # before its records are written, since the row is not to blame if that fails
            yield iter(outcomes)

    def _outcomes(self, window: dict[int, _Work]) -> Iterator[Outcome]:
        jobs: list[Job] = []
        alone, results = len(window) == 1, defaultdict[int, dict[int, Result]](dict)
        for index, (row, tasks) in list(window.items()):
            if isinstance(tasks, PdecodeError):
                del window[index]
                yield self._failure(index, row, tasks)
            else:
                jobs += [((index, number), *task) for number, task in enumerate(tasks)]
        try:
            for (index, number), event in answer(self._core, jobs):
                if index not in window:  # another of its samples has failed
                    continue
                row, own = cast(tuple[Row, list[Task]], window[index])
                if not isinstance(event, Result):
                    del window[index]
                    yield self._failure(index, row, cast(PdecodeError, event))
                    continue
                self._streak, results[index][number] = 0, event
                if len(results[index]) == len(own):
                    done = [result for _, result in sorted(results.pop(index).items())]
                    del window[index]
                    yield self._success(index, row, own, done)
        except Exception as error:  # in work that the rows share, such as a pass that runs out of memory
            if alone:
                self._blame_the_row(error)
                yield from (self._failure(index, work.row, error) for index, work in window.items())
                return
            rest = list(window.items())
            for half in (rest[: len(rest) // 2], rest[len(rest) // 2 :]):
                yield from self._outcomes(dict(half))

    def _blame_the_row(self, error: Exception) -> None:
        """Stops the job instead, if the device fails on the simplest request too, or on row after row."""
        if isinstance(error, PdecodeError):
            return
        self._streak += 1
        try:
            list(answer(self._core, [(None, [0], Options(max_new_tokens=2, stop_tokens=(), seed=0))]))
        except Exception:
            self._streak = _LONGEST_STREAK + 1
        if self._streak > _LONGEST_STREAK:
            cause = str(error).partition("\n")[0]
            raise DecodingError(f"The device keeps failing, so the job stops: {cause}. {RESUMES}") from error

    def _success(self, index: int, row: Row, tasks: list[Task], results: list[Result]) -> Outcome:
        try:
            with failures_named(DecodingError, "The row's records could not be made"):
                records = self._inputs.records(index, row, tasks, results)
        except PdecodeError as error:
            return self._failure(index, row, error)
        return Outcome(index, records, sum(len(result.tokens) for result in results))

    def _failure(self, index: int, row: Row, cause: Exception) -> Outcome:
        return Outcome(index, [self._inputs.failure(index, row, cause)], cause=f"Line {row.line}: {cause}")


def _in_order(indices: list[int], outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
    held: dict[int, Outcome] = {}
    for index in indices:
        while index not in held:
            outcome = next(outcomes)
            held[outcome.row] = outcome
        yield held.pop(index)
    yield from outcomes  # there are none, but the samples of a row that failed may still have to end
