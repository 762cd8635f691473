"""Progress, on standard error: as bars in a terminal or a notebook, and for long work as lines in a log."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

LOG_SECONDS = 10.0, 60.0  # before the first line in a log, and the most between two; the wait doubles

_open = threading.local()


@contextlib.contextmanager
def progress_bar() -> Iterator[progress.Progress]:
    """Within another, it is that one, and its own tasks go when it ends."""
    if (bar := getattr(_open, "bar", None)) is not None:
        before = set(bar.task_ids)
        try:
            yield bar
        finally:
            for task in set(bar.task_ids) - before:
                bar.remove_task(task)
        return
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    _open.bar = bar
    try:
        with bar:
            yield bar
    finally:
        _open.bar = None


@contextlib.contextmanager
def logged_progress_bar() -> Iterator[progress.Progress]:
    """Shows a bar for work that may take hours. Where it cannot be shown, its first task gets a line now and then."""

    def log() -> None:
        wait, longest = LOG_SECONDS
        while not ended.wait(wait):
            wait = min(2 * wait, longest)
            for task in bar.tasks[:1]:
                elapsed = timedelta(seconds=int(task.elapsed or 0))
                say(f"{task.description}: {task.completed:.0f} of {task.total:.0f} after {elapsed}.")

    with progress_bar() as bar:
        ended, logger = threading.Event(), threading.Thread(target=log, daemon=True)
        if bar.disable:
            logger.start()
        try:
            yield bar
        finally:
            ended.set()


def say(line: str) -> None:
    """Writes a line to standard error. A log that cannot be written does not stop the work."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    with progress_bar() as bar:
        steps: Iterable[T] = bar.track(items, description=description)
        yield from steps


@contextlib.contextmanager
def working(description: str) -> Iterator[bool]:
    """Shows a bar for work of unknown length, and yields whether anybody sees it."""
    with progress_bar() as bar:
        bar.add_task(description, total=None)
        yield not bar.disable
