"""Finds the constraint that a body asks for. Its strings are always the constraint itself, and never a path."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from pdecode.errors import ConstraintError, DataError, SettingError, failures_named
from pdecode.grammar import Choice, Constraint, Grammar, JsonSchema, Regex
from pdecode.openai.bodies import Body, ChoicesBody, ResponsesBody, StructuredOutputs

_CONSTRAINTS_KEPT = 32
_ANY_OBJECT = {"type": "object"}
_MAKERS: dict[str, Any] = {
    "json": JsonSchema,
    "wider json": functools.partial(JsonSchema, strict=False),
    "regex": Regex,
    "choice": Choice,
    "grammar": Grammar.from_text,
}


def has_a_constraint(body: Body) -> bool:
    """Returns whether the body asks for one, without compiling it."""
    return any(_asked_for(body))


def constraint_of(body: Body) -> Constraint | None:
    if len(asked := list(_asked_for(body))) > 1:
        raise SettingError("The body asks for several constraints, and an answer can have only one.")
    for kind, source in asked:
        if kind == "json" and isinstance(source, str):
            with failures_named(ConstraintError, "A schema that is given as a string must be JSON"):
                source = json.loads(source)
            if not isinstance(source, dict):
                raise ConstraintError("A schema must be an object.")
        return _compiled(kind, json.dumps(source))
    return None


@functools.lru_cache(_CONSTRAINTS_KEPT)
def _compiled(kind: str, source: str) -> Constraint:
    return _MAKERS[kind](json.loads(source))


def _asked_for(body: Body) -> Iterator[tuple[str, Any]]:
    """Yields the kind and the source of each."""
    own = body.structured_outputs or StructuredOutputs.model_validate({})
    sources = [("json", own.definition), ("regex", own.regex), ("choice", own.choice), ("grammar", own.grammar)]
    sources += [("json", _ANY_OBJECT)] * bool(own.json_object)
    if isinstance(body, ChoicesBody):
        sources += [(kind, getattr(body, f"guided_{kind}")) for kind in ("json", "regex", "choice", "grammar")]
        if form := body.response_format:
            yield from _of_format(form.type, form.json_schema)
    elif isinstance(body, ResponsesBody) and body.text.format:
        yield from _of_format(body.text.format.type, body.text.format)
    yield from (pair for pair in sources if pair[1] is not None)


def _of_format(kind: str, named: Any) -> Iterator[tuple[str, Any]]:
    if kind == "json_object":
        yield "json", _ANY_OBJECT
    elif kind == "json_schema":
        if named is None or named.definition is None:
            raise DataError(
                "A response_format or a text's format of the type json_schema needs an object as its schema."
            )
        yield "json" if named.strict else "wider json", named.definition
