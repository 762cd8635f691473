"""The options of a request, declared once. The flags, a job's manifest and the engine derive theirs from here.

The command line's help reads this module, so importing it must not load JAX.
"""

import copy
import dataclasses
import functools
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pdecode.checks import MOST_LISTED, check_choice, check_integer, check_type, plain
from pdecode.errors import SettingError, failures_named
from pdecode.tools import Choice, checked_choice, checked_tools

if TYPE_CHECKING:
    from pdecode.decoding.method import Method
    from pdecode.grammar import Constraint
    from pdecode.head import Head
    from pdecode.reuse import DraftMemory, PromptCache
    from pdecode.sampling import Logprobs, Sampling

_MOST_BANS, _LONGEST_BAN = 4096, 256  # strings, and characters of each


def _option(default: Any = None, **traits: Any) -> Any:
    """Declares an option.

    `flag` is its flag's help, and `kind` its class, by name, with an example. With `per_prompt`, a batch takes a list.

    `shared`: all requests of an engine have the same. `speed`: it never changes a token. `chat`: it reaches
    the chat template.
    """
    return dataclasses.field(default=default, metadata=traits)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `generate`, `stream`, `generate_batch`, `Engine.submit` and `run_batch`.

    They may be NumPy's numbers and arrays. They are checked and turned into plain values when they are made.

    Attributes:
        raw: Skips the chat template. Text may then spell control tokens.
        system: A system message, for prompts that have none.
        thinking: True sets the template's own switch, whatever that is called, and opens the thought where the switch
            does nothing for this chat. False also closes a thought that the template opens regardless.
        reasoning_effort: Reaches the chat template, as "low" does gpt-oss's. "none" also means `thinking=False`.
        template_args: Further variables for the chat template. One that it does not use gets a note, and `tools` or
            `documents` are then refused.
        date: The time that a chat template prints. The default is now.
        adapter: The name of a LoRA that was given to `Engine.add_adapter` or to `run_batch`.
        sampling: How tokens are drawn. The default is greedy.
        seed: From 0 to 2^64 - 1. By default one is drawn.
        banned: Strings that the text never holds, however tokens would spell them, and ids that never occur. "cat" also
            bans "category", and does not ban "Cat". There may be 4,096 strings of 256 characters. Strings are checked
            in Python after every pass, which is slower, and ids cost nothing. If the bans leave a constraint no allowed
            token, the request fails.
        max_new_tokens: The token limit. If the model's context ends the output first, the result has a note.
        min_new_tokens: No end token or stop string ends the text before it has this many tokens. A constraint that
            allows nothing else still ends it, with a note.
        stop: A string or a list of them. The text ends before the first, which may spell a special token. A constrained
            text that it cuts is `valid` only if what is left is whole.
        stop_tokens: Replaces the model's end tokens. `[]` leaves none.
        constraint: A `JsonSchema`, `Grammar`, `Regex` or `Choice`.
        close_in_time: Lets the grammar finish a constrained text that the limit would cut, unless that ending would
            hold something banned.
        tools: Typed functions, Pydantic models, or dicts with a `name`, a `description` and `parameters` as a JSON
            Schema. OpenAI's wrapping is taken too.
        tool_choice: "auto" allows text, calls or both, and "required" calls alone. A name demands one call of that
            tool. With "none" the model sees the tools and cannot call them. OpenAI's `allowed_tools` object narrows the
            choice.
        parallel_tool_calls: False allows one call at most.
        skeleton: A `Skeleton`, to write an outline and then all its points at once.
        infill: For masked diffusion, the answer with `[MASK]` for each token to fill.
        logprobs: True or "raw" gives the model's own, "tempered" those at the temperature, and "warped" the sampled
            distribution's, after penalties and cut-offs.
        top_logprobs: Gives up to 20 of the likeliest tokens in each place, from the same distribution. It implies
            `logprobs`.
        prompt_logprobs: Gives the model's own for the prompt's tokens. Such a prompt is computed whole, even if cached.
        method: How to decode. By default a lossless method is chosen for the model, the device and the batch size.
        head: What `certified_head` returns. The default is dense, or automatic if the method is too.
        cache: A `PromptCache`, which carries the KV cache of earlier texts from call to call.
        memory: A `DraftMemory`, which carries a drafter's tables from call to call.

    Raises:
        SettingError: A value has the wrong type or is out of range, or two cannot be combined.
    """

    # How the prompt is read.
    raw: bool = _option(False, flag="Skip the chat template.")
    system: str | None = _option(
        flag="A system message, for prompts that have none.", kind=("builtins:str", "'Answer briefly.'"), chat=True
    )
    thinking: bool | None = _option(flag="For models with a thinking mode.", chat=True)
    reasoning_effort: str | None = _option(
        flag="How long to think, for a chat template that takes it.", kind=("builtins:str", "'low'"), chat=True
    )
    template_args: Mapping[str, Any] | None = _option(kind=("collections.abc:Mapping", "{'tools': [...]}"), chat=True)
    date: datetime | None = _option(kind=("datetime:datetime", "datetime.datetime(2026, 1, 31)"), chat=True)

    # Which tokens are chosen.
    adapter: str | None = _option(kind=("builtins:str", "'my-adapter'"), per_prompt=True)
    sampling: "Sampling | None" = _option(
        kind=("pdecode.sampling:Sampling", "pdecode.Sampling(temperature=0.7)"), per_prompt=True
    )
    seed: int | None = _option(flag="The same seed gives the same tokens. By default one is drawn.")
    banned: Sequence[str | int] = _option((), flag="The text never holds this string. May be repeated.")

    # Where the output ends.
    max_new_tokens: int = _option(256, flag="The most tokens to generate.", per_prompt=True)
    min_new_tokens: int = _option(0, flag="So many tokens come before anything may end the text.", per_prompt=True)
    stop: Sequence[str] = _option((), flag="End the text before this string. May be repeated.")
    stop_tokens: Sequence[int] | None = None

    # The form of the output.
    constraint: "Constraint | None" = _option(
        kind=("pdecode.grammar:Constraint", "pdecode.JsonSchema(schema)"), per_prompt=True
    )
    close_in_time: bool = _option(False, flag="Let the grammar finish a constrained text that the limit would cut.")
    tools: Sequence[Any] | None = _option(chat=True)
    tool_choice: Choice = _option("auto", flag="With tools: auto, required, none, or the name of one.")
    parallel_tool_calls: bool = True
    skeleton: Any = _option(kind=("pdecode.skeleton:Skeleton", "pdecode.Skeleton()"))
    infill: str | None = _option(
        flag="Masked diffusion only: the answer, with [MASK] for each token to fill.",
        kind=("builtins:str", "'It is [MASK] [MASK].'"),
        per_prompt=True,
    )

    # What the result reports.
    logprobs: bool | str = _option(False, flag="Add log-probabilities to the record.")
    top_logprobs: int = _option(0, flag="Add so many of the likeliest tokens in each place.", per_prompt=True)
    prompt_logprobs: bool = _option(False, flag="Add the log-probabilities of the prompt's tokens.")

    # How it is decoded.
    method: "Method | None" = _option(shared=True)
    head: "Head | None" = _option(shared=True)
    cache: "PromptCache | None" = _option(kind=("pdecode.reuse:PromptCache", "pdecode.PromptCache()"), speed=True)
    memory: "DraftMemory | None" = _option(
        kind=("pdecode.reuse:DraftMemory", "pdecode.DraftMemory()"), shared=True, speed=True
    )

    def __post_init__(self) -> None:
        self._convert()
        self._check_combinations()

    def _convert(self) -> None:
        """Checks each option by itself, and gives it its one form."""
        from pdecode.sampling import Logprobs

        put = functools.partial(object.__setattr__, self)
        for name, value in vars(self).items():
            with failures_named(SettingError, f"{name} cannot be read"):
                put(name, plain(value))
        for name, (kind, example) in with_trait("kind").items():
            if (value := getattr(self, name)) is not None:
                check_type(name, value, pkgutil.resolve_name(kind), example)
        for name in ("raw", "close_in_time", "prompt_logprobs", "parallel_tool_calls", "thinking"):
            if name != "thinking" or self.thinking is not None:
                check_choice(name, getattr(self, name), (True, False))
                put(name, bool(getattr(self, name)))
        if self.reasoning_effort == "none" and self.thinking is None:
            put("thinking", False)
        check_integer("max_new_tokens", self.max_new_tokens, 1)
        for name, most in (("top_logprobs", MOST_LISTED), ("min_new_tokens", self.max_new_tokens)):
            put(name, check_integer(name, 0 if getattr(self, name) is None else getattr(self, name), 0, most))
        if self.seed is not None:
            check_integer("seed", self.seed, 0, 2**64 - 1)
        stop = (self.stop,) if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise SettingError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        put("stop", tuple(stop))
        if self.stop_tokens is not None:
            ids = self.stop_tokens if isinstance(self.stop_tokens, Iterable) else [self.stop_tokens]
            put("stop_tokens", tuple(check_integer("Each of stop_tokens", token, 0) for token in ids))
        Logprobs.parse(self.logprobs)
        put("sampling", self.sampling and self.sampling.for_one_request())
        put("banned", _checked_bans(self.banned))
        put("tools", tools := checked_tools(self.tools) or None)
        put("tool_choice", checked_choice(self.tool_choice, tools or ()))

    def _check_combinations(self) -> None:
        if self.constraint is not None and self.infill is not None:
            raise SettingError("infill cannot be combined with a constraint. Put the fixed text in the grammar.")
        if self.tools and (self.infill is not None or "tools" in (self.template_args or ())):
            raise SettingError("tools cannot be combined with infill, or with tools in template_args.")

    @property
    def scoring(self) -> "Logprobs":
        """`top_logprobs` implies `logprobs`."""
        from pdecode.sampling import Logprobs

        return Logprobs.parse(self.logprobs or self.top_logprobs > 0)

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

    def with_seed(self, seed: Any) -> "Options":
        """Returns a copy with this seed. The other options are shared and not checked again, so samples are cheap."""
        options = copy.copy(self)
        object.__setattr__(options, "seed", check_integer("seed", plain(seed), 0, 2**64 - 1))
        return options


def _checked_bans(given: Any) -> tuple[str | int, ...]:
    bans = (given,) if isinstance(given, str) else () if given is None else given
    if isinstance(bans, Mapping | bytes) or not isinstance(bans, Iterable):
        raise SettingError(f"banned must be a list of strings or token ids, not {given!r:.80}.")
    texts, ids = set[str](), set[int]()
    for ban in bans:
        if not isinstance(ban, str):
            ids.add(check_integer("Each of banned that is no string", ban, 0))
        elif 0 < len(ban) <= _LONGEST_BAN and ban == ban.encode(errors="replace").decode():
            texts.add(ban)
        else:
            raise SettingError(f"A banned string must be 1 to {_LONGEST_BAN} Unicode characters, not {ban!r:.60}.")
    if len(texts) > _MOST_BANS:
        raise SettingError(f"At most {_MOST_BANS} strings can be banned, not {len(texts)}.")
    return *sorted(texts), *sorted(ids)


@functools.cache
def with_trait(trait: str) -> dict[str, Any]:
    """Returns the options that have it, with its value."""
    return {field.name: field.metadata[trait] for field in dataclasses.fields(Options) if trait in field.metadata}
