"""A local JSONL file that grows as rows finish. Its notes and its lock lie beside it."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from pdecode.batch.sink import Record, decode, encode, failed, parse
from pdecode.errors import DataError

_SYNC_SECONDS = 5


class FileSink:
    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        self._file: Any = None
        self._synced = time.monotonic()
        self._held = contextlib.ExitStack()

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(f"{self._path.name}.{suffix}")

    def __enter__(self) -> "FileSink":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(filelock.FileLock(self._beside("lock"), timeout=0))  # the system frees it if we die
            except filelock.Timeout:
                raise DataError(f"Another job is writing to {self._path}.") from None
            if not self._path.exists():
                for note in ("manifest", "rows", "journal-0"):  # the records were removed, so this is a new job
                    self.write_note(note, None)
            elif self._path.stat().st_size and not self._beside("manifest.json").exists():
                raise DataError(
                    f"{self._path} exists and has no manifest, so it is not a job to resume. Choose another."
                )
            self._path.touch()
            self._held = held.pop_all()
        return self

    def __exit__(self, *details: Any) -> None:
        with self._held:
            if self._file is not None:
                os.fsync(self._file.fileno())

    def read_note(self, name: str) -> Any:
        path = self._beside(f"{name}.json")
        return parse(path.read_bytes(), str(path)) if path.exists() and self._path.exists() else None

    def write_note(self, name: str, content: Any) -> None:
        if content is None:
            self._beside(f"{name}.json").unlink(missing_ok=True)
        else:
            replace(self._beside(f"{name}.json"), [json.dumps(content, indent=2).encode()])

    def records(self) -> Iterator[Record]:
        with self._path.open("rb") as file:
            yield from decode(file, str(self._path))

    def drop_errors(self, rows: range) -> None:
        replace(self._path, (encode(r) for r in self.records() if not (failed(r) and r["row"] in rows)))

    def write(self, record: Record) -> None:
        if self._file is None:
            with self._path.open("rb") as file:
                whole = sum(len(line) for line in file if line.endswith(b"\n"))
            os.truncate(self._path, whole)
            self._file = self._held.enter_context(self._path.open("ab", buffering=0))
        line = encode(record)
        while line:
            line = line[self._file.write(line) :]
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()


def replace(path: Path, content: Iterable[bytes]) -> None:
    """Writes a local file whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
