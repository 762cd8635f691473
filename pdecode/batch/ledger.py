"""What a job's output holds for each row of its input."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pdecode.batch.sink import Record, Sink, failed, incomplete, row_of

# A row that has its records is marked by how many of them are incomplete.
PENDING, FAILED, TORN = -1, -2, -3


def rows_in(sink: Sink, manifest: dict[str, Any]) -> Iterator[tuple[list[Record], bool]]:
    """Yields each row's records, and whether they are all there: a kill may come between the samples of one."""
    counted = manifest["settings"].get("column of samples")
    for _, own in itertools.groupby(sink.records(), row_of):
        records = list(own)
        yield records, not counted or len(records) >= records[0].get("samples", 1)


class Ledger:
    def __init__(self, size: int) -> None:
        self.marks = np.full(size, PENDING, np.int16)

    def read(self, sink: Sink, manifest: dict[str, Any]) -> None:
        """Marks the rows that earlier runs have written."""
        for records, whole in rows_in(sink, manifest):
            if (row := row_of(records[0])) in range(len(self.marks)):  # otherwise it is another input's
                self.marks[row] = FAILED if failed(records[0]) else sum(map(incomplete, records)) if whole else TORN

    def rows(self, mark: int) -> set[int]:
        return set(np.flatnonzero(self.marks == mark).tolist())

    def incomplete_rows(self) -> set[int]:
        return set(np.flatnonzero(self.marks > 0).tolist())

    def counts(self, share: range) -> dict[str, int]:
        """Returns the fields of a summary that earlier runs decide, for a host's share of the rows."""
        marks = self.marks[share.start : share.stop : share.step]
        resumed, failed = int((marks != PENDING).sum()), int((marks == FAILED).sum())
        return {"resumed": resumed, "failed": failed, "incomplete": int(marks[marks > 0].sum())}
