"""The options of `generate`, `generate_batch`, `stream` and batch jobs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pdecode.checks import check_choice, check_integer, check_type
from pdecode.decoding.method import Method
from pdecode.errors import SettingError
from pdecode.grammar import Constraint
from pdecode.head import Head
from pdecode.sampling import Logprobs, Sampling
from pdecode.text.reuse import DraftMemory, PromptCache


@dataclass(frozen=True)
class Options:
    method: Method | None = None  # None picks for the model and device
    sampling: Sampling | None = None  # None is greedy
    max_new_tokens: int = 256
    stop: Sequence[str] = ()  # the text ends before the first of these
    stop_tokens: Sequence[int] | None = None  # None: the model's end tokens
    seed: int | None = None  # None draws one
    head: Head | None = None  # None is dense
    constraint: Constraint | None = None
    close_in_time: bool = True  # under a constraint, finish the text before the token limit cuts it
    skeleton: Any = None
    logprobs: bool | str = False  # True or "raw" for the model's own; "warped" for the sampled distribution's
    raw: bool = False  # skip the chat template
    system: str | None = None  # a system message, for prompts that have none
    thinking: bool | None = None
    template_args: Mapping[str, Any] | None = None
    infill: str | None = None  # masked diffusion only: the answer, with [MASK] for each token to fill
    cache: PromptCache | None = None
    memory: DraftMemory | None = None
    date: datetime | None = None  # what a chat template is told that the time is; None: now

    def __post_init__(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 1)
        if self.seed is not None:
            check_integer("seed", self.seed, 0, 2**64 - 1)
        stop = (self.stop,) if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise SettingError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        object.__setattr__(self, "stop", tuple(stop))
        if self.stop_tokens is not None:
            ids: list[Any] = list(self.stop_tokens) if hasattr(self.stop_tokens, "__iter__") else [self.stop_tokens]
            for token in ids:
                check_integer("Each of stop_tokens", token, 0)
            object.__setattr__(self, "stop_tokens", tuple(map(int, ids)))
        Logprobs.parse(self.logprobs)
        for name in ("raw", "close_in_time"):
            check_choice(name, getattr(self, name), (True, False))
        check_choice("thinking", self.thinking, (True, False, None))
        for name, kind, example in (
            ("sampling", Sampling, "pdecode.Sampling(temperature=0.7)"),
            ("constraint", Constraint, "pdecode.JsonSchema(schema)"),
            ("system", str, "'Answer briefly.'"),
            ("template_args", Mapping, "{'tools': [...]}"),
            ("infill", str, "'It is [MASK] [MASK].'"),
            ("cache", PromptCache, "pdecode.PromptCache()"),
            ("memory", DraftMemory, "pdecode.DraftMemory()"),
            ("date", datetime, "datetime.datetime(2026, 1, 31)"),
        ):
            check_type(name, getattr(self, name), kind, example)
        if self.sampling and any(getattr(getattr(self.sampling, name), "ndim", 0) for name in Sampling.traced):
            raise SettingError("Here sampling holds single values. Give generate_batch a list with one per prompt.")
        if self.constraint is not None and self.stop:
            raise SettingError("Stop strings cannot be combined with a constraint: they could cut a valid text short.")
        if self.constraint is not None and self.infill is not None:
            raise SettingError("infill cannot be combined with a constraint. Put the fixed text in the grammar.")

    @staticmethod
    def of(**options: Any) -> "Options":
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := sorted(options.keys() - set(known)):
            hint = " Pass it as sampling=pdecode.Sampling(...)." if unknown[0] in Sampling.traced else ""
            raise SettingError(f"There is no option {unknown[0]!r}.{hint} The options are: {', '.join(known)}.")
        return Options(**options)

    def replace(self, **changes: Any) -> "Options":
        return dataclasses.replace(self, **changes)
