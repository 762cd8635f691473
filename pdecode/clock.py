"""Times device work apart from the compilation that it may trigger."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from pdecode.paths import cache_folder


@dataclass
class Lap:
    working: float = 0.0
    compiling: float = 0.0


@contextlib.contextmanager
def timed() -> Iterator[Lap]:
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    lap, start = Lap(), time.perf_counter()
    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield lap
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
        covered = 0.0
        for begin, end in sorted(spans):  # traces nest, so the spans overlap
            lap.compiling += max(end - max(begin, covered), 0)
            covered = max(covered, end)
        lap.working = max(time.perf_counter() - start - lap.compiling, 0)


def enable_compilation_cache() -> None:
    """Keeps compiled programs on disk between runs, unless JAX's cache is already set up."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
