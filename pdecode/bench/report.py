"""Runs the report's cases in another process, so that a kernel which crashes or hangs costs only its own case.

This process never starts JAX's back end, since a TPU serves one process at a time.
"""

import contextlib
import json
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from pdecode.bench.cases import Figures, Rig
from pdecode.errors import SettingError, failures_named
from pdecode.filesystem import replacing

SECONDS = 460.0  # for all cases, which leaves room to start and to end within eight minutes
_MOST_OF_THE_REST = 0.5  # A case may take this share of the time that is left, so that one which hangs leaves some.
_LEAST_SECONDS, _SECONDS_TO_END = 20.0, 3.0

Case = Callable[[Rig], Figures]


def write_report(path: Path, cases: Mapping[str, Case], size: str, seconds: float = SECONDS) -> Iterator[Figures]:
    """Yields each case's figures, or its `error`. The file is whole after each, and so outlasts an interruption."""
    deadline, done, worker = time.monotonic() + seconds, list[Figures](), None
    _write(path, done)
    try:
        for name, case in cases.items():
            start, left = time.monotonic(), deadline - time.monotonic()
            limit = left if name == [*cases][-1] else min(max(_MOST_OF_THE_REST * left, _LEAST_SECONDS), left)
            if left <= 0:
                figures: Figures = {"error": "The time ran out. Tuning is kept, so a second run gets further."}
            else:
                worker = worker or _Worker(size)
                figures = worker.run(case, limit)
            if worker and "error" in figures:  # The failure may have left the device unusable.
                worker.end()
                worker = None
            done.append({"case": name, **figures, "case_seconds": time.monotonic() - start})
            _write(path, done)
            yield done[-1]
    finally:
        if worker:
            worker.end()


def _write(path: Path, cases: list[Figures]) -> None:
    with failures_named(SettingError, f"The report cannot be written to {path}"), replacing(path) as partial:
        partial.write_text(json.dumps({"cases": cases}, indent=2))


class _Worker:
    def __init__(self, size: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, size))
        self._process.start()
        theirs.close()

    def run(self, case: Case, seconds: float) -> Figures:
        try:
            self._pipe.send(case)
            return self._pipe.recv() if self._pipe.poll(seconds) else {"error": f"It took more than {seconds:.0f} s."}
        except (EOFError, OSError):
            self._process.join(_SECONDS_TO_END)
            return {"error": f"Its process ended with the code {self._process.exitcode}."}

    def end(self) -> None:
        self._pipe.close()
        self._process.join(_SECONDS_TO_END)
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, size: str) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room on the card too.
    rig = Rig(size)
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # The other process has finished.
        while True:
            pipe.send(_figures_of(pipe.recv(), rig))


def _figures_of(case: Case, rig: Rig) -> Figures:
    with warnings.catch_warnings(record=True) as said:
        try:
            figures = case(rig)
        except Exception as error:  # Any of the compilers and drivers below may raise anything.
            figures = {"error": f"{type(error).__name__}: {str(error)[:1000]}"}
    return figures | {"warnings": [str(x.message) for x in said if x.category is RuntimeWarning]}
