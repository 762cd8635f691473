"""Tries an accelerator's kernel against its reference, before the automatic choice first relies on it."""

import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from pdecode.progress import working

_faults: dict[tuple[str, str], str | None] = {}
_lock = threading.Lock()


class SelfTest(NamedTuple):
    """A comparison of a kernel with its reference, which runs once in a process for each back end and title."""

    title: str  # It names the operation, and the sizes that shape its kernels.
    results: Callable[[str], Iterable[tuple[Any, Any]]]  # It gives a named kernel's and the reference's, on samples.
    tolerance: float

    def passed_by(self, kernel: str) -> bool:
        with _lock:
            if (kernel, self.title) not in _faults:
                # The caller is tracing, perhaps under a mesh. Another thread knows of neither.
                with working(f"Checking the {kernel} kernel for {self.title}"), ThreadPoolExecutor(1) as thread:
                    _faults[kernel, self.title] = fault = thread.submit(self._fault, kernel).result()
                if fault:
                    message = f"The {kernel} kernel for {self.title} failed its check here, so plain JAX runs: {fault}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
            return _faults[kernel, self.title] is None

    def _fault(self, kernel: str) -> str | None:
        try:
            with jax.default_device(jax.local_devices()[0]):
                pairs = [[np.float32(x) for x in jax.device_get(pair)] for pair in self.results(kernel)]
        except Exception as error:  # Any of the compilers and drivers below may raise anything.
            return f"{type(error).__name__}: {str(error)[:300]}"
        worst = np.max([np.max(np.abs(ours - theirs) / (1 + np.abs(theirs))) for ours, theirs in pairs])
        return None if worst <= self.tolerance else f"it is {worst:.2g} away from the reference."
