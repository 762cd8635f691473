"""Checks a JSON Schema's keywords, and rewrites it so that llguidance admits only what every validator accepts."""

import math
import operator
import re
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.cfg import MAX_DEPTH

_ANNOTATIONS = {"$comment", "$schema", "title", "description", "default", "examples", "example", "deprecated"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema", "discriminator"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_VALUES = {"$id", "$anchor", "$ref", "type", "enum", "const", "required", "format", "pattern", "multipleOf"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_VALUES |= _BOUNDS.keys() | _COUNTS
_SCHEMAS = {"items", "additionalProperties"}
_SCHEMA_LISTS = {"prefixItems", "anyOf", "allOf", "oneOf"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_WHITESPACE = r"[ \t\r\n]{1,20}"  # bounded, or a model that likes whitespace would never get on
_MOST, _MOST_CHARACTERS = 10_000, 2**31 - 1
_MARGIN = 1e-12  # 0.99999999999999999 is below 1 as text, but not as a double
_WHOLE_FROM = 1e10  # where the margin would reach the digits before the point


class CheckedSchema:
    def __init__(self, schema: Any) -> None:
        self._mixes_keys = False  # whether some object has both free keys and keys with a schema of their own
        self.schema = self._walk({} if schema is True else schema, "#", 0)
        if self.schema is False:
            raise ConstraintError("No value satisfies the schema `false`.")

    @property
    def options(self) -> dict[str, Any]:
        """For llguidance, which would take the key "\\u0061" for another key than "a"."""
        escapes = (
            {"json_allowed_escapes": 'nrbtf\\"'} if self._mixes_keys else {"json_allow_general_unicode_escapes": True}
        )
        return {"whitespace_pattern": _WHITESPACE, **escapes}

    def _walk(self, schema: Any, path: str, depth: int) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ConstraintError(f"The schema at {path} must be an object or a boolean.")
        _check_depth(None, depth)
        walked = {}
        for keyword, value in schema.items():
            if keyword in _ANNOTATIONS or keyword.startswith("x-") or (keyword == "uniqueItems" and value is False):
                continue
            walked[keyword] = self._value(keyword, value, f"{path}/{keyword}", depth + 1)
        if not isinstance(walked.get("required", []), list):
            raise ConstraintError(f"The keyword 'required' at {path} must be a list of names.")
        if walked.get("additionalProperties") is not False or "patternProperties" in walked:
            self._mixes_keys |= bool(walked.keys() & {"properties", "patternProperties", "required"})
            if walked.get("minProperties", 0) > max(len(walked.get("required", ())), 1):
                raise ConstraintError(
                    f"The keyword 'minProperties' at {path} is not supported with free keys, which may repeat."
                )
        return walked if walked.get("type") == "integer" else _with_sound_bounds(walked)

    def _value(self, keyword: str, value: Any, path: str, depth: int) -> Any:
        if keyword in _SCHEMAS:
            return self._walk(value, path, depth)
        if keyword in _SCHEMA_LISTS and isinstance(value, list):
            return [self._walk(part, f"{path}/{at}", depth) for at, part in enumerate(value)]
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            rename = _portable if keyword == "patternProperties" else str
            return {rename(name): self._walk(part, f"{path}/{name}", depth) for name, part in value.items()}
        if keyword not in _VALUES:
            known = keyword in _SCHEMA_LISTS | _SCHEMA_MAPS
            raise ConstraintError(
                f"The keyword {keyword!r} at {path} {'is malformed' if known else 'is not supported'}."
            )
        _check_depth(value, depth - 1)
        if keyword == "$ref" and not str(value).startswith("#"):
            raise ConstraintError(f"The '$ref' at {path} points outside the schema, to {value!r}. Nothing is fetched.")
        if keyword in _COUNTS:
            if type(value) not in (int, float) or not math.isfinite(value) or value < 0 or value != int(value):
                raise ConstraintError(f"The keyword {keyword!r} at {path} must be a whole number.")
            if value > (limit := _MOST_CHARACTERS if keyword == "maxLength" else _MOST):
                raise ConstraintError(f"The keyword {keyword!r} at {path} is past the limit of {limit:,}.")
            return int(value)
        return _portable(value) if keyword == "pattern" else value


def _check_depth(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ConstraintError(f"The schema is nested more than {MAX_DEPTH} deep.")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_depth(part, depth + 1)


def _with_sound_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    bounds = {keyword: value for keyword, value in schema.items() if keyword in _BOUNDS and type(value) in (int, float)}
    for keyword, inward in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
        if keyword in bounds and abs(bound := bounds[keyword]) < _WHOLE_FROM:
            schema = {**schema, keyword: float(f"{bound + inward * _MARGIN * 10 ** len(str(int(abs(bound)))):.15g}")}
    if schema.get("type") != "number" or schema.keys() - bounds.keys() != {"type"}:
        return schema
    # llguidance misses the numbers that a bound's digits begin with: under a maximum of 0.75 it refuses 0.7.
    spellings = [repr(schema[keyword]) for keyword in bounds if re.fullmatch(r"-?\d+\.\d+", repr(schema[keyword]))]
    starts = {float(text[:end]) for text in spellings for end in range(text.index(".") + 2, len(text))}
    missed = sorted(x for x in starts if all(_BOUNDS[keyword](x, bound) for keyword, bound in bounds.items()))
    return {"anyOf": [schema, {"enum": missed}]} if missed else schema


def _portable(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise ConstraintError(f"The keyword 'pattern' must be a string, not {pattern!r:.60}.")
    return f"^(?:{patterns.to_rust(patterns.parse(pattern, search=True))})$"
