"""Says "not this schema" without `not`: as the ways in which a value can break it."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from pdecode.grammar.schemas import logic
from pdecode.grammar.schemas.logic import KEYWORDS, TYPES, Case, Logic, Schema, all_of, any_of, every

_DEEPEST, _MOST_WAYS = 8, 128
_OPPOSITE = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE |= {second: first for first, second in _OPPOSITE.items()}
_TYPE_OF = {keyword: kind for kind, keywords in KEYWORDS.items() for keyword in keywords}


class Unsayable(Exception):
    """llguidance has no keywords for it."""


def without_any(proofs: Logic, context: list[Schema], schemas: list[Schema], depth: int = 0) -> list[Schema]:
    """Alternatives that, among the values of the `context`, leave just those that satisfy none of the `schemas`."""
    ways: list[list[Schema]] = [[]]
    for schema in schemas:
        extended = ((way, more) for way in ways for more in _without(proofs, [*context, *way], schema, depth))
        ways = [way if more is True else [*way, more] for way, more in extended]
        if len(ways) > _MOST_WAYS:
            raise Unsayable
    return list(map(all_of, ways))


def _without(proofs: Logic, context: list[Schema], schema: Schema, depth: int) -> list[Schema]:
    if schema is False or proofs.empty([*context, schema]):
        return [True]
    case = proofs.certain(context)
    if schema is True or any(schema is part for part in case):
        return []
    if (values := proofs.values(case)) is not None:
        kept = [value for value in values if not proofs.holds(schema, value)]
        return [{"enum": kept}] if kept else []
    if depth > _DEEPEST or proofs.exhausted:
        raise Unsayable
    types, ways = logic.types_of(case), list[Schema]()
    for keyword, value in schema.items():
        kind = _TYPE_OF.get(keyword)
        if not kind or ("integer" if kind == "number" else kind) in types:
            found = _Breaking(proofs, context, case, depth + 1).ways(schema, keyword, value)
            ways += [{"type": kind, **way} if kind else way for way in found]  # type: ignore[dict-item]
    return [way for way in ways if not proofs.empty([*context, way])]


class _Breaking:
    def __init__(self, proofs: Logic, context: list[Schema], case: Case, depth: int) -> None:
        self._proofs, self._context, self._case, self._depth = proofs, context, case, depth

    def ways(self, schema: dict[str, Any], keyword: str, value: Any) -> Iterator[Schema]:
        """Yields the ways of breaking one keyword."""
        case = self._case
        if keyword in ("allOf", "$ref"):
            for part in value if keyword == "allOf" else [self._proofs.target(value)]:
                yield from self._none_of(self._context, [part])
        elif keyword in ("anyOf", "oneOf"):
            yield from self._none_of(self._context, value)
            yield from ({"allOf": list(pair)} for pair in itertools.combinations(value, 2) if keyword == "oneOf")
        elif keyword == "not":
            yield value
        elif keyword == "type":
            if (others := set(TYPES) - logic.types_of([schema])) & logic.types_of(case) & {"number"} and (
                "integer" not in others
            ):
                raise Unsayable
            yield {"type": [kind for kind in TYPES if kind in others and (kind != "number" or "integer" in others)]}
        elif keyword in ("enum", "const"):
            yield from _other_values(case, value if keyword == "enum" else [value])
        elif keyword in _OPPOSITE:
            yield {_OPPOSITE[keyword]: value}
        elif re.fullmatch("(min|max)(Length|Items|Properties)", keyword):
            if keyword.startswith("max") or value:
                opposite, step = ("min", 1) if keyword.startswith("max") else ("max", -1)
                yield {opposite + keyword[3:]: value + step}
        elif keyword == "required":
            yield from ({"properties": {name: False}} for name in value)
        elif keyword == "properties":
            yield from self._members(value)
        elif keyword == "additionalProperties" and value is not True:
            yield from self._members({name: value for name in self._names() if not _names(schema, name)})
        elif keyword == "prefixItems":
            for index, part in enumerate(value):
                other = any_of(self._none_of(logic.of_item(case, index), [part]))
                yield {"minItems": index + 1, "prefixItems": [True] * index + [other]}
        elif keyword == "items":
            longest = max(map(len, every([*case, schema], "prefixItems")), default=0)
            places = range(len(schema.get("prefixItems", ())), longest + 1)
            if any(self._none_of(logic.of_item(case, index), [value]) for index in places):
                raise Unsayable
        elif keyword not in ("$comment", "additionalProperties") and not self._is_given(keyword, value):
            raise Unsayable

    def _is_given(self, keyword: str, value: Any) -> bool:
        plain = keyword in ("pattern", "format", "multipleOf", "uniqueItems")
        return plain and (value is False or value in every(self._case, keyword))

    def _none_of(self, context: list[Schema], schemas: list[Schema]) -> list[Schema]:
        return without_any(self._proofs, context, schemas, self._depth)

    def _members(self, named: dict[str, Schema]) -> Iterator[Schema]:
        for name, part in named.items():
            if (other := any_of(self._none_of(logic.of_member(self._case, name), [part]))) is not False:
                yield {"required": [name], **({} if other is True else {"properties": {name: other}})}

    def _names(self) -> list[str]:
        """Returns all that an object may have here."""
        for schema in self._case:
            if schema.get("additionalProperties") is False and not schema.get("patternProperties"):
                return list(schema.get("properties", ()))
        raise Unsayable


def _names(schema: dict[str, Any], name: str) -> bool:
    return name in schema.get("properties", ()) or any(re.search(x, name) for x in schema.get("patternProperties", ()))


def _other_values(case: Case, values: list[Any]) -> Iterator[Schema]:
    texts = [value for value in values if isinstance(value, str)]
    numbers = sorted({value for value in values if type(value) in (int, float)})
    for kind, python in (("array", list), ("object", dict)):
        if not any(isinstance(value, python) for value in values):
            yield {"type": kind}
        elif kind in logic.types_of(case):
            raise Unsayable
    yield {"enum": [other for other in (None, True, False) if not any(other is value for value in values)]}
    yield {"type": "string", **({"pattern": f"^{_none_of_these(texts)}$"} if texts else {})}
    for low, high in itertools.pairwise([None, *numbers, None]):
        ends = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        yield {"type": "number", **{keyword: end for keyword, end in ends.items() if end is not None}}


def _none_of_these(texts: list[str]) -> str:
    """Returns a pattern that follows their trie, and leaves it or stops short."""
    firsts = sorted({text[0] for text in texts if text})
    leaves = rf"[^{''.join(map(re.escape, firsts))}][\s\S]*" if firsts else r"[\s\S]+"
    follows = (re.escape(first) + _none_of_these([x[1:] for x in texts if x[:1] == first]) for first in firsts)
    return f"(?:{'|'.join([leaves, *follows, *[''] * ('' not in texts)])})"
