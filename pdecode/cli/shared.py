"""Gives a command a group of options, so that each option is declared once.

typer reads a command's signature. `takes` extends it with a group's parameters, whose values reach the command as
`**given`.
"""

import inspect
from collections.abc import Callable

from pdecode.cli import flags


def model_options(
    model: flags.Model = flags.DEFAULT_MODEL,
    dtype: flags.Dtype = "auto",
    weights: flags.Weights = "auto",
    adapter: flags.Adapter = None,
    mesh: flags.Mesh = None,
    kernels: flags.Kernels = "auto",
) -> None:
    """Which model, and how it is loaded."""


def decoding_options(
    method: flags.Method = "auto",
    max_new_tokens: flags.MaxNewTokens = 256,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.Repetition = None,
    presence_penalty: flags.Presence = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    raw: flags.Raw = False,
    system: flags.System = None,
    thinking: flags.Thinking = None,
    logprobs: flags.Logprobs = False,
    head: flags.Head = "dense",
    json_schema: flags.JsonSchema = None,
    grammar: flags.Grammar = None,
    regex: flags.Regex = None,
    skeleton: flags.Skeleton = None,
) -> None:
    """How each prompt is decoded."""


def takes(*groups: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def extend(command: Callable[..., None]) -> Callable[..., None]:
        parameters = [p for f in (command, *groups) for p in inspect.signature(f).parameters.values()]
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in named}
        return command

    return extend
