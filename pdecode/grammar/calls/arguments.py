"""A tool's schema as the grammar of its arguments, in which the members of every object may come in any order.

llguidance's own reading of a schema fixes their order, so a model that wrote a later one first could never go back to
the one that it skipped. Here it reads only the strings and numbers. What this grammar cannot enforce, it allows: every
call is validated once it is whole.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.calls import syntaxes
from pdecode.grammar.calls.syntaxes import Json, Layout
from pdecode.grammar.cfg import Builder, Unordered
from pdecode.grammar.constraints import validated
from pdecode.grammar.patterns import EVERYTHING, Both, Chars, Concat, Either, Pattern, Repeat, literal
from pdecode.grammar.schemas import logic
from pdecode.grammar.schemas.logic import BOUNDS, KEYWORDS, ROOT, Case, Logic, Schema, every
from pdecode.grammar.schemas.numbers import spelled
from pdecode.grammar.schemas.reader import ANY_TEXT, PLAIN_SCALARS, items_rule
from pdecode.grammar.schemas.rewriting import portable

_SCALAR_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_LONGEST_COUNTED = 256  # characters of a string that is not in JSON
_NEAR_ZERO = 1e-9  # rewriting moves an exclusive bound of 0 by less

MemberRule = Callable[[list[Schema], str | None], int]  # for the value of a member, given its name if it has one


class Arguments:
    """Adds the rules for one rewritten schema to a grammar."""

    def __init__(self, builder: Builder, definitions: dict[str, Schema], syntax: Json) -> None:
        self._builder, self._proofs, self._syntax = builder, Logic(definitions), syntax
        self._rules: dict[tuple[int, ...], tuple[int, list[Schema]]] = {}  # which keeps the schemas behind the ids

    def members(self, layout: Layout) -> int:
        """Returns the rule for all of a call's arguments."""
        return self._builder.rule(*((self._object(case, layout, self._value),) for case in self._roots))

    def bare_members(self, layout: Layout, end: str) -> int:
        """Returns the symbol of members whose values run up to `end`, and have no quotes if they are strings."""
        value = functools.partial(self._bare_value, end)
        return self._builder.rule(*((self._object(case, layout, value),) for case in self._roots))

    @functools.cached_property
    def _roots(self) -> list[Case]:
        objects = (case for case in self._cases([ROOT]) if "object" in logic.types_of(case))
        return [own for case in objects for own in self._spelled_out(case)]

    def _value(self, schemas: list[Schema], name: str | None = None) -> int:
        if (key := tuple(map(id, schemas))) not in self._rules:
            rule = self._builder.rule()
            self._rules[key] = rule, schemas
            for case in self._cases(schemas):
                for symbol in self._alternatives(case):
                    self._builder.add(rule, symbol)
        return self._rules[key][0]

    def _bare_value(self, end: str, schemas: list[Schema], name: str | None) -> int:
        """A bare string can look like anything, and the lexer would follow only it. So beside one, a value is free."""
        builder, cases = self._builder, list(self._cases(schemas))
        free, ways = Concat((syntaxes.without(end), literal(end))), list[tuple[int, ...]]()
        rivals = [schemas] if name is None else [logic.of_member(root, name) for root in self._roots]
        types = self._unlisted_types(schemas)
        if types - {"string"} and any("string" in self._unlisted_types(own) for own in rivals):
            return builder.terminal(free)
        for case in cases:
            values, own = self._proofs.values(case), logic.types_of(case)
            if values is None:
                values = [True, False] * ("boolean" in own) + [None] * ("null" in own)
                if "string" in own:
                    limits = (Concat((limit, literal(end))) for limit in _limits_of_a_string(case))
                    ways.append((builder.terminal(Both((free, *limits)), wider=free),))
                elif own & types:
                    rest = self._alternatives([*case, {"type": sorted(own & types)}])
                    ways += [(symbol, builder.terminal(literal(end))) for symbol in rest]
            for value in values:
                if isinstance(value, list | dict):
                    ways.append((self._value([_schema_of(value)]), builder.terminal(literal(end))))
                else:
                    text = literal(value) if isinstance(value, str) else self._constant(value)
                    ways.append((builder.terminal(Concat((text, literal(end)))),))
        return builder.rule(*ways)

    def _unlisted_types(self, schemas: list[Schema]) -> set[str]:
        """Returns the types of which the schemas allow more values than they, or JSON itself, list."""
        unlisted = (case for case in self._cases(schemas) if self._proofs.values(case) is None)
        return set[str]().union(*map(logic.types_of, unlisted)) - {"boolean", "null"}

    def _cases(self, schemas: list[Schema]) -> Iterator[Case]:
        return self._proofs.cases(schemas, self._builder.spend)

    def _spelled_out(self, case: Case) -> list[Case]:
        """Returns a case for each object that it lists, or the case itself if it lists none."""
        values = self._proofs.values(case)
        return [case] if values is None else [[_schema_of(value)] for value in values if isinstance(value, dict)]

    def _alternatives(self, case: Case) -> list[int]:
        types, terminal = logic.types_of(case), self._builder.terminal
        if (values := self._proofs.values(case)) is not None:
            scalars = tuple(self._constant(value) for value in values if not isinstance(value, list | dict))
            others = (self._value([_schema_of(value)]) for value in values if isinstance(value, list | dict))
            return [*([terminal(Either(scalars))] if scalars else []), *others]
        constants = [True, False] * ("boolean" in types) + [None] * ("null" in types)
        symbols = [terminal(self._constant(value)) for value in constants]
        if "integer" in types:
            kind = "number" if "number" in types else "integer"
            symbols.append(number := self._scalar(kind, case, patterns.parse(PLAIN_SCALARS[kind])))
            if kind == "number" and number >= 0 and _reaches_zero(case):  # llguidance gives a bounded one no exponent
                symbols.append(self._builder.rule((number, terminal(patterns.parse("[eE]-[0-9]{1,2}")))))
        if "string" in types:
            symbols.append(self._string(case))
        if "array" in types:
            items = items_rule(self._builder, case, self._value, terminal(syntaxes.between(",")), limited=True)
            opening, closing = terminal(syntaxes.opening("[")), terminal(syntaxes.closing("]"))
            symbols.append(self._builder.rule((opening, items, closing)))
        if "object" in types:
            symbols.append(self._object(case, self._syntax.layout, self._value))
        return symbols

    def _constant(self, value: Any) -> Pattern:
        if isinstance(value, str):
            return self._syntax.string(literal(value))
        is_number = type(value) in (int, float)
        texts = [json.dumps(value), spelled(value)] if is_number else self._syntax.constant(value)
        return Either(tuple(map(literal, dict.fromkeys(texts))))

    def _scalar(self, kind: str, case: Case, plain: Pattern) -> int:
        """Returns the rule for a JSON string or number, of which `plain` matches any."""
        keywords = KEYWORDS["string" if kind == "string" else "number"]
        parts = [own for schema in case if (own := {key: schema[key] for key in keywords if key in schema})]
        if not parts:
            return self._builder.terminal(plain)
        schema = json.dumps({"allOf": [{"type": kind}, *map(portable, parts)], "x-guidance": _SCALAR_OPTIONS})
        if (fault := _fault_in(schema)) is None:
            return self._builder.embed(f"%json {schema}", self._builder.terminal(plain))
        return self._builder.rule() if "Unsatisfiable" in fault else self._builder.terminal(plain)

    def _string(self, case: Case) -> int:
        plain = self._syntax.any_string()
        if type(self._syntax) is Json:
            return self._scalar("string", case, plain)
        limits = map(self._syntax.string, _limits_of_a_string(case))
        return self._builder.terminal(Both((plain, *limits)), wider=plain)

    def _object(self, case: Case, layout: Layout, value: MemberRule) -> int:
        builder, required = self._builder, dict.fromkeys(logic.required(case))
        if self._proofs.empty([*case, {"type": "object"}]):
            return builder.rule()
        names = dict.fromkeys([*required, *(name for named in every(case, "properties") for name in named)])
        keys = {name: layout.key(literal(name)) for name in names}
        named = [builder.rule((builder.terminal(keys[x]), value(logic.of_member(case, x), x))) for x in names]
        free_keys = self._free_keys(case, layout, [*keys.values()])
        free = [builder.rule((key, value(schemas, None))) for key, schemas in free_keys]
        separator = builder.rule(() if layout.separator == literal("") else (builder.terminal(layout.separator),))
        counts = logic.counts(case, "Properties")
        members = Unordered(named[: len(required)], named[len(required) :], free, separator, *counts)
        inside = builder.in_any_order(members)
        return builder.rule((builder.terminal(layout.opening), inside, builder.terminal(layout.closing)))

    def _free_keys(self, case: Case, layout: Layout, taken: list[Pattern]) -> Iterator[tuple[int, list[Schema]]]:
        """Yields a terminal for each kind of key that the schema does not name, with the schemas of its values."""
        any_key, matching = layout.key(layout.names), dict[str, list[Pattern]]()
        sources = dict.fromkeys(source for named in every(case, "patternProperties") for source in named)
        for source in sources:
            matching[source] = [layout.key(pattern) for pattern in _parsed([source])]
        for own in (*sources, None):
            schemas = [x.get("patternProperties", {}).get(own, x.get("additionalProperties", True)) for x in case]
            if not any(schema is False for schema in schemas):
                excluded = taken + ([key for keys in matching.values() for key in keys] if own is None else [])
                key = Both((any_key, *matching.get(own or "", ())), Either(tuple(excluded)))
                yield self._builder.terminal(key, wider=any_key), [x for x in schemas if x is not True]


