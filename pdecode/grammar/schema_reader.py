"""A JSON Schema as a grammar for the hole checker and the search for endings.

It accepts at least what llguidance does, with properties in the same order. Numeric ranges, formats and upper limits
are left to llguidance, which has the last word on every token.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.cfg import Builder, Cfg
from pdecode.grammar.patterns import EVERYTHING, Chars, Concat, Either, Pattern, Ranges, Repeat, literal

Schemas = list[dict[str, Any]]  # all of which a value must satisfy

_TYPES = ("integer", "number", "string", "boolean", "null", "array", "object")
_ESCAPED: Ranges = ((0, 31), (34, 34), (92, 92))
_INTEGER = r"-?(0|[1-9][0-9]*)"


def read_schema(schema: Any) -> Cfg:
    reader = _Reader(schema)
    try:
        return reader.builder.finish(reader.value([schema]))
    except RecursionError:
        raise ConstraintError("The schema's references are nested too deeply.") from None


def _in_string(ranges: Ranges) -> Pattern:
    """The ways in which JSON spells one of these characters."""
    if ranges == EVERYTHING:
        return Either((Chars(patterns.subtract(ranges, _ESCAPED)), patterns.parse(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')))
    special = [chr(code) for low, high in patterns.intersect(ranges, _ESCAPED) for code in range(low, high + 1)]
    escapes = [literal(json.dumps(char)[1:-1]) for char in special if char in '"\\\b\f\n\r\t']
    if (special and special[0] < " ") or patterns.intersect(ranges, ((127, 127),)):
        escapes.append(patterns.parse(r"\\u00[017][0-9a-fA-F]"))
    plain = Chars(patterns.subtract(ranges, _ESCAPED))
    return Either((plain, *escapes)) if escapes else plain


class _Reader:
    def __init__(self, root: Any) -> None:
        self.builder, self._root = Builder(), root
        self.builder.ignored = patterns.parse(r"[ \t\r\n]")
        self._rules: dict[tuple[int, ...], int] = {}

    def value(self, schemas: list[Any]) -> int:
        schemas = [schema for schema in schemas if schema is not True and schema != {}]
        key = tuple(dict.fromkeys(map(id, schemas)))
        if key not in self._rules:
            rule = self._rules[key] = self.builder.rule()
            for case in self._cases(schemas, []):
                for symbol in self._alternatives(case):
                    self.builder.add(rule, symbol)
        return self._rules[key]

    def _cases(self, todo: list[Any], done: Schemas, entered: frozenset[int] = frozenset()) -> Iterator[Schemas]:
        """Follows `$ref` and `allOf`, and splits at `anyOf` and `oneOf`, in the order in which they are written."""
        self.builder.spend(1)
        if not todo:
            yield done
            return
        schema, *rest = todo
        if isinstance(schema, tuple):  # one keyword of a schema that has been entered
            keyword, value = schema
            if keyword == "self":
                yield from self._cases(rest, [*done, value], entered)
            for branch in {"$ref": [[self._target(value)]], "allOf": [value], "self": []}.get(keyword, zip(value)):
                yield from self._cases([*branch, *rest], done, entered)
        elif schema is True or id(schema) in entered:
            yield from self._cases(rest, done, entered)
        elif schema is not False:
            steps = [(k, v) for k, v in schema.items() if k in ("$ref", "allOf", "anyOf", "oneOf", "properties")]
            steps = [("self", schema) if k == "properties" else (k, v) for k, v in steps]
            steps += [] if "properties" in schema else [("self", schema)]
            yield from self._cases([*steps, *rest], done, entered | {id(schema)})

    def _target(self, reference: Any) -> Any:
        """What a JSON pointer names. Anything else, such as an anchor, may be any value."""
        if not isinstance(reference, str) or reference[:2] not in ("#", "#/"):
            return True
        node = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, ValueError, TypeError):
            return True
        return node if isinstance(node, dict | bool) else True

    def _alternatives(self, schemas: Schemas) -> list[int]:
        for schema in schemas:
            if "const" in schema or "enum" in schema:
                return [self._constant(value) for value in ([schema["const"]] if "const" in schema else schema["enum"])]
        types = set(_TYPES)
        for named in (schema["type"] for schema in schemas if "type" in schema):
            named = {named} if isinstance(named, str) else set(named)
            types &= named | ({"integer"} if "number" in named else set())
        plain = {"integer": _INTEGER, "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"}
        plain |= {"boolean": "true|false", "null": "null"}
        built = {"string": self._string, "array": self._array, "object": self._object}
        return [
            self.builder.terminal(patterns.parse(plain[name])) if name in plain else built[name](schemas)
            for name in _TYPES
            if name in types
        ]

    def _text(self, text: str) -> int:
        return self.builder.terminal(literal(text))

    def _quoted(self, content: Pattern) -> int:
        return self.builder.terminal(Concat((literal('"'), patterns.map_chars(content, _in_string), literal('"'))))

    def _constant(self, value: Any) -> int:
        if isinstance(value, str):
            return self._quoted(literal(value))
        if not isinstance(value, list | dict):
            return self._text(json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value))
        if isinstance(value, list):
            members, brackets = [[self._constant(item)] for item in value], "[]"
        else:
            members, brackets = (
                [[self._constant(k), self._text(":"), self._constant(v)] for k, v in value.items()],
                "{}",
            )
        inner = [symbol for member in members for symbol in (self._text(","), *member)][1:]
        return self.builder.rule((self._text(brackets[0]), *inner, self._text(brackets[1])))

    def _string(self, schemas: Schemas) -> int:
        for schema in schemas:
            if "pattern" in schema:
                return self._quoted(patterns.parse(schema["pattern"], search=True))
        return self._quoted(Repeat(Chars(EVERYTHING), _largest(schemas, "minLength"), None))

    def _array(self, schemas: Schemas) -> int:
        def item(index: int) -> int:
            fixed = [schema.get("prefixItems", [])[index:] for schema in schemas]
            return self.value([first[0] if first else s.get("items", True) for s, first in zip(schemas, fixed)])

        builder, comma, least = self.builder, self._text(","), _largest(schemas, "minItems")
        count = max([least, 1, *(len(schema.get("prefixItems", [])) for schema in schemas)])
        rest = builder.repeat(builder.rule((comma, item(count))), 0, None)
        for index in reversed(range(count)):
            rest = builder.rule((*[comma][:index], item(index), rest), *[()] * (index >= least))
        return builder.rule((self._text("["), rest, self._text("]")))

    def _object(self, schemas: Schemas) -> int:
        def others(schema: dict[str, Any]) -> Any:
            return "patternProperties" in schema or schema.get("additionalProperties", True)

        builder, comma, colon = self.builder, self._text(","), self._text(":")
        required = [name for schema in schemas for name in schema.get("required", [])]
        names = dict.fromkeys([*(name for schema in schemas for name in schema.get("properties", {})), *required])
        free = builder.rule((self._string([]), colon, self.value([others(schema) for schema in schemas])))
        # What may follow once a member has been written, and what may come when none has.
        later = builder.repeat(builder.rule((comma, free)), 0, None)
        first = builder.rule((), (free, later))
        for name in reversed(names):
            value = self.value([schema.get("properties", {}).get(name, others(schema)) for schema in schemas])
            member, optional = (self._constant(name), colon, value, later), name not in required
            first, later = (
                builder.rule(member, *[(first,)] * optional),
                builder.rule((comma, *member), *[(later,)] * optional),
            )
        return builder.rule((self._text("{"), first, self._text("}")))


def _largest(schemas: Schemas, keyword: str) -> int:
    return max((int(schema.get(keyword, 0)) for schema in schemas), default=0)
