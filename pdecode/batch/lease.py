"""Keeps two jobs off one output where there are no locks.

Each host writes a lease and keeps changing it. A newcomer writes its own, then watches those that clash with it: one
that changes is alive; one that does not is removed, and its owner, should it wake, finds that and stops. No clocks
are compared.
"""

import json
import re
import secrets
import time

from pdecode.batch.sink import NOTES
from pdecode.errors import DataError
from pdecode.filesystem import Bucket

BEAT_SECONDS = 2.0
_PATIENCE = 5  # beats
_FOLDERS = (f"{NOTES}/leases", "leases")  # the second is format version 1's


class Lease:
    def __init__(self, store: Bucket, host: int, hosts: int) -> None:
        self._store, self._host, self._hosts, self._beats = store, host, hosts, 0
        self.token = secrets.token_hex(6)
        self._name = f"{_FOLDERS[0]}/{host}-{hosts}-{self.token}.json"

    def _clashes(self, name: str) -> bool:
        if not (parts := re.fullmatch(r"(\d+)-(\d+)-(\w+)\.json", name)):
            return False
        host, hosts, token = parts.groups()
        return token != self.token and (int(hosts) != self._hosts or int(host) == self._host)

    def acquire(self) -> None:
        store = self._store
        store.put(self._name, b"0")
        clashing = [f"{folder}/{name}" for folder in _FOLDERS for name in store.names(folder) if self._clashes(name)]
        others = {name: store.get(name) for name in clashing}
        for _ in range(_PATIENCE if others else 0):
            time.sleep(BEAT_SECONDS)
            self.renew()
            if any(store.get(name) not in (seen, None) for name, seen in others.items()):
                self.release()
                raise DataError(f"Another job is writing to {store.location}.")
        for name in others:
            store.remove(name)

    def renew(self) -> None:
        if self._store.get(self._name) is None:
            raise DataError(f"Another job has taken over {self._store.location}, after this one seemed lost.")
        self._beats += 1
        self._store.put(self._name, json.dumps(self._beats).encode())

    def release(self) -> None:
        self._store.remove(self._name)
