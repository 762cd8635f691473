"""The options of a request, declared once. The flags, a job's manifest and the engine derive theirs from here.

The command line's help reads this module, so importing it must not load JAX.
"""

import dataclasses
import functools
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pdecode.checks import check_choice, check_integer, check_type
from pdecode.errors import SettingError

if TYPE_CHECKING:
    from pdecode.decoding.method import Method
    from pdecode.engine.reuse import DraftMemory, PromptCache
    from pdecode.grammar import Constraint
    from pdecode.head import Head
    from pdecode.sampling import Sampling


def _option(default: Any = None, **traits: Any) -> Any:
    """`flag`: the help of its flag. `kind`: its class, by name, and an example. `per_prompt`: a batch takes a list.

    `shared`: all requests of an engine have the same. `speed`: it never changes a token.
    """
    return dataclasses.field(default=default, metadata=traits)


@dataclass(frozen=True)
class Options:
    method: "Method | None" = _option(shared=True)  # None picks for the model and device
    sampling: "Sampling | None" = _option(  # None is greedy
        kind=("pdecode.sampling:Sampling", "pdecode.Sampling(temperature=0.7)"), per_prompt=True
    )
    max_new_tokens: int = _option(256, flag="The most tokens to generate.", per_prompt=True)
    stop: Sequence[str] = _option((), flag="End the text before this string. May be repeated.")
    stop_tokens: Sequence[int] | None = None  # None: the model's end tokens
    seed: int | None = _option(flag="The same seed gives the same tokens. By default one is drawn.")
    head: "Head | None" = _option(shared=True)  # None is dense, unless the method is None too
    constraint: "Constraint | None" = _option(
        kind=("pdecode.grammar:Constraint", "pdecode.JsonSchema(schema)"), per_prompt=True
    )
    close_in_time: bool = True  # under a constraint, finish the text before the token limit cuts it
    skeleton: Any = _option(kind=("pdecode.skeleton:Skeleton", "pdecode.Skeleton()"))
    # True or "raw" for the model's own; "warped" for the sampled distribution's.
    logprobs: bool | str = _option(False, flag="Add log-probabilities to the record.")
    raw: bool = _option(False, flag="Skip the chat template.")
    system: str | None = _option(
        flag="A system message, for prompts that have none.", kind=("builtins:str", "'Answer briefly.'")
    )
    thinking: bool | None = _option(flag="For models with a thinking mode.")
    template_args: Mapping[str, Any] | None = _option(kind=("collections.abc:Mapping", "{'tools': [...]}"))
    infill: str | None = _option(
        flag="Masked diffusion only: the answer, with [MASK] for each token to fill.",
        kind=("builtins:str", "'It is [MASK] [MASK].'"),
        per_prompt=True,
    )
    cache: "PromptCache | None" = _option(
        kind=("pdecode.engine.reuse:PromptCache", "pdecode.PromptCache()"), speed=True
    )
    memory: "DraftMemory | None" = _option(
        kind=("pdecode.engine.reuse:DraftMemory", "pdecode.DraftMemory()"), shared=True, speed=True
    )
    # What a chat template is told that the time is; None: now.
    date: datetime | None = _option(kind=("datetime:datetime", "datetime.datetime(2026, 1, 31)"))

    def __post_init__(self) -> None:
        from pdecode.sampling import Logprobs, Sampling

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
        for name, (kind, example) in with_trait("kind").items():
            if (value := getattr(self, name)) is not None:
                check_type(name, value, pkgutil.resolve_name(kind), example)
        if self.sampling and any(getattr(getattr(self.sampling, name), "ndim", 0) for name in Sampling.traced):
            raise SettingError("Here sampling holds single values. Give generate_batch a list with one per prompt.")
        if self.constraint is not None and self.stop:
            raise SettingError("Stop strings cannot be combined with a constraint: they could cut a valid text short.")
        if self.constraint is not None and self.infill is not None:
            raise SettingError("infill cannot be combined with a constraint. Put the fixed text in the grammar.")

    @staticmethod
    def of(**options: Any) -> "Options":
        from pdecode.sampling import Sampling

        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := sorted(options.keys() - set(known)):
            hint = " Pass it as sampling=pdecode.Sampling(...)." if unknown[0] in Sampling.traced else ""
            raise SettingError(f"There is no option {unknown[0]!r}.{hint} The options are: {', '.join(known)}.")
        return Options(**options)

    def replace(self, **changes: Any) -> "Options":
        return dataclasses.replace(self, **changes)


@functools.cache
def with_trait(trait: str) -> dict[str, Any]:
    """The options that have it, with its value."""
    return {field.name: field.metadata[trait] for field in dataclasses.fields(Options) if trait in field.metadata}
