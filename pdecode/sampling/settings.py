"""The sampling settings that users write."""

import math
import warnings
from dataclasses import dataclass, fields, replace
from typing import Any

from pdecode.checks import check_integer, check_number
from pdecode.errors import SettingError
from pdecode.settings import Settings


@dataclass(frozen=True)
class Sampling(Settings):
    """Applied in this order: penalties, temperature, top-k, top-p, min-p.

    Under `decode`, each may also be a traced value or an array with one entry per row.
    """

    temperature: Any = None  # 0 is greedy. Left out, it is 1 if a cut-off is set, and otherwise 0.
    top_k: Any = 0  # 0, -1 or None keeps every token
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = 1.0  # shrinks the logits of tokens in the prompt or the output
    presence_penalty: Any = 0.0  # is subtracted from the logits of tokens in the output

    traced = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")
    implied = False  # whether the temperature was left out

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) is None:
                object.__setattr__(self, field.name, field.default)
        if not getattr(self.top_k, "ndim", 0) and not hasattr(self.top_k, "aval"):
            check_integer("top_k", self.top_k, -1)
        check_number("top_k", self.top_k, -1)
        object.__setattr__(self, "top_k", self.top_k * (self.top_k > 0))
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0, above=True)
        check_number("presence_penalty", self.presence_penalty, -math.inf)
        if self.temperature is None:
            object.__setattr__(self, "implied", True)
            object.__setattr__(self, "temperature", 1.0 * ((self.top_k > 0) | (self.top_p < 1) | (self.min_p > 0)))
        check_number("temperature", self.temperature, 0)

    def updated(self, **changes: Any) -> "Sampling":
        """As if the changes had been given from the start: a temperature that was left out follows the cut-offs."""
        return replace(self, **{"temperature": None if self.implied else self.temperature, **changes})

    @staticmethod
    def from_model(lm: Any) -> "Sampling":
        """The settings that the checkpoint's `generation_config.json` recommends."""
        if not hasattr(lm, "generation"):
            raise SettingError(f"from_model takes what pdecode.load returns, not {type(lm).__name__}.")
        named = {name: lm.generation[name] for name in Sampling.traced if lm.generation.get(name) is not None}
        if lm.generation.get("do_sample"):
            if "top_k" not in lm.generation:
                warnings.warn("The model names no top_k, so none is used; transformers would use 50.", stacklevel=2)
            return Sampling(**{"temperature": 1.0, **named})
        return Sampling(**{name: value for name, value in named.items() if name.endswith("penalty")})
