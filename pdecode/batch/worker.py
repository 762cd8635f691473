"""Turns rows into records, a window at a time, so that memory does not grow with the input."""

import itertools
from collections.abc import Iterable, Iterator

import jax

from pdecode.api import Job, answer
from pdecode.batch.inputs import Inputs
from pdecode.batch.journal import Journal
from pdecode.batch.sink import RESUMES, Record
from pdecode.engine.core import Core
from pdecode.errors import DecodingError, PdecodeError
from pdecode.files import Row
from pdecode.options import Options
from pdecode.text.results import Result

_WINDOW_BATCHES = 32  # rows idle only while a window drains
_WINDOW_CHARACTERS = 50_000_000
_DEVICE_ERRORS = (MemoryError, jax.errors.JaxRuntimeError)
_LONGEST_STREAK = 8

Rows = Iterable[tuple[int, Row]]


class Worker:
    def __init__(self, core: Core, inputs: Inputs) -> None:
        self._core, self._inputs = core, inputs
        self._streak = 0  # of rows that the device failed on, one after another

    def windows(self, rows: Rows, journal: Journal | None) -> Iterator[Iterator[Record]]:
        """The records of each window. Rows that may have killed an earlier run are decoded alone."""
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
        while window := dict(_take(remaining, _WINDOW_BATCHES * size)):
            yield self._records(window)
        if journal:
            yield from self._alone(suspects, journal)

    def _alone(self, rows: Rows, journal: Journal) -> Iterator[Iterator[Record]]:
        for index, row in rows:
            if journal.hopeless(index):
                yield iter([self._error(index, row, "The job died each time that it ran this row.")])
                continue
            journal.note(alone=index)
            yield self._records({index: row})
            journal.note()

    def _records(self, window: dict[int, Row]) -> Iterator[Record]:
        jobs: list[Job] = []
        alone = len(window) == 1
        for index, row in list(window.items()):
            try:
                jobs.append((index, *self._inputs.job(index, row, self._core.options)))
            except PdecodeError as error:
                yield self._error(index, window.pop(index), error)
        try:
            for index, event in answer(self._core, jobs):
                if isinstance(event, Result):
                    self._streak = 0
                    yield {**self._inputs.heading(index, window.pop(index)), **event.to_dict()}
                else:
                    yield self._error(index, window.pop(index), event)
        except (PdecodeError, *_DEVICE_ERRORS) as error:  # such as running out of memory
            if alone:
                self._blame_the_row(error)
                yield from (self._error(index, row, error) for index, row in window.items())
                return
            rest = list(window.items())
            for half in (rest[: len(rest) // 2], rest[len(rest) // 2 :]):
                yield from self._records(dict(half))

    def _blame_the_row(self, error: Exception) -> None:
        """Stops the job instead, if the device fails on the simplest request too, or on row after row."""
        if isinstance(error, PdecodeError):
            return
        self._streak += 1
        try:
            list(answer(self._core, [(None, [0], Options(max_new_tokens=2, stop_tokens=(), seed=0))]))
        except _DEVICE_ERRORS:
            self._streak = _LONGEST_STREAK + 1
        if self._streak > _LONGEST_STREAK:
            cause = str(error).partition("\n")[0]
            raise DecodingError(f"The device keeps failing, so the job stops: {cause}. {RESUMES}") from error

    def _error(self, index: int, row: Row, cause: object) -> Record:
        outcome: Record = {"text": "", "tokens": [], "finish_reason": "error", "stats": None}
        where = {"error": f"Line {row.line}: {cause}", "file": row.file, "line": row.line}
        return {**self._inputs.heading(index, row), **outcome, **where}


def _take(rows: Iterator[tuple[int, Row]], count: int) -> Iterator[tuple[int, Row]]:
    size = 0
    for pair in itertools.islice(rows, count):
        yield pair
        if (size := size + len(str(pair[1].values))) > _WINDOW_CHARACTERS:
            return
