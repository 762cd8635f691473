"""What can be proved about schemas in the dialect of `dialects`. A list of them means that all hold."""

import functools
import json
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.automata import DEAD, Automaton
from pdecode.grammar.schemas.ecma import as_python

Schema = dict[str, Any] | bool
Case = list[dict[str, Any]]  # schemas of which only the keywords for their own value are still to be read

DEFINED = "#/$defs/"
ROOT = {"$ref": f"{DEFINED}0"}
TYPES = "integer", "number", "string", "boolean", "null", "array", "object"
BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
KEYWORDS = {
    "number": (*BOUNDS, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("prefixItems", "items", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": ("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
}
KEYWORDS["object"] += "required", "minProperties", "maxProperties"
_ONE = {"items", "contains", "unevaluatedItems", "not", "propertyNames"}
_ONE |= {"additionalProperties", "unevaluatedProperties"}
_STEPS, _ALL_STEPS = 4_000, 400_000  # of one proof, and of all; then nothing more is proved
_VALIDATION = 5  # steps
_REGEXES = jsonschema.FormatChecker(())
_REGEXES.checks("regex", ConstraintError)(lambda text: not isinstance(text, str) or as_python(text) is not None)


class _TooLong(Exception):
    pass


def with_subschemas(schema: dict[str, Any], change: Callable[..., Schema]) -> dict[str, Any]:
    """`change` is given each, and the steps that lead to it."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _ONE:
            changed[keyword] = change(value, keyword)
        elif keyword in ("prefixItems", "allOf", "anyOf", "oneOf"):
            changed[keyword] = [change(part, keyword, at) for at, part in enumerate(value)]
        elif keyword in ("properties", "patternProperties", "$defs"):
            changed[keyword] = {name: change(part, keyword, name) for name, part in value.items()}
    return changed


def any_of(schemas: list[Schema]) -> Schema:
    kept = [schema for schema in schemas if schema is not False]
    return True if any(x is True for x in kept) else {"anyOf": kept} if kept[1:] else kept[0] if kept else False


def all_of(schemas: list[Schema]) -> Schema:
    kept = [schema for schema in schemas if schema is not True]
    return False if any(x is False for x in kept) else {"allOf": kept} if kept[1:] else kept[0] if kept else True


def types_of(case: Case) -> set[str]:
    """Returns the types that a case allows. Where it has "number" it has "integer" too."""
    types = set(TYPES)
    for named in (schema["type"] for schema in case if "type" in schema):
        named = {named} if isinstance(named, str) else set(named)
        types &= named | ({"integer"} if "number" in named else set())
    return types


def every(case: Case, keyword: str) -> list[Any]:
    return [schema[keyword] for schema in case if keyword in schema]


def counts(case: Case, what: str) -> tuple[int, int | None]:
    return max(every(case, f"min{what}"), default=0), min(every(case, f"max{what}"), default=None)


def required(case: Case) -> list[str]:
    return [name for names in every(case, "required") for name in names]


def of_member(case: Case, name: str) -> list[Schema]:
    found = []
    for schema in case:
        own = [schema["properties"][name]] if name in schema.get("properties", ()) else []
        own += [part for pattern, part in schema.get("patternProperties", {}).items() if re.search(pattern, name)]
        found += own or [schema.get("additionalProperties", True)]
    return [part for part in found if part is not True]


def of_item(case: Case, index: int) -> list[Schema]:
    found = ((schema.get("prefixItems", [])[index : index + 1] or [schema.get("items", True)])[0] for schema in case)
    return [part for part in found if part is not True]


def listed(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def listed_keys(case: Case) -> frozenset[Any] | None:
    """Returns hashable stand-ins for at least all the values that a case allows, if it lists them."""
    lists = (values for schema in case if (values := listed(schema)) is not None)
    return next((frozenset(map(_key, values)) for values in lists), None)


class Logic:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions, self._steps, self._limit = definitions, 0, 0
        self._validator = jsonschema.Draft202012Validator({"$defs": definitions, **ROOT}, format_checker=_REGEXES)
        self._keys: dict[int, tuple[Any, dict[Any, Any]]] = {}

    def target(self, reference: str) -> Schema:
        return self._definitions[reference.removeprefix(DEFINED)]

    @property
    def exhausted(self) -> bool:
        return self._steps >= _ALL_STEPS

    def holds(self, schema: Schema, value: Any) -> bool:
        self._steps += _VALIDATION
        return self._validator.evolve(schema=schema).is_valid(value)

    def fault(self, value: Any) -> str | None:
        """Returns why the root schema refuses a value, or None."""
        error = jsonschema.exceptions.best_match(self._validator.iter_errors(value))
        return error and f"at {error.json_path:.80}, {error.message:.200}"

    def cases(self, schemas: list[Schema], spend: Callable[[int], None], split: bool = True) -> Iterator[Case]:
        """Follows `$ref` and `allOf`, and splits at `anyOf` and `oneOf`, in the order in which they are written."""
        branches: list[tuple[list[Any], Case, set[int]]] = [(schemas[::-1], [], set())]
        while branches:
            todo, case, entered = branches.pop()
            while todo and (schema := todo.pop()) is not False:
                spend(1)
                if isinstance(schema, list):
                    spend(len(schema) * (1 + len(case) // 8))
                    branches += [([*todo, part], [*case], {*entered}) for part in schema[::-1]]
                    break
                if schema is not True and id(schema) not in entered:
                    entered.add(id(schema))
                    case.append(schema)
                    todo += [schema[keyword] for keyword in ("oneOf", "anyOf") if split and keyword in schema]
                    todo += schema.get("allOf", [])[::-1] + [self.target(x) for x in every([schema], "$ref")]
            else:
                if not schemas or schema is not False:
                    yield case

    def certain(self, schemas: list[Schema]) -> Case:
        """Returns the parts that hold whichever branches are taken."""
        case: Case = next(self.cases(schemas, lambda _: None, split=False), [{"type": []}])
        self._steps += len(case)
        return case

    def values(self, case: Case) -> list[Any] | None:
        """Returns all the values that a case allows, if it lists them."""
        if not (lists := [self._by_key(schema) for schema in case if listed(schema) is not None]):
            return None
        common = [value for key, value in min(lists, key=len).items() if all(key in other for other in lists)]
        passed_over = {"$comment", "enum", "$ref", "allOf", "anyOf", "oneOf"}
        rest = [{k: x for k, x in schema.items() if k not in passed_over} for schema in case] if common else []
        checks = [self._validator.evolve(schema=schema) for schema in rest if schema]
        self._steps += len(common) * len(checks) * _VALIDATION
        return [value for value in common if all(check.is_valid(value) for check in checks)]

    def empty(self, schemas: list[Schema]) -> bool:
        """Returns True only if no value satisfies the schemas."""
        self._limit = min(self._steps + _STEPS, _ALL_STEPS)
        try:
            return self._empty(schemas, ())
        except (_TooLong, RecursionError):
            return False

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._limit:
            raise _TooLong

    def _by_key(self, schema: dict[str, Any]) -> dict[Any, Any]:
        if id(schema) not in self._keys:
            self._keys[id(schema)] = schema, {_key(value): value for value in listed(schema) or ()}
        return self._keys[id(schema)][1]

    def _empty(self, schemas: list[Schema], around: tuple[set[int], ...]) -> bool:
        """A value that must hold another of its own kind would never end."""
        if (own := set(map(id, schemas))) in around:
            return True
        return all(self._empty_case(case, (*around, own)) for case in self.cases(schemas, self._spend))

    def _empty_case(self, case: Case, around: tuple[set[int], ...]) -> bool:
        if not (types := types_of(case)):
            return True
        if (values := self.values(case)) is not None:
            return not values
        if types & {"null", "boolean"} or ("integer" in types and not _no_number(case)):
            return False
        if "string" in types and not (_crossed(case, "Length") or _no_text(frozenset(every(case, "pattern")))):
            return False
        if "array" in types and not _crossed(case, "Items"):
            distinct = 1 + max(map(len, every(case, "prefixItems")), default=0)
            items = (of_item(case, index) for index in range(min(counts(case, "Items")[0], distinct)))
            if not any(self._empty(item, around) for item in items if item):
                return False
        if "object" not in types or _crossed(case, "Properties"):
            return True
        self._spend(len(required(case)) * len(case) // 8)
        members = [member for name in dict.fromkeys(required(case)) if (member := of_member(case, name))]
        members.sort(key=lambda member: not any(x is False or listed(x) for x in member))  # type: ignore[arg-type]
        return any(self._empty(member, around) for member in members)


def _key(value: Any) -> Any:
    """Returns equal for values that JSON Schema takes to be equal."""
    if isinstance(value, list):
        return "array", *map(_key, value)
    if isinstance(value, dict):
        return frozenset((name, _key(part)) for name, part in value.items())
    return (json.dumps(value),) if isinstance(value, bool) else value


def _crossed(case: Case, what: str) -> bool:
    least, most = counts(case, what)
    return most is not None and least > most


def _no_number(case: Case) -> bool:
    bounds = [(bound, keyword) for keyword in BOUNDS for bound in every(case, keyword)]
    lows, highs = ([pair for pair in bounds if pair[1].lower().endswith(end)] for end in ("minimum", "maximum"))
    return any(not (BOUNDS[a](high, low) and BOUNDS[b](low, high)) for low, a in lows for high, b in highs)


@functools.lru_cache(maxsize=256)
def _no_text(sources: frozenset[str]) -> bool:
    if len(sources) < 2:
        return False
    try:
        return Automaton(patterns.Both(tuple(patterns.parse(x, search=True) for x in sorted(sources)))).start == DEAD
    except ConstraintError:
        return False
