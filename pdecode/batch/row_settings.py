"""The columns by which a row changes the job's options. Each is honoured, or refused by name."""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from pdecode.checks import check_choice, plain
from pdecode.errors import DataError, PdecodeError
from pdecode.grammar import JsonSchema, Regex
from pdecode.options import Options
from pdecode.sampling import Sampling

_CONSTRAINTS_KEPT = 32
_WHOLE = ("seed", "max_new_tokens", "top_k", "n", "min_new_tokens", "top_logprobs")
_ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "json_schema": "schema"}
_ALIASES |= {"min_tokens": "min_new_tokens", "bad_words": "banned"}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
AS_DATA = "If the column is data, name it with --keep (keep=)."


def nested(name: str, value: Any) -> Any:
    """In a table, a list or an object is written as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise DataError(f"The row's {name} is not valid JSON.") from None


def _number(name: str, value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text) and name in _WHOLE:
            raise DataError(f"The row's {name}, {value!r}, is ambiguous. Write it without separators.")
        try:
            value = int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if isinstance(value, float) and math.isnan(value):
            raise DataError(f"The row's {name}, {text!r:.80}, is not a number.")
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def _flag(_: str, value: Any) -> Any:
    return _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value


def _strings(name: str, value: Any) -> Any:
    return nested(name, value) if isinstance(value, str) and re.fullmatch(r"""\[\s*(["'].*)?\]""", value) else value


def _bans(name: str, value: Any) -> Any:
    are_ids = isinstance(value, str) and re.fullmatch(r"\[\s*\d.*\]", value)
    return nested(name, value) if are_ids else _strings(name, value)


def _bias(name: str, value: Any) -> Any:
    """Parquet gives a map as a list of pairs."""
    pairs = isinstance(value, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value)
    return dict(value) if pairs else nested(name, value)


def _schema(name: str, value: Any) -> str:
    if not isinstance(parsed := nested(name, value), dict | bool):  # text would be taken for a path
        raise DataError("The row's schema must be a JSON object.")
    return json.dumps(parsed, default=str)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys((*_WHOLE, *Sampling.numbers), _number),
    **dict.fromkeys(("raw", "thinking", "logprobs", "prompt_logprobs", "close_in_time", "parallel_tool_calls"), _flag),
    **dict.fromkeys(("stop_tokens", "template_args", "tools"), nested),
    **dict.fromkeys(("system", "regex", "reasoning_effort"), lambda _, value: value),
    "adapter": lambda name, value: str(_number(name, value) if isinstance(value, float) else value).strip(),
    "strict_schema": _flag,
    "tool_choice": lambda name, value: nested(name, value) if str(value).startswith("{") else value,
    "stop": _strings,
    "banned": _bans,
    "logit_bias": _bias,
    "schema": _schema,
}
HONOURED = frozenset({*_READERS, *_ALIASES})
# Settings of a whole job, or of other engines, each with a pattern for the values that would ask for something.
_REFUSED = {
    "best_of": r"(?!1(\.0)?$)",
    **dict.fromkeys(("sampling", "constraint", "grammar", "infill", "stop_token_ids"), ""),
    "response_format": r"(?!\{\}|\[\])",
    "method": "(?i)(autoregressive|jacobi|lookahead|recycling|set.?block|masked.?diffusion)\\b",
    "head": "certified(:|$)",
    "skeleton": "(?i)(always|auto|model|true)$",
}
REFUSED = frozenset(_REFUSED)


def refusal(settings: Mapping[str, Any]) -> str | None:
    asked = [x for x in sorted(REFUSED & settings.keys()) if re.match(_REFUSED[x], str(settings[x]).strip())]
    return f"{asked[0]!r} cannot be set for one row. Remove it. {AS_DATA}" if asked else None


class RowSettings:
    def __init__(self, hint: str = "") -> None:
        """`hint` ends the message about a bad setting."""
        self._hint = hint
        makers: dict[str, Any] = {"schema": lambda text, strict: JsonSchema(json.loads(text), strict)}
        makers["regex"] = lambda text, _: Regex(text)
        self._constraint = functools.lru_cache(_CONSTRAINTS_KEPT)(lambda kind, *given: makers[kind](*given))

    def apply(self, settings: Mapping[str, Any], options: Options, n: int) -> tuple[Options, Any]:
        """Returns the row's options, and its number of samples."""
        try:
            return self._apply(settings, options, n)
        except PdecodeError as error:
            raise type(error)(f"{error} {self._hint}".rstrip()) from None

    def _apply(self, settings: Mapping[str, Any], options: Options, n: int) -> tuple[Options, Any]:
        changes: dict[str, Any] = {}
        for column in sorted(HONOURED & settings.keys()):
            name = _ALIASES.get(column, column)
            value = _READERS[name](name, plain(settings[column]))
            if name in changes and changes[name] != value:
                raise DataError(f"The row gives {name} twice, also as {column}, with different values.")
            changes[name] = value
        if sampling := {name: changes.pop(name) for name in Sampling.traced if name in changes}:
            changes["sampling"] = (options.sampling or Sampling()).updated(**sampling)
        strict = changes.pop("strict_schema", True)
        check_choice("The row's strict_schema", strict, (True, False))
        for kind in ("schema", "regex"):
            if kind in changes and "constraint" in changes:
                raise DataError("The row has both a schema and a regex.")
            if kind in changes:
                changes["constraint"] = self._constraint(kind, str(changes.pop(kind)), strict)
        n = changes.pop("n", n)
        return options.replace(**changes), n
