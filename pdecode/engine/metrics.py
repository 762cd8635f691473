"""What an engine counts. `Engine.metrics` says what each number means."""

import threading
from collections import Counter
from dataclasses import dataclass

from pdecode.errors import QueueFullError
from pdecode.text.results import Event, Piece, Result


@dataclass
class Counters:
    """The thread that drives the core writes these, and any other may read them."""

    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    steps: int = 0
    passes: int = 0
    preemptions: int = 0
    waited_seconds: float = 0.0


class Admissions:
    """Counts an engine's requests as they come and go, and refuses those for which its queue has no room."""

    def __init__(self, rows: int, max_waiting: int | None) -> None:
        self._rows, self._max_waiting, self._lock = rows, max_waiting, threading.RLock()
        self.open, self.outcomes = 0, Counter(finished=0, cancelled=0, failed=0, refused=0)

    def check(self, count: int) -> None:
        """Refuses so many requests if there is no room for all of them now."""
        with self._lock:
            if self._max_waiting is not None and self.open + count > self._rows + self._max_waiting:
                self.outcomes["refused"] += count
                raise QueueFullError(
                    f"The engine has {self.open} requests, and no room for {count} more: it runs {self._rows} at a "
                    f"time, and has max_waiting={self._max_waiting}. Try again later."
                )

    def admit(self, count: int) -> None:
        with self._lock:
            self.check(count)
            self.open += count

    def note(self, event: Event) -> None:
        """Takes in what a request is about to be told."""
        if not isinstance(event, Piece):
            ended = "cancelled" if isinstance(event, Result) and event.finish_reason == "cancelled" else "finished"
            with self._lock:
                self.open -= 1
                self.outcomes[ended if isinstance(event, Result) else "failed"] += 1
