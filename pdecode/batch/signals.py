"""Turns SIGTERM into an orderly exit, so that what has finished is flushed first."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Termination:
    def __init__(self) -> None:
        self._writing = self._asked = False

    def _handle(self, *_: Any) -> None:
        first, self._asked = not self._asked, True
        if first and not self._writing:
            raise SystemExit(128 + signal.SIGTERM)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """The exit waits until the body is done."""
        self._writing = True
        try:
            yield
        finally:
            self._writing = False
        if self._asked:
            raise SystemExit(128 + signal.SIGTERM)
