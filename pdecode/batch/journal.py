"""Finds a row that kills the whole process, without blaming rows for a preemption.

A run notes that it has begun, and removes the note when it ends, also with an error. After two deaths in a row without
a new record, the next rows run one at a time, each noted. One that dies alone goes to the end, and fails on its third
such death.
"""

from pdecode.batch.sink import Sink

_DEATHS_BEFORE_CARE = 2
_DEATHS_ALONE = 3


class Journal:
    def __init__(self, sink: Sink, host: int, done: int) -> None:
        self._sink, self._name, self._done = sink, f"journal-{host}", done
        last = sink.read_note(self._name) or {}
        self._stalls = last["stalls"] + 1 if last.get("done") == done else 0
        self.suspects = {int(row): deaths for row, deaths in last.get("alone", {}).items()}

    @property
    def careful(self) -> bool:
        return self._stalls >= _DEATHS_BEFORE_CARE

    def hopeless(self, row: int) -> bool:
        return self.suspects.get(row, 0) >= _DEATHS_ALONE

    def note(self, alone: int | None = None) -> None:
        """Counts a death in advance, for the row that is about to run alone."""
        deaths = self.suspects if alone is None else {**self.suspects, alone: self.suspects.get(alone, 0) + 1}
        self._sink.write_note(self._name, {"done": self._done, "stalls": self._stalls, "alone": deaths})

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that ends with an error, such as a full disk, or on request, has not died."""
        if kind is None or issubclass(kind, Exception | SystemExit | KeyboardInterrupt):
            self._sink.write_note(self._name, None)
