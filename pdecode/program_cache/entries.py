"""Stores and loads compiled programs, and loads those that a model used last time before they are asked for."""

import contextlib
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from pdecode.background import in_background
from pdecode.devices import tuning
from pdecode.program_cache import store
from pdecode.program_cache.keys import UnknownCodeError, key_of

_MOST_AHEAD = 16


class Compiled(NamedTuple):
    run: Any  # It takes and returns leaves.
    structure: PyTreeDef  # of the results


def write(key: str, value: Any) -> None:
    """Stores what tracing has led to, with the timings that it may have looked at."""
    store.write(key, (tuning.consulted(), value))


def read(key: str) -> Any:
    """Returns what `write` stored, unless those timings have changed since."""
    timings, value = store.read(key) or ({}, None)
    return value if all(tuning.timings(title, None) == own for title, own in timings.items()) else None


def compile_and_save(key: str, lowered: jax.stages.Lowered, structure: PyTreeDef) -> Compiled:
    """Leaves out what came from JAX's own cache. XLA would store that without its machine code, and say nothing."""
    hits: set[int] = set()

    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            hits.add(threading.get_ident())

    jax.monitoring.register_event_listener(listen)
    try:
        compiled = Compiled(lowered.compile(), structure)
    finally:
        jax.monitoring.unregister_event_listener(listen)
    if threading.get_ident() not in hits:
        save(key, compiled)
    return compiled


def save(key: str, compiled: Compiled) -> None:
    with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):  # Not all can be stored.
        devices = compiled.run.runtime_executable().local_devices()
        write(key, (serialize_executable.serialize(compiled.run), devices, compiled.structure))


def load(key: str) -> Compiled | None:
    if (stored := read(key)) is None:
        return None
    (code, inputs, outputs), devices, structure = stored
    with contextlib.suppress(Exception):  # Whatever keeps the runtime from taking it, it can be compiled again.
        run = serialize_executable.deserialize_and_load(code, inputs, outputs, devices[0].client, devices)
        return Compiled(run, structure)
    return None


class Ahead:
    """The first programs that were used after a model was loaded. They are likely to be the next process's too."""

    def __init__(self) -> None:
        self._lock, self._list_key = threading.Lock(), ""
        self._used: list[str] = []
        self._loading: dict[str, Future[Compiled | None]] = {}

    def start(self, model: Any) -> None:
        """Has another thread load them. The `model` may be abstract."""
        if jax.process_count() > 1 or not store.size_limit():
            return
        with contextlib.suppress(UnknownCodeError), self._lock:
            shapes = [(x.shape, x.dtype) for x in jax.tree.leaves(model)]
            key = key_of(("ahead", jax.tree.structure(model), shapes), jax.local_devices()[:1])
            if key != self._list_key:
                self._list_key, self._used = key, []
                self._loading = {own: Future() for own in store.read(key) or ()}
                in_background(self._load_all, dict(self._loading))

    def take(self, key: str) -> Compiled | None:
        """Returns the program if it is stored, and notes that it was used."""
        with self._lock:
            loading = self._loading.pop(key, None)
            if self._list_key and key not in self._used and len(self._used) < _MOST_AHEAD:
                self._used.append(key)
                if loading is None:
                    store.write(self._list_key, self._used)
        return load(key) if loading is None or loading.cancel() else loading.result()

    @staticmethod
    def _load_all(loading: dict[str, Future[Compiled | None]]) -> None:
        for key, future in loading.items():
            if future.set_running_or_notify_cancel():
                future.set_result(load(key))


ahead = Ahead()
