"""An output folder or URL: a manifest and immutable parts, which any number of hosts add to.

An error record is an object of its own, so that a retry can remove it without rewriting a part. Loaders of data sets
pass over a folder whose name starts with underscores, so the notes lie in one. Hugging Face's takes only the files that
name a split, if any do, so parts name one: it cannot join them with error records, whose fields differ.
"""

import io
import json
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

from pdecode.batch import lease
from pdecode.batch.sink import Record, decode, encode, failed, parse
from pdecode.batch.store import NOTES, Store
from pdecode.errors import DataError

PART_SECONDS = 10.0  # the most finished work that a lost host takes with it
_PART_RECORDS = 2048
_SPLIT = ".train.jsonl"
_RECORDS = re.compile(r"part-.+\.jsonl|error-(\d+)\.jsonl")


class PartsSink:
    def __init__(self, location: str, host: int = 0, hosts: int = 1) -> None:
        self._store, self._host = Store(location), host
        self._lease = lease.Lease(self._store, host, hosts)
        self._lines: list[bytes] = []
        self._parts, self._suffix, self._flushed = 0, _SPLIT, time.monotonic()
        self._busy, self._closing = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._failure: Exception | None = None

    def __enter__(self) -> "PartsSink":
        names = self._store.names()
        if set(names) - {NOTES, "leases"} and self.read_note("manifest") is None:
            raise DataError(f"{self._store.location} is not empty and has no manifest, so it is not a job to resume.")
        unnamed = any(name.startswith("part-") and not name.endswith(_SPLIT) for name in names)
        self._suffix = ".jsonl" if unnamed else _SPLIT  # format version 1's parts name none, and must not be left out
        self._lease.acquire()
        self._keeper.start()
        return self

    def __exit__(self, *details: Any) -> None:
        self._closing.set()
        self._keeper.join()
        try:
            self._flush()
        finally:
            self._lease.release()

    def _keep(self) -> None:
        """Runs beside decoding, which may sit in one call for a long time."""
        try:
            while not self._closing.wait(lease.BEAT_SECONDS):
                with self._busy:
                    self._lease.renew()
                    if time.monotonic() - self._flushed >= PART_SECONDS:
                        self._flush()
        except Exception as error:  # handed to the main thread, which stops the job
            self._failure = error

    def _flush(self) -> None:
        if self._lines:
            self._lease.renew()
            # A write that failed may have landed all the same. The retry has the same name, so no row is doubled.
            name = f"part-{self._host:04}-{self._lease.token}-{self._parts:06}{self._suffix}"
            self._store.put(name, b"".join(self._lines))
            self._lines, self._parts = [], self._parts + 1
        self._flushed = time.monotonic()

    def read_note(self, name: str) -> Any:
        # Format version 1 kept notes among the parts. In this order, one that another host is moving is still found.
        found = [(path, self._store.get(path)) for path in (f"{name}.json", f"{NOTES}/{name}.json")]
        return next((parse(x, f"{self._store.location}/{path}") for path, x in reversed(found) if x is not None), None)

    def write_note(self, name: str, content: Any) -> None:
        if content is None:
            self._store.remove(f"{NOTES}/{name}.json")
        else:
            self._store.put(f"{NOTES}/{name}.json", json.dumps(content, indent=2).encode())
        self._store.remove(f"{name}.json")

    def records(self) -> Iterator[Record]:
        for name in filter(_RECORDS.fullmatch, self._store.names()):
            yield from decode(io.BytesIO(self._store.get(name) or b""), f"{self._store.location}/{name}")

    def drop_errors(self, rows: range) -> None:
        for match in map(_RECORDS.fullmatch, self._store.names()):
            if match and match[1] and int(match[1]) in rows:
                self._store.remove(match[0])

    def write(self, record: Record) -> None:
        with self._busy:
            if self._failure is not None:
                raise self._failure
            if failed(record):
                self._store.put(f"error-{record['row']:012}.jsonl", encode(record))
                return
            self._lines.append(encode(record))
            if len(self._lines) >= _PART_RECORDS:
                self._flush()
