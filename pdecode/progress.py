"""Progress bars. They go to standard error, and only to a terminal or a notebook."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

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


def track(items: Sequence[T], description: str) -> Iterator[T]:
    with progress_bar() as bar:
        steps: Iterable[T] = bar.track(items, description=description)
        yield from steps


@contextlib.contextmanager
def working(description: str) -> Iterator[bool]:
    """For work of unknown length. Gives whether anybody sees it."""
    with progress_bar() as bar:
        bar.add_task(description, total=None)
        yield not bar.disable
