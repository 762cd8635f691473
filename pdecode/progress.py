"""Progress bars. They go to standard error, and only to a terminal or a notebook."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")


def progress_bar(enabled: bool = True) -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (enabled and (console.is_terminal or console.is_jupyter)),
    )


def track(items: Sequence[T], description: str) -> Iterator[T]:
    with progress_bar() as bar:
        steps: Iterable[T] = bar.track(items, description=description)
        yield from steps
