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
PATIENCE_SECONDS = 1.0  # before a log is told what a first call waits for

_open = threading.local()
_said: set[str] = set()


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
        disable=getattr(_open, "quiet", False) or not _shows_bars(console),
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
    with progress_bar() as bar, waiting(description):
        bar.add_task(description, total=None)
        yield not bar.disable


@contextlib.contextmanager
def waiting(description: str) -> Iterator[None]:
    """Where no bar can be shown, says in a line what takes so long. Each is said once in a process."""

    def announce() -> None:
        if description not in _said:
            _said.add(description)
            say(f"pdecode: {description}. The result is kept for later runs.")

    timer = threading.Timer(PATIENCE_SECONDS, announce)
    if description not in _said and not _shows_bars(Console(stderr=True)):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Shows no bars for this thread's work, since another may be printing an answer."""
    _open.quiet = True
    try:
        yield
    finally:
        _open.quiet = False


def _shows_bars(console: Console) -> bool:
    return console.is_terminal or console.is_jupyter
