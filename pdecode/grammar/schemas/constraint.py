"""The constraint that a JSON Schema makes."""

import functools
import json
import os
from typing import Any

from pdecode.checks import check_choice
from pdecode.errors import ConstraintError
from pdecode.files.text import read_text
from pdecode.grammar.cfg import MAX_DEPTH, Builder, Cfg
from pdecode.grammar.constraints import Constraint, checked
from pdecode.grammar.patterns import Pattern
from pdecode.grammar.tables import Wanted

MOST_CHARACTERS, MOST_SYMBOLS = 5_000_000, 300_000
_LISTED = 3  # of the keywords that are left out, in a note


class JsonSchema(Constraint):
    """The output is JSON that is valid under a schema.

    Drafts 3 to 2020-12 are read, each with its own spellings. A schema with no `$schema` may mix those of draft 4 and
    later. A keyword that its draft does not define is passed over, as the standard says, and so are those beside a
    `$ref` up to draft 7. Where that may be a mistake, as with `minlength`, its `notes` and every result's say so.

    | Keywords | How far they are enforced |
    |---|---|
    | `type`, `enum`, `const`, `properties`, `required`, `additionalProperties`, `items`, `prefixItems` | Always. |
    | Lengths, counts of items, numeric bounds, `multipleOf`, `anyOf`, `allOf` | Always. |
    | `$ref` | Within the schema, recursion included. Nothing is fetched. |
    | `pattern`, `patternProperties` | As ECMAScript's, with Unicode classes and named groups. |
    | `format` | Dates, times, durations, addresses, `uri`, `iri`, `uri-template`, JSON pointers and UUIDs. |
    | `oneOf`, `not`, `if`, dependencies | Where the cases differ in types, values, bounds, lengths or keys. |
    | `propertyNames` | As a list, one pattern or a length. |
    | `unevaluatedProperties`, `unevaluatedItems` | Where no other subschema stands beside them. |
    | `minProperties`, `maxProperties` | Where every named key is required, or the count is 1. |
    | `uniqueItems`, `contains` | Never. |

    Patterns may have no lookaround or backreferences, and two of one object's must not overlap. The format `regex` is
    checked at the end, and an unknown one is passed over with a note. A `not` around a pattern, `multipleOf` or `items`
    is not enforced, and nor is a `minProperties` that only free keys could reach, since those may repeat.

    Some valid texts are never written:

    - Properties come in the schema's order, which forced text and tables need. Whitespace comes in runs of at most 20.
    - An integer has no `.0`, a number with bounds no exponent, and a time no leap second.
    - In a `oneOf` of more than 16 objects that a constant property tells apart, that property is always written.
    - Where an object has both named and free keys, Unicode escapes are not allowed, since one could disguise a name.
    - The classes of digits, words and spaces match only what they match in both ECMAScript and Python.

    Args:
        schema: A dict, JSON text, the path of a file, or a Pydantic model. OpenAI's wrapping is taken off. It may have
            5,000,000 characters and be nested 64 deep. Counts of items and properties, and `minLength`, may be 10,000.
        strict: With False, what cannot be enforced token by token is left out, and checked when the text is whole.

    Raises:
        ConstraintError: It is broken or too large; it is a sketch such as `{"name": "string"}`, which would allow
            anything; or it is `strict` and cannot be enforced. The message names the keyword and its place.
    """

    def __init__(self, schema: Any, strict: bool = True) -> None:
        check_choice("strict", strict, (True, False))
        self.strict, source = strict, checked(_as_text(schema), MOST_CHARACTERS)
        _check_depth(schema := json.loads(source))
        try:
            self._compile(schema, source)
        except RecursionError:
            raise ConstraintError("The schema's references are nested too deeply.") from None

    def __repr__(self) -> str:
        return f"JsonSchema({self.source!r}{'' if self.strict else ', strict=False'})"

    def _compile(self, schema: Any, source: str) -> None:
        from pdecode.grammar.schemas import dialects, logic, rewriting

        schema, may_be_strict = dialects.unwrapped(schema)
        dialects.check_is_a_schema(schema)
        document, strict = dialects.Document(schema, source), self.strict and may_be_strict
        self.given, self.notes = document.definitions, tuple(document.notes)
        for looseness in [rewriting.EXACT] if strict else rewriting.LOOSENESS:
            try:
                rewritten = rewriting.Rewritten(logic.Logic(self.given), looseness)
                super().__init__(source, f"start: %json {json.dumps(rewritten.for_llguidance())}")
                break
            except ConstraintError as error:
                if strict or looseness == rewriting.LOOSENESS[-1] or "Unsatisfiable" in str(error):
                    raise
        self.rewritten, self._is_wider = rewritten.definitions, looseness != rewriting.EXACT or bool(rewritten.left_out)
        if self._is_wider:
            left_out = list(dict.fromkeys(rewritten.left_out))
            parts = ", ".join(left_out[:_LISTED] + ["others"] * bool(left_out[_LISTED:])) or "some keywords"
            self.notes += (f"It was decoded under a wider schema, without {parts}, and then validated.",)

    def fault(self, text: bytes) -> str | None:
        return self.fault_of(json.loads(text, parse_int=_integer)) if self._is_wider else None

    def fault_of(self, value: Any) -> str | None:
        from pdecode.grammar.schemas.logic import Logic

        try:
            fault = Logic(self.given).fault(value)
        except (RecursionError, OverflowError):
            fault = "it is too deep or too large to be checked"
        return fault and f"The output is not valid under the schema: {fault}."

    def add_to(self, builder: Builder, wanted: Wanted | None = None) -> int:
        from pdecode.grammar.schemas.reader import read_schema

        return read_schema(builder, self.rewritten, wanted)

    @functools.cached_property
    def cfg(self) -> Cfg:  # type: ignore[override]
        """Where that would be too large, any JSON."""
        from pdecode.grammar.schemas.reader import read_schema

        try:
            builder = Builder(MOST_SYMBOLS, faithful=True)
            return builder.finish(self.add_to(builder))
        except ConstraintError:
            builder = Builder()
            return builder.finish(read_schema(builder, {"0": True}))

    def pattern(self, wanted: Wanted) -> Pattern:
        if self._is_wider:
            raise ConstraintError("Parts of it can only be checked on the host.")
        builder = Builder(wanted.states)
        return builder.written_out(self.add_to(builder, wanted))


def _as_text(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        if isinstance(schema, str | os.PathLike):
            inline = isinstance(schema, str) and schema.lstrip().startswith("{")
            schema = json.loads(schema if inline else read_text(os.fspath(schema)))  # type: ignore[arg-type]
        return json.dumps(schema, allow_nan=False, ensure_ascii=False)
    except json.JSONDecodeError as error:
        raise ConstraintError(
            f"The schema is not JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from None
    except RecursionError:
        raise ConstraintError(f"The schema is nested more than {MAX_DEPTH} deep.") from None
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"The schema cannot be read: {error}") from None


def _check_depth(value: Any, depth: int = 0) -> None:
    """A map of properties is no level of its own."""
    if depth > MAX_DEPTH:
        raise ConstraintError(f"The schema is nested more than {MAX_DEPTH} deep.")
    for key, part in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        _check_depth(part, depth + (key not in ("properties", "anyOf", "allOf", "oneOf")))


def _integer(text: str) -> float:
    """Python refuses to read one of thousands of digits."""
    return int(text) if len(text) < 4000 else float(text)
