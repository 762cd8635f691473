"""The sampling settings that users write."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from flax.core import FrozenDict

from pdecode.checks import check_integer, check_number, check_type, plain
from pdecode.errors import SettingError, failures_named
from pdecode.settings import Settings


@dataclass(frozen=True)
class Sampling(Settings):
    """How the next token is drawn. The bias applies first, then the penalties, the temperature, top-k, top-p and min-p.

    Under `decode`, each number may also be a traced value, or an array with one entry for each row.

    Attributes:
        temperature: 0 is greedy. Left out, it is 1 if a cut-off is set, and otherwise 0.
        top_k: Keeps so many of the likeliest tokens. 0, -1 and None keep all.
        top_p: Keeps the likeliest tokens that together have this probability.
        min_p: Keeps the tokens that are at least this share as likely as the best.
        repetition_penalty: Shrinks the logits of tokens in the prompt or the output.
        presence_penalty: Is subtracted from the logits of tokens in the output.
        frequency_penalty: Is subtracted likewise, once for each time that a token is there.
        logit_bias: Maps ids to what is added to their logits. `-math.inf` bans one.

    Raises:
        SettingError: A value is out of range.
    """

    temperature: Any = None
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = 1.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    logit_bias: Mapping[int, float] | None = None

    numbers = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    traced = (*numbers, "logit_bias")
    implied = False  # whether the temperature was left out

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in fields(self):
            if (value := getattr(self, field.name)) is None:
                object.__setattr__(self, field.name, field.default)
            elif field.name in self.numbers and isinstance(value, list | tuple):
                check_number(field.name, value, -math.inf)
                object.__setattr__(self, field.name, np.array(value))
        if not getattr(self.top_k, "ndim", 0) and not hasattr(self.top_k, "aval"):
            check_integer("top_k", self.top_k, -1)
        check_number("top_k", self.top_k, -1)
        object.__setattr__(self, "top_k", self.top_k * (self.top_k > 0))
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0, above=True)
        check_number("presence_penalty", self.presence_penalty, -math.inf)
        check_number("frequency_penalty", self.frequency_penalty, -math.inf)
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        if self.temperature is None:
            object.__setattr__(self, "implied", True)
            object.__setattr__(self, "temperature", 1.0 * ((self.top_k > 0) | (self.top_p < 1) | (self.min_p > 0)))
        check_number("temperature", self.temperature, 0)

    def updated(self, **changes: Any) -> "Sampling":
        """Applies the changes as if they had been given from the start, so a temperature that was left out follows the
        cut-offs.
        """
        return replace(self, **{"temperature": None if self.implied else self.temperature, **changes})

    def for_one_request(self) -> "Sampling":
        """Returns these settings as Python's numbers, or refuses them if they hold a value for each of several rows."""
        values = {name: getattr(self, name) for name in self.numbers if name != "temperature" or not self.implied}
        if set(map(type, (*values.values(), *(self.logit_bias or {}).values()))) <= {int, float}:
            return self
        if several := [name for name, value in values.items() if np.ndim(value)]:
            raise SettingError(
                f"Here {several[0]} is one number. Give generate_batch a list with one Sampling for each prompt."
            )
        with failures_named(SettingError, "Only decode takes sampling settings that are traced"):
            return Sampling(**plain(values), logit_bias=plain(self.logit_bias))

    def check_ids(self, vocab: int) -> None:
        if (largest := max(self.logit_bias or [0])) >= vocab:
            raise SettingError(f"logit_bias names the id {largest}, which is outside the vocabulary of {vocab}.")

    @staticmethod
    def from_model(lm: Any) -> "Sampling":
        """Returns the settings that a checkpoint recommends.

        Where those name no `top_k`, it uses none and warns, since transformers would use 50.
        """
        if not hasattr(lm, "generation"):
            raise SettingError(f"from_model takes what pdecode.load returns, not {type(lm).__name__}.")
        named = {name: lm.generation[name] for name in Sampling.numbers if lm.generation.get(name) is not None}
        if lm.generation.get("do_sample"):
            if "top_k" not in lm.generation:
                warnings.warn("The model names no top_k, so none is used; transformers would use 50.", stacklevel=2)
            return Sampling(**{"temperature": 1.0, **named})
        return Sampling(**{name: value for name, value in named.items() if name.endswith("penalty")})


def _checked_bias(given: Any) -> Mapping[int, float] | None:
    """Ids may be text, as in JSON. A value of None is none, as in a table's column of objects."""
    check_type("logit_bias", given, Mapping, "{42: -5.0}")
    bias = {}
    for token, value in (given or {}).items():
        token = int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 12 else token
        check_integer("Each id in logit_bias", token, 0)
        if value is None:
            continue
        if isinstance(value, list | tuple) or getattr(value, "shape", ()) != ():
            raise SettingError(f"logit_bias takes one number for each id, not {value!r:.60}.")
        if not (isinstance(value, float | np.floating) and value == -math.inf):
            check_number("Each value in logit_bias", value, -math.inf)
        bias[int(token)] = value if hasattr(value, "aval") else float(value)
    return FrozenDict(bias) if bias else None
