"""The options that commands share, and how their values become the library's arguments."""

import ast
import dataclasses
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import pdecode
from pdecode.errors import SettingError
from pdecode.options import with_trait

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
METHODS = {
    "autoregressive": "Autoregressive",
    "jacobi": "Jacobi",
    "lookahead": "Lookahead",
    "recycling": "Recycling",
    "speculative": "Speculative",
    "set-block": "SetBlock",
    "masked-diffusion": "MaskedDiffusion",
    "canvas-diffusion": "CanvasDiffusion",
}
METHOD_HELP = f"auto, {', '.join(METHODS)}. Settings follow a colon, as in set-block:gamma=0.3,verify=false."

Model = Annotated[str, Option(help="A hub name, a Hugging Face folder or a pdecode folder.")]
Revision = Annotated[str | None, Option(help="The branch, tag or commit of a model on the hub.")]
Dtype = Annotated[str, Option(help="The arithmetic: auto, float32 or bfloat16.")]
Weights = Annotated[str, Option(help="auto; int8 or int4 for a smaller, lossy model; or float32.")]
Activations = Annotated[str, Option(help="auto, or fp8 for an fp8 checkpoint, which is lossy.")]
CacheDtype = Annotated[str, Option(help="auto, or fp8 for a smaller, lossy KV cache.")]
Invariant = Annotated[
    bool | None,
    Option("--invariant/--no-invariant", help="The same bits in any batch. By default, where that is cheap."),
]
Adapter = Annotated[str | None, Option(help="A folder from `pdecode train`, or a PEFT LoRA.")]
Draft = Annotated[str | None, Option(help="A smaller model with the same tokens, a drafter, or native.")]
DraftWeights = Annotated[str, Option(help="auto, or int8 or int4, which cannot change the output.")]
LongContext = Annotated[bool, Option("--long-context", help="For LongRoPE: encode every text as a long one.")]
Mesh = Annotated[str | None, Option(help="Shard over devices, as in data=2,model=4.")]
Kernels = Annotated[
    str, Option(help="auto, or one that must run: xla, native, tpu, jax-tpu, gpu, mosaic, triton or cudnn.")
]
Method = Annotated[str, Option(help=METHOD_HELP)]
Loras = Annotated[
    list[str] | None, Option(metavar="NAME=FOLDER", help="A PEFT adapter that requests may name. May be repeated.")
]
MaxNewTokens = Annotated[int, Option(help=with_trait("flag")["max_new_tokens"])]
Temperature = Annotated[float | None, Option(help="0 is greedy, the default unless a cut-off is set.")]
TopK = Annotated[int | None, Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that make up this probability.")]
MinP = Annotated[float | None, Option(help="Drop tokens under this share of the top probability.")]
Repetition = Annotated[float | None, Option(help="Above 1, discourages tokens of the prompt or output.")]
Presence = Annotated[float | None, Option(help="Is subtracted from the logits of tokens in the output.")]
Frequency = Annotated[float | None, Option(help="Is subtracted once for each time that a token is in the output.")]
LogitBias = Annotated[list[str] | None, Option(help="ID=VALUE adds to a token's logit. May be repeated, or be JSON.")]
Raw = Annotated[bool, Option("--raw", help=with_trait("flag")["raw"])]
Head = Annotated[str, Option(help="auto, dense or certified, with settings as in certified:bound=int4,index=DIR.")]
JsonSchema = Annotated[str | None, Option(help="A JSON Schema, as a file or inline, that the output must satisfy.")]
Grammar = Annotated[str | None, Option(help="A file with a Lark grammar that the output must follow.")]
Regex = Annotated[str | None, Option(help="A pattern that the whole output must match.")]
Choice = Annotated[list[str] | None, Option(help="The output is one of these texts. May be repeated.")]
Strict = Annotated[bool, Option(help="With --no-strict, what a schema cannot enforce is checked at the end.")]
Tools = Annotated[str | None, Option(help="A JSON list of tools that the model may call, as a file or inline.")]
Skeleton = Annotated[str | None, Option(help="always, auto or model: outline, then expand the points at once.")]
Encoding = Annotated[str | None, Option(help="Of the input's text, such as cp1252.  [default: UTF-8, or UTF-16]")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def load_model(flags: Mapping[str, Any]) -> "pdecode.LanguageModel":
    names = "dtype", "adapter", "weights", "kernels", "draft", "draft_weights", "long_context", "revision"
    chosen = {name: flags[name] for name in (*names, "activations", "cache_dtype", "invariant") if name in flags}
    return _noting(pdecode.load, flags["model"], mesh=flags.get("mesh"), **chosen)


def parse_method(text: str) -> Any:
    name, settings = _named(text)
    if name == "auto" and not settings:
        return None
    if name not in METHODS:
        raise SettingError(f"--method must be one of auto, {', '.join(METHODS)}, not {text!r}.")
    kind = getattr(pdecode, METHODS[name])
    return kind(**_known(name, settings, [field.name for field in dataclasses.fields(kind)]))


def parse_head(text: str) -> dict[str, Any] | None:
    """Returns the arguments of `certified_head`, or None for another head."""
    name, settings = _named(text)
    if text in ("auto", "dense"):
        return None
    if name != "certified":
        raise SettingError(f"--head must be auto, dense or certified, not {text!r}.")
    return _known(name, settings, ["bound", "epsilon", "budget", "index"])


def _named(text: str) -> tuple[str, dict[str, Any]]:
    name, _, rest = text.partition(":")
    settings = {}
    for key, _, value in (part.strip().partition("=") for part in rest.split(",") if part.strip()):
        settings[key.replace("-", "_")] = value.strip("'\"") if key == "index" else _literal(value)
    return name, settings


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text


def _known(name: str, settings: dict[str, Any], known: list[str]) -> dict[str, Any]:
    if unknown := settings.keys() - set(known):
        raise SettingError(f"{name} has no setting {min(unknown)!r}. It has: {', '.join(known) or 'none'}.")
    return settings


def sampling_of(flags: Mapping[str, Any]) -> "pdecode.Sampling | None":
    given = {name: flags[name] for name in pdecode.Sampling.numbers if flags.get(name) is not None}
    if biases := flags.get("logit_bias"):
        given["logit_bias"] = {token: value for text in biases for token, value in _biases(text)}
    return pdecode.Sampling(**given) if given else None


def _biases(text: str) -> list[tuple[str, Any]]:
    try:
        if text.lstrip().startswith("{"):
            return list(json.loads(text).items())
        return [(token.strip(), float(value)) for token, value in (part.split("=") for part in text.split(","))]
    except (ValueError, RecursionError):
        raise SettingError(f"--logit-bias must look like 42=-5 or '{{\"42\": -5}}', not {text!r:.60}.") from None


def _tools(given: str) -> Any:
    from pdecode.files.text import read_text

    try:
        return json.loads(given if given.lstrip().startswith("[") else read_text(given))
    except json.JSONDecodeError as error:
        raise SettingError(f"--tools is not JSON: {error.msg} at line {error.lineno}, column {error.colno}.") from None
    except RecursionError:
        raise SettingError("--tools is nested too deeply.") from None


def named_adapters(given: list[str] | None) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, folder in (text.partition("=") for text in given or ()):
        if not name or not folder or name in adapters:
            raise SettingError(f"Each --lora must be NAME=FOLDER, with a name of its own. {name!r:.80} is not.")
        adapters[name] = folder
    return adapters


def prepare(flags: Mapping[str, Any]) -> tuple["pdecode.LanguageModel", dict[str, Any]]:
    """Returns the model and the options of `generate`. Whatever can be checked without the model is checked first."""
    makers = {
        "json_schema": lambda schema: pdecode.JsonSchema(schema, flags["strict"]),
        "choice": pdecode.Choice,
        "grammar": lambda path: pdecode.Grammar(Path(path)),
        "regex": pdecode.Regex,
    }
    constraints = [name for name in makers if flags.get(name) is not None]
    if len(constraints) > 1:
        raise SettingError("Give only one of --json-schema, --grammar, --regex and --choice.")
    if not flags.get("strict", True) and flags["json_schema"] is None:
        raise SettingError("--no-strict needs --json-schema.")
    options: dict[str, Any] = {name: flags.get(name) for name in with_trait("flag")} | {
        "method": parse_method(flags["method"]),
        "sampling": sampling_of(flags),
        "constraint": makers[constraints[0]](flags[constraints[0]]) if constraints else None,  # type: ignore[operator]
        "tools": None if flags.get("tools") is None else _tools(flags["tools"]),
        "skeleton": None if flags.get("skeleton") is None else pdecode.Skeleton(flags["skeleton"]),
    }
    options = {name: value for name, value in options.items() if value is not None}
    pdecode.Options(**options)
    head = parse_head(flags["head"])
    lm = load_model(flags)
    return lm, options | {"head": plain_head(flags["head"]) if head is None else certified(lm, head)}


def plain_head(name: str) -> Any:
    from pdecode.head import DenseHead

    return DenseHead() if name == "dense" else None


def certified(lm: "pdecode.LanguageModel", arguments: dict[str, Any]) -> Any:
    return _noting(pdecode.certified_head, lm, **arguments)


def _noting(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Shows its warnings as notes."""
    from pdecode.cli.display import note

    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always", UserWarning)
        result = function(*args, **options)
    for warning in raised:
        if warning.category in (UserWarning, RuntimeWarning):
            note(str(warning.message))
    return result
