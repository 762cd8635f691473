"""An output folder or URL: a manifest and immutable parts, which any number of hosts add to.

An error record is an object of its own, so that a retry can remove it without rewriting a part.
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
from pdecode.batch.store import Store
from pdecode.errors import DataError

PART_SECONDS = 10.0  # the most finished work that a lost host takes with it
_PART_RECORDS = 2048
_RECORDS = re.compile(r"part-.+\.jsonl|error-(\d+)\.jsonl")


class PartsSink:
    def __init__(self, location: str, host: int = 0, hosts: int = 1) -> None:
        self._store, self._host = Store(location), host
        self._lease = lease.Lease(self._store, host, hosts)
        self._lines: list[bytes] = []
        self._parts, self._flushed = 0, time.monotonic()
        self._busy, self._closing = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._failure: Exception | None = None

    def __enter__(self) -> "PartsSink":
        names = self._store.names()
        if "manifest.json" not in names and set(names) - {"leases"}:
            raise DataError(f"{self._store.location} is not empty and has no manifest, so it is not a job to resume.")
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
            self._store.put(f"part-{self._host:04}-{self._lease.token}-{self._parts:06}.jsonl", b"".join(self._lines))
            self._lines, self._parts = [], self._parts + 1
        self._flushed = time.monotonic()

    def read_note(self, name: str) -> Any:
        content = self._store.get(f"{name}.json")
        return None if content is None else parse(content, f"{self._store.location}/{name}.json")

    def write_note(self, name: str, content: Any) -> None:
        if content is None:
            self._store.remove(f"{name}.json")
        else:
            self._store.put(f"{name}.json", json.dumps(content, indent=2).encode())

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
