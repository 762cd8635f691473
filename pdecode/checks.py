"""Range checks for settings, with one wording for all of them, and their conversion to plain Python values."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

from pdecode.errors import SettingError

INT32_MAX = 2**31 - 1
MOST_RESULTS = 1_000_000  # that `n` may ask of one call
MOST_LISTED = 20  # of the likeliest tokens in a place, for `top_logprobs`


def plain(value: Any) -> Any:
    """Returns a copy in which the numbers and arrays of NumPy, JAX and pandas are Python's numbers and lists."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def check_integer(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    """Returns the value as a Python `int`, which it may not be if it came from an array or a data frame."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        unbounded = high == INT32_MAX and not (isinstance(value, Integral) and int(value) > high)
        span = f"of at least {low}" if unbounded else f"from {low} to {high}"
        raise SettingError(f"{name} must be an integer {span}, not {value!r}.")
    return int(value)


def check_samples(n: Any, prompts: int) -> int:
    """Returns `n` if one call can hold that many samples of each prompt."""
    n = check_integer("n", n, 1)
    if n > 1 and n * prompts > MOST_RESULTS:
        raise SettingError(
            f"n={n} asks for {n * prompts:,} results, and one call holds at most {MOST_RESULTS:,}. "
            "Make several calls, or use run_batch."
        )
    return n


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Checks a number or an array of them; a traced value passes. `above` excludes `low` itself."""
    import jax  # here, since the command line's help needs this module
    import numpy as np

    if isinstance(value, jax.core.Tracer):
        return
    try:
        values = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        values = np.asarray(None)
    if values.dtype.kind in "iuf":
        in_range = (values > low if above else values >= low) & (values <= high)
        if (in_range & (np.abs(values) <= np.finfo(np.float32).max)).all():
            return
    bounds = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
    bounds += [f"at most {high:g}"] if high < math.inf else []
    raise SettingError(f"{name} must be a finite number {' and '.join(bounds)}".rstrip() + f", not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if getattr(value, "ndim", 0) or not any(value == choice for choice in choices):
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_type(name: str, value: Any, kind: type, example: str) -> None:
    """Checks an optional setting: None passes."""
    if value is not None and not isinstance(value, kind):
        raise SettingError(f"{name} must be something like {example}, not {value!r:.80}.")
