"""Gives a command a group of options, so that each option is declared once.

typer reads a command's signature. `takes` extends it with a group's parameters, whose values reach the command as
`**given`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from pdecode.cli import flags
from pdecode.options import Options

NOT_ALL_ANSWERED = 3  # the exit code where a row failed, or a constraint or a tool call was not met


def model_options(
    model: flags.Model = flags.DEFAULT_MODEL,
    dtype: flags.Dtype = "auto",
    weights: flags.Weights = "auto",
    activations: flags.Activations = "auto",
    cache_dtype: flags.CacheDtype = "auto",
    adapter: flags.Adapter = None,
    draft: flags.Draft = None,
    draft_weights: flags.DraftWeights = "auto",
    mesh: flags.Mesh = None,
    kernels: flags.Kernels = "auto",
    invariant: flags.Invariant = None,
    long_context: flags.LongContext = False,
    revision: flags.Revision = None,
) -> None:
    """Declares the flags that say which model is loaded, and how."""


def decoding_options(
    method: flags.Method = "auto",
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.Repetition = None,
    presence_penalty: flags.Presence = None,
    frequency_penalty: flags.Frequency = None,
    logit_bias: flags.LogitBias = None,
    head: flags.Head = "auto",
    json_schema: flags.JsonSchema = None,
    grammar: flags.Grammar = None,
    regex: flags.Regex = None,
    choice: flags.Choice = None,
    strict: flags.Strict = True,
    tools: flags.Tools = None,
    skeleton: flags.Skeleton = None,
) -> None:
    """Declares the flags that `flags.prepare` turns into objects."""


def plain_options() -> None:
    """Declares the flags that are passed on as they are, with the signature that `Options` gives them."""


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """A flag that is left out is None. The library then applies its default, or that of the job which it resumes."""
    flag, text = field.name.replace("_", "-"), field.metadata["flag"]
    kind: Any = field.type if field.default is None else list[str] if field.default == () else type(field.default)
    name = f"--{flag}/--no-{flag}" if field.type == bool | None else f"--{flag}"
    text += f"  [default: {field.default}]" if field.default else ""
    annotation = Annotated[kind | None, Option(name, help=text)]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)


plain_options.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [_parameter(field) for field in dataclasses.fields(Options) if "flag" in field.metadata]
)


def takes(*groups: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def extend(command: Callable[..., None]) -> Callable[..., None]:
        parameters = [p for f in (command, *groups) for p in inspect.signature(f).parameters.values()]
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in named}
        return command

    return extend