def _reaches_zero(case: Case) -> bool:
    """Returns whether a number stays within the bounds when it shrinks, as 1 does to 1e-6."""
    bounds = ((keyword, bound) for keyword in BOUNDS for bound in every(case, keyword))
    near = all(BOUNDS[keyword](0, bound) or abs(bound) < _NEAR_ZERO for keyword, bound in bounds)
    return near and not every(case, "multipleOf")


def _limits_of_a_string(case: Case) -> list[Pattern]:
    """Returns its first pattern or else its length, if it has either. With more, llguidance's lexer may give up."""
    least, most = logic.counts(case, "Length")
    length = Repeat(Chars(EVERYTHING), min(least, _LONGEST_COUNTED), None if (most or 0) > _LONGEST_COUNTED else most)
    return _parsed(every(case, "pattern"))[:1] or [length] * (length != ANY_TEXT)


def _parsed(sources: list[str]) -> list[Pattern]:
    """Returns those of the patterns that we can read."""
    parsed = []
    for source in sources:
        with contextlib.suppress(ConstraintError):
            parsed.append(patterns.parse(source, search=True))
    return parsed


def _schema_of(value: Any) -> dict[str, Any]:
    """Returns a schema that only this value satisfies, and that spells out its members or items."""
    if isinstance(value, dict):
        members = {key: {"const": member} for key, member in value.items()}
        return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
    items = [{"const": item} for item in value]
    return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


@functools.lru_cache(maxsize=1024)
def _fault_in(schema: str) -> str | None:
    """Returns why llguidance cannot compile a schema, or None if it can."""
    try:
        validated(f"start: %json {schema}")
    except ConstraintError as error:
        return str(error)
    return None
