"""Times device work apart from the compilation that it may trigger."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from pdecode.background import is_background
from pdecode.disk_cache import cache_folder, private_folder
from pdecode.progress import working

_PREPARING = "/pdecode/preparing"
_COMPILING = "/jax/core/compile/", _PREPARING


@dataclass
class Lap:
    working: float = 0.0
    compiling: float = 0.0
    announced: bool = False  # whether somebody has been shown that it compiles


@contextlib.contextmanager
def timed(announces: bool = False) -> Iterator[Lap]:
    """Times the work inside it. If it `announces`, a progress bar shows from the first compilation on."""
    spans: list[tuple[float, float]] = []
    stack, thread = contextlib.ExitStack(), threading.get_ident()

    def announce(event: str, *_: Any, **__: Any) -> None:
        nonlocal announces
        if announces and event.startswith(_COMPILING) and threading.get_ident() == thread:
            announces, lap.announced = False, stack.enter_context(working("Compiling"))

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith(_COMPILING) and not is_background():  # Whoever waits for that is `preparing`.
            spans.append((start_time, end_time))

    lap, start = Lap(), time.perf_counter()
    jax.monitoring.register_event_time_span_listener(listen)
    jax.monitoring.register_scalar_listener(announce)
    try:
        with stack:
            yield lap
    finally:
        jax.monitoring.unregister_scalar_listener(announce)
        jax.monitoring.unregister_event_time_span_listener(listen)
        covered = 0.0
        for begin, end in sorted(spans):  # traces nest, so the spans overlap
            lap.compiling += max(end - max(begin, covered), 0)
            covered = max(covered, end)
        lap.working = max(time.perf_counter() - start - lap.compiling, 0)


@contextlib.contextmanager
def preparing(announced: bool = True) -> Iterator[None]:
    """Counts the work inside it as compiling, since that work too is done only once."""
    start = time.time()
    if announced:
        jax.monitoring.record_scalar(_PREPARING, start)
    yield
    jax.monitoring.record_event_time_span(_PREPARING, start, time.time())


def enable_compilation_cache() -> None:
    """Turns on JAX's own cache of compiled programs, in pdecode's cache folder, unless it is already set up.

    pdecode keeps its programs without it. It serves those of your own `jax.jit`, and training.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # in a folder that cannot be written, JAX only warns
            private_folder("programs")
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
