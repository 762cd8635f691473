"""An output folder or URL: a manifest and immutable parts, which any number of hosts add to.

A row that failed or is incomplete is an object of its own, so that a retry can remove it without rewriting a part.
Loaders of data sets pass over a folder whose name starts with underscores, so the notes lie in one. Hugging Face's
takes only the files that name a split, if any do, so parts name one: it cannot join them with error records, whose
fields differ.

In an ordered job, each object holds consecutive rows and is named after the first, so the names give the order.
"""

import io
import itertools
import json
import re
import threading
import time
from collections.abc import Container, Iterator, Sequence
from typing import Any

from pdecode.batch import lease
from pdecode.batch.sink import NOTES, RESUMES, Record, decode, encode, failed, incomplete, parse, row_of
from pdecode.errors import DataError
from pdecode.filesystem import Bucket

PART_SECONDS = 10.0  # the most finished work that a lost host takes with it
_PART_RECORDS = 2048
_SPLIT = ".train"
_RECORDS = re.compile(r"(?:error-\d+|part-.+|row-\d+\.(?:error|train))\.(?:jsonl|parquet)")


class PartsSink:
    def __init__(self, location: str, host: int = 0, hosts: int = 1) -> None:
        self._store, self._host, self._hosts = Bucket(location, DataError, RESUMES), host, hosts
        self._lease = lease.Lease(self._store, host, hosts)
        self._records: list[Record] = []
        self._ordered = False
        self._table: Any = None
        self._places: dict[int, str] = {}  # the object of each row that a retry may drop, as `records` found them
        self._parts, self._split, self._flushed = 0, _SPLIT, time.monotonic()
        self._busy, self._closing = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._failure: Exception | None = None

    def owns(self, url: str) -> bool:
        name = self._store.name_of(url) or ""
        return bool(_RECORDS.fullmatch(name)) or name.startswith((".", f"{NOTES}/", "leases/", "manifest.json"))

    def __enter__(self) -> "PartsSink":
        names = self._store.names()
        if set(names) - {NOTES, "leases"} and self.read_note("manifest") is None:
            raise DataError(f"{self._store.location} is not empty and has no manifest, so it is not a job to resume.")
        unnamed = any(name.startswith("part-") and _SPLIT not in name for name in names)
        self._split = "" if unnamed else _SPLIT  # format version 1's parts name none, and must not be left out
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
        if self._records:
            self._lease.renew()
            # A write that failed may have landed all the same. The retry has the same name, so no row is doubled.
            name = f"part-{self._host:04}-{self._lease.token}-{self._parts:06}"
            self._put((f"row-{row_of(self._records[0]):012}" if self._ordered else name) + self._split, self._records)
            self._records, self._parts = [], self._parts + 1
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
        names = list(filter(_RECORDS.fullmatch, self._store.names()))
        for name, following in itertools.pairwise([*names, ""]):
            # In order, an object ends where the next begins. It holds more only if `_rewrite` was interrupted.
            end = int(following[4:16]) if name.startswith("row-") and following.startswith("row-") else None
            for record in self._read(name):
                if failed(record) or incomplete(record):
                    self._places[row_of(record)] = name
                if end is None or row_of(record) < end:
                    yield record

    def _read(self, name: str) -> Iterator[Record]:
        content, place = self._store.get(name), f"{self._store.location}/{name}"
        if content and name.endswith(".parquet"):
            from pdecode.batch import tables

            return tables.read(io.BytesIO(content), place)
        return decode(io.BytesIO(content or b""), place)

    def begin(self, ordered: bool, table: Any) -> None:
        """Format version 1 wrote JSONL whatever the folder was called, and such a job goes on so."""
        lines = table and any(name.endswith(".jsonl") for name in self._store.names())
        self._ordered, self._table = ordered, None if lines else table

    def drop(self, rows: Container[int]) -> None:
        for name in sorted({name for row, name in self._places.items() if row in rows}):
            if staying := [record for record in self._read(name) if row_of(record) not in rows]:
                self._rewrite(name, staying)
            else:
                self._store.remove(name)

    def _rewrite(self, name: str, staying: list[Record]) -> None:
        """Takes rows out of a part of format version 1 or 2, in which incomplete rows stood among the others."""
        if self._hosts > 1:  # two could rewrite the same part
            raise DataError(f"An earlier version wrote {self._store.location}. Retry its incomplete rows on one host.")
        objects = {name.rpartition(".")[0]: staying}
        if self._ordered:  # each run of consecutive rows gets the name of its first
            objects, last = {}, -2
            for record in staying:
                if row_of(record) > last + 1:
                    run = objects[f"row-{row_of(record):012}{_SPLIT}"] = list[Record]()
                run.append(record)
                last = row_of(record)
        for stem, records in reversed(objects.items()):
            self._put(stem, records)
        if name.rpartition(".")[0] not in objects:
            self._store.remove(name)

    def write(self, records: Sequence[Record]) -> None:
        row = row_of(records[0])
        with self._busy:
            if self._failure is not None:
                raise self._failure
            if failed(records[0]):
                self._put(f"row-{row:012}.error" if self._ordered else f"error-{row:012}", records)
                return
            if any(map(incomplete, records)):
                self._put((f"row-{row:012}" if self._ordered else f"part-incomplete-{row:012}") + self._split, records)
                return
            if self._ordered and self._records and row != row_of(self._records[-1]) + 1:
                self._flush()
            self._records += records
            if len(self._records) >= _PART_RECORDS:
                self._flush()

    def finish(self) -> None:
        """Its parts are final as they are written."""

    def _put(self, name: str, records: Sequence[Record]) -> None:
        if self._table is None:
            self._store.put(f"{name}.jsonl", b"".join(map(encode, records)))
        else:
            self._table.write(decode(map(encode, records), name), content := io.BytesIO())
            self._store.put(f"{name}.parquet", content.getvalue())
