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


def method_options(method: flags.Method = "auto", head: flags.Head = "auto") -> None:
    """Declares the flags that say how it decodes."""


def sampling_options(
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.Repetition = None,
    presence_penalty: flags.Presence = None,
    frequency_penalty: flags.Frequency = None,
    logit_bias: flags.LogitBias = None,
) -> None:
    """Declares the flags that become a `Sampling`."""


def output_options(
    json_schema: flags.JsonSchema = None,
    grammar: flags.Grammar = None,
    regex: flags.Regex = None,
    choice: flags.Choice = None,
    strict: flags.Strict = True,
    tools: flags.Tools = None,
    skeleton: flags.Skeleton = None,
) -> None:
    """Declares the flags that give the output a form."""


def conversation_options() -> None:
    """Declares those of `plain_options` that may hold for a whole conversation."""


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


_PLAIN = {field.name: _parameter(field) for field in dataclasses.fields(Options) if "flag" in field.metadata}
_LIMIT = Annotated[int | None, Option(help="The most tokens of an answer.  [default: what the context leaves]")]
plain_options.__signature__ = inspect.Signature(list(_PLAIN.values()))  # type: ignore[attr-defined]
conversation_options.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *(_PLAIN[name] for name in ("system", "thinking", "reasoning_effort", "seed")),
        _PLAIN["max_new_tokens"].replace(annotation=_LIMIT),
    ]
)
ALL_OPTIONS = model_options, plain_options, method_options, sampling_options, output_options


def takes(*groups: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def extend(command: Callable[..., None]) -> Callable[..., None]:
        parameters = [p for f in (command, *groups) for p in inspect.signature(f).parameters.values()]
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in named}
        return command

    return extend
