"""A local file: JSONL that grows as rows finish, or Parquet. Its notes and its lock lie beside it."""

import contextlib
import json
import os
import re
import time
from array import array
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from pdecode.batch.sink import Record, decode, encode, parse, row_of
from pdecode.errors import DataError
from pdecode.filesystem import replacing

_SYNC_SECONDS = 5
_NOTES = "manifest", "rows", "columns", "journal-0"


class FileSink:
    def __init__(self, path: str) -> None:
        self._path = self._log = Path(path).expanduser()
        self._ordered = False
        self._file: Any = None
        self._synced = time.monotonic()
        self._held = contextlib.ExitStack()

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(f"{self._path.name}.{suffix}")

    @property
    def _existing(self) -> list[Path]:
        return [path for path in (self._path, self._log) if path.exists()]

    def owns(self, url: str) -> bool:
        if not url.startswith("file://"):
            return False
        path, own = Path(url.removeprefix("file://")), [self._path, self._log, self._beside("lock")]
        own += [self._beside(f"{note}.json") for note in _NOTES]
        name = re.sub(r"^\.(.+)\.\d+\.partial$", r"\1", path.name)  # as `replacing` names a file while it writes it
        return path.with_name(name).resolve() in [file.resolve() for file in own]

    def __enter__(self) -> "FileSink":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(filelock.FileLock(self._beside("lock"), timeout=0))  # the system frees it if we die
            except filelock.Timeout:
                raise DataError(f"Another job is writing to {self._path}.") from None
            if not self._existing:
                for note in _NOTES:  # the records were removed, so this is a new job
                    self.write_note(note, None)
            if not any(path.stat().st_size for path in self._existing):
                self._log.touch()
            elif not self._beside("manifest.json").exists():
                raise DataError(
                    f"{self._path} exists and has no manifest, so it is not a job to resume. Choose another."
                )
            self._held = held.pop_all()
        return self

    def __exit__(self, *details: Any) -> None:
        with self._held:
            if self._file is not None:
                os.fsync(self._file.fileno())

    def read_note(self, name: str) -> Any:
        path = self._beside(f"{name}.json")
        return parse(path.read_bytes(), str(path)) if path.exists() and self._existing else None

    def write_note(self, name: str, content: Any) -> None:
        if content is None:
            self._beside(f"{name}.json").unlink(missing_ok=True)
        else:
            with replacing(self._beside(f"{name}.json")) as partial, partial.open("wb") as file:
                file.write(json.dumps(content, indent=2).encode())

    def records(self) -> Iterator[Record]:
        with self._log.open("rb") as file:
            yield from decode(file, str(self._log))

    def begin(self, ordered: bool, table: Any) -> None:
        self._ordered = ordered

    def drop(self, rows: Container[int]) -> None:
        with replacing(self._log) as partial, partial.open("wb") as file:
            file.writelines(encode(record) for record in self.records() if row_of(record) not in rows)

    def write(self, records: Sequence[Record]) -> None:
        if self._file is None:
            with self._log.open("rb") as file:
                whole = sum(len(line) for line in file if line.endswith(b"\n"))
            os.truncate(self._log, whole)
            self._file = self._held.enter_context(self._log.open("ab", buffering=0))
        lines = b"".join(map(encode, records))
        while lines:
            lines = lines[self._file.write(lines) :]
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def finish(self) -> None:
        """Rows that were retried, or decoded alone at the end, go to their places. Only their offsets are held."""
        if not self._ordered:
            return
        rows, starts, end = array("q"), array("q"), 0
        with self._log.open("rb") as file:
            for line in file:
                for record in decode([line], str(self._log)):
                    rows.append(row_of(record))
                    starts.append(end)
                end += len(line)
            if (np.diff(rows) < 0).any():
                with replacing(self._log) as partial, partial.open("wb") as ordered:
                    for index in np.argsort(rows, kind="stable"):
                        file.seek(starts[index])
                        ordered.write(file.readline())


class ParquetSink(FileSink):
    """Parquet cannot grow. So rows go to a JSONL file beside it, which becomes the Parquet file when the job ends."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._log = self._beside("unfinished.jsonl")

    def records(self) -> Iterator[Record]:
        from pdecode.batch import tables

        return super().records() if self._log.exists() else tables.read(self._path, str(self._path))

    def begin(self, ordered: bool, table: Any) -> None:
        self._ordered, self._table = ordered, table

    def write(self, records: Sequence[Record]) -> None:
        if not self._log.exists():
            self.drop(())
        super().write(records)

    def finish(self) -> None:
        if self._log.exists():
            super().finish()
            with replacing(self._path) as partial, partial.open("wb") as file:
                self._table.write(self.records(), file)
            self._log.unlink()
