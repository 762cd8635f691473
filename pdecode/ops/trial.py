"""Tries an accelerator's kernels against plain JAX: first their results, and then their speed."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pdecode.devices import tuning
from pdecode.ops.backend import Backend

REFERENCE = "xla"
_TOKEN_BUDGETS = 1, 32, 128, 1024
_UNCACHED_BYTES = 2**27  # Operands of this size do not stay in an accelerator's cache from one call to the next.
_MOST_COPIES, _TURNS = 4, 8


def budget_of(tokens: int) -> int:
    """Returns the number of tokens whose trial stands for a pass of so many."""
    return next((budget for budget in _TOKEN_BUDGETS if tokens <= budget), _TOKEN_BUDGETS[-1])


class Trial(NamedTuple):
    """An operation at one size.

    Attributes:
        title: Names the operation, and all the sizes and settings that `run` and `sample` depend on.
        run: Takes a `Backend` that names one back end, and then the operands.
        sample: Makes the operands on the default device. The first is the small one that changes from pass to pass.
        tolerance: How far a result may be from the reference's, as a share of one more than its size.
    """

    title: str
    run: Callable[..., Any]
    sample: Callable[[], tuple[Any, ...]]
    tolerance: float

    def winner(self, backend: Backend, names: Sequence[str]) -> str | None:
        """Returns the fastest of the back ends that are right here, or `REFERENCE`. None says that it is not known."""
        found = self._timings(backend, names)
        return None if found is None else tuning.fastest(found)

    def passed(self, backend: Backend, name: str) -> bool:
        """Returns False if the back end is known to be wrong here."""
        return math.isfinite((self._timings(backend, [name]) or {}).get(name, 0))

    def _timings(self, backend: Backend, names: Sequence[str]) -> tuning.Timings | None:
        title = f"{self.title}, by {', '.join(names)}"
        return tuning.timings(title, functools.partial(self.measure, backend._replace(invariant=False), names))

    def measure(self, backend: Backend, names: Sequence[str]) -> tuning.Timings:
        """Returns the seconds of one call by each back end and by the reference, and warns of those that fail."""
        runs: dict[str, Callable[[], Any]] = {}
        with jax.default_device(jax.local_devices()[0]):
            operands = functools.cache(self._operands)

            @functools.cache
            def results(name: str) -> tuple[Callable[[], Any], list[np.ndarray]]:
                program = jax.jit(functools.partial(in_turn, functools.partial(self.run, backend._replace(asked=name))))
                run = functools.partial(program, *operands())
                return run, [np.asarray(x, np.float32) for x in jax.tree.leaves(run()[0])]

            for name in names:
                try:
                    (runs[REFERENCE], expected), (run, found) = results(REFERENCE), results(name)
                    fault = self.fault(found, expected)
                except Exception as error:  # Any of the compilers and drivers below may raise anything.
                    fault = f"{type(error).__name__}: {str(error)[:300]}"
                if fault:
                    message = f"The {name} kernel for {self.title} failed its check here, and is not used: {fault}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                else:
                    runs[name] = run
            timed = {name: x / (_TURNS * len(operands()[1])) for name, x in tuning.seconds_of(runs).items()}
        return {REFERENCE: 0.0} | dict.fromkeys(names, math.inf) | timed

    def _operands(self) -> tuple[Any, list[Any]]:
        first, *rest = self.sample()
        copies = min(_UNCACHED_BYTES // max(sum(x.nbytes for x in jax.tree.leaves(rest)), 1), _MOST_COPIES - 1)
        return first, [rest, *(jax.tree.map(jnp.copy, rest) for _ in range(copies))]

    def fault(self, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str | None:
        """Returns what is wrong with a kernel's results, or None."""
        worst = np.max([np.max(np.abs(a - b) / (1 + np.abs(b))) for a, b in zip(found, expected, strict=True)])
        return None if worst <= self.tolerance else f"it is {worst:.2g} away from the reference."


def in_turn(run: Callable[..., Any], first: Any, copies: list[Any]) -> list[Any]:
    """Calls `run` with each copy, over and over, in one program. A call waits for the last, as a layer's does."""
    run = jax.jit(run)

    def turn(_: Any, carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        first, results = carry[0], []
        for rest in copies:
            first, result = lax.optimization_barrier((first, run(first, *rest)))
            results.append(result)
        return first, results

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, first, *copies[0]))
    return lax.fori_loop(0, _TURNS, turn, (first, [blank] * len(copies)))[1]
