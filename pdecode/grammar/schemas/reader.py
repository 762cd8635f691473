"""A rewritten schema as a grammar of our own, with properties in llguidance's order.

For holes and endings it is a superset that leaves out upper limits, which a shortest ending never meets. For tables it
is `exact`, and has no recursion unless the schema has.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.cfg import Builder
from pdecode.grammar.patterns import EVERYTHING, Both, Chars, Concat, Either, Pattern, Ranges, Repeat, literal
from pdecode.grammar.schemas import logic
from pdecode.grammar.schemas.logic import BOUNDS, ROOT, TYPES, Case, Logic, Schema, every
from pdecode.grammar.schemas.numbers import numbers, spelled
from pdecode.grammar.schemas.rewriting import LONGEST_SPACE
from pdecode.grammar.tables import Wanted

_ESCAPED: Ranges = ((0, 31), (34, 34), (92, 92), (127, 127))
_INTEGER = r"-?(0|[1-9][0-9]*)"
PLAIN_SCALARS = {"integer": _INTEGER, "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"}
PLAIN_SCALARS |= {"boolean": "true|false", "null": "null"}
_UNICODE = r"(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
_SCALAR: Schema = {"type": ["number", "string", "boolean", "null"]}
_FLAT: Schema = {"items": _SCALAR, "additionalProperties": _SCALAR}  # stands for any value in an exact grammar
ANY_TEXT = Repeat(Chars(EVERYTHING), 0, None)


def read_schema(builder: Builder, definitions: dict[str, Schema], tables: Wanted | None = None) -> int:
    try:
        return _Reader(builder, Logic(definitions), tables).value([ROOT])
    except RecursionError:
        raise ConstraintError("The schema's references are nested too deeply.") from None


@functools.lru_cache(maxsize=1024)
def _in_string(ranges: Ranges) -> Pattern:
    """Returns the ways in which llguidance lets JSON spell one of these characters."""
    plain = Chars(patterns.subtract(ranges, _ESCAPED))
    if not (special := [x for low, high in patterns.intersect(ranges, _ESCAPED) for x in range(low, high + 1)]):
        return plain
    letters = "".join(json.dumps(chr(code))[2] for code in special if chr(code) in '"\\\b\f\n\r\t')
    lows = {
        high: "".join(f"{x % 16:x}" for x in special if x // 16 == high and chr(x) not in '"\\') for high in range(8)
    }
    coded = [f"00{high}(?i:[{low}])" for high, low in lows.items() if low]
    escapes = [f"[{letters.replace(chr(92), 2 * chr(92))}]"] * bool(letters)
    escapes += [f"u(?:{'|'.join([_UNICODE] if ranges == EVERYTHING else coded)})"] * bool(coded)
    return Either((plain, patterns.parse(rf"(?a)\\(?:{'|'.join(escapes)})")))


def quoted(content: Pattern) -> Pattern:
    return Concat((literal('"'), patterns.map_chars(content, _in_string), literal('"')))


@functools.lru_cache(maxsize=256)
def _matching(source: str) -> Pattern:
    return quoted(patterns.parse(source, search=True))


def items_rule(builder: Builder, case: Case, value: Callable[[list[Schema]], int], comma: int, limited: bool) -> int:
    """Returns the rule for what stands between an array's brackets. Unless it is `limited`, more items may come."""
    least, most = logic.counts(case, "Items")
    count = max([least, 1, *map(len, every(case, "prefixItems"))])
    if most is not None and (limited or most <= count):
        count, rest = most, builder.rule(())
    else:
        rest = builder.repeat(builder.rule((comma, value(logic.of_item(case, count)))), 0, None)
    for index in reversed(range(count)):
        item = *[comma][:index], value(logic.of_item(case, index)), rest
        rest = builder.rule(item, *[()] * (index >= least))
    return rest


class _Reader:
    def __init__(self, builder: Builder, proofs: Logic, tables: Wanted | None) -> None:
        self._builder, self._proofs, self._exact = builder, proofs, tables is not None
        self._may_narrow = tables is None or not tables.whole
        self._space = Repeat(patterns.parse(r"[ \t\r\n]"), 0, LONGEST_SPACE if self._exact else None)
        self._rules: dict[tuple[int, ...], int] = {}
        self._comma, self._colon = self._text(","), self._text(":")

    def value(self, schemas: list[Schema]) -> int:
        if not (schemas := [schema for schema in schemas if schema is not True]) and self._exact:
            if not self._may_narrow:
                raise ConstraintError("It allows values of any depth.")
            schemas = [_FLAT]
        key = tuple(dict.fromkeys(map(id, schemas)))
        if key not in self._rules:
            rule = self._rules[key] = self._builder.rule()
            for case in self._proofs.cases(schemas, self._builder.spend):
                for symbol in self._alternatives(case):
                    self._builder.add(rule, symbol)
        return self._rules[key]

    def _alternatives(self, case: Case) -> list[int]:
        if (values := self._proofs.values(case)) is not None:
            scalars = tuple(_scalar(value) for value in values if not isinstance(value, list | dict))
            return [self._terminal(Either(scalars)), *(self._constant(x) for x in values if isinstance(x, list | dict))]
        types = logic.types_of(case)
        built = {"string": self._string, "array": self._array, "object": self._object}
        kinds = [kind for kind in TYPES if kind in types and (kind != "integer" or "number" not in types)]
        return [built[kind](case) if kind in built else self._plain(kind, case) for kind in kinds]

    def _terminal(self, pattern: Pattern) -> int:
        return self._builder.terminal(Concat((self._space, pattern)))

    def _text(self, text: str) -> int:
        return self._terminal(literal(text))

    def _or_wider(self, make: Callable[[], Pattern], wider: Pattern) -> Pattern:
        """Only tables need what may be too large, or unreadable."""
        try:
            pattern = make()
            if not self._exact:
                self._builder.automaton(Concat((self._space, pattern)))
            return pattern
        except ConstraintError:
            if self._exact:
                raise
            self._builder.faithful = False
            return wider

    def _constant(self, value: Any) -> int:
        if not isinstance(value, list | dict):
            return self._terminal(_scalar(value))
        if isinstance(value, list):
            members, brackets = [[self._constant(item)] for item in value], "[]"
        else:
            members, brackets = [[self._name(k), self._colon, self._constant(x)] for k, x in value.items()], "{}"
        inner = [symbol for member in members for symbol in (self._comma, *member)][1:]
        return self._builder.rule((self._text(brackets[0]), *inner, self._text(brackets[1])))

    def _name(self, name: str) -> int:
        return self._text(json.dumps(name, ensure_ascii=False))

    def _plain(self, kind: str, case: Case) -> int:
        pattern = patterns.parse(PLAIN_SCALARS[kind])
        bounds = tuple((keyword, bound) for keyword in BOUNDS for bound in every(case, keyword))
        steps = tuple(every(case, "multipleOf"))
        if kind in ("integer", "number") and (bounds or steps):
            pattern = self._or_wider(lambda: numbers(kind == "integer", bounds, steps), pattern)
        return self._terminal(pattern)

    def _string(self, case: Case) -> int:
        least, most = logic.counts(case, "Length")
        sized = Repeat(Chars(EVERYTHING), least, most if self._exact else None)

        def whole() -> Pattern:
            parts = list(map(_matching, dict.fromkeys(every(case, "pattern"))))
            parts += [quoted(sized)] * (sized != ANY_TEXT or not parts)
            return Both(tuple(parts)) if parts[1:] else parts[0]

        plain = sized == ANY_TEXT and not every(case, "pattern")
        return self._terminal(whole() if plain else self._or_wider(whole, quoted(ANY_TEXT)))

    def _array(self, case: Case) -> int:
        items = items_rule(self._builder, case, self.value, self._comma, self._exact)
        return self._builder.rule((self._text("["), items, self._text("]")))

    def _object(self, case: Case) -> int:
        """`rests[n]` is what may follow n members. The last of them stands for any more, unless there is a limit."""
        builder, (least, most), needed = self._builder, logic.counts(case, "Properties"), logic.required(case)
        names = list(dict.fromkeys([*(name for named in every(case, "properties") for name in named), *needed]))
        limited = most is not None and (self._exact or most <= max(len(names), least))
        top, free = most if most is not None and limited else max(least, 1), self._free_member(case, names)

        def then(count: int, member: tuple[int, ...], rests: dict[int, int]) -> list[tuple[int, ...]]:
            return [] if limited and count == top else [(*[self._comma][:count], *member, rests[min(count + 1, top)])]

        last = (
            builder.rule(*[()] * (top >= least))
            if limited
            else builder.repeat(builder.rule((self._comma, free)), 0, None)
        )
        rests = {top: last}
        for count in reversed(range(top)):
            rests[count] = builder.rule(*then(count, (free,), rests), *[()] * (count >= least))
        for name in reversed(names):
            member = self._name(name), self._colon, self.value(logic.of_member(case, name))
            skips = name not in needed
            rests = {n: builder.rule(*then(n, member, rests), *[(rests[n],)] * skips) for n in rests}
        return builder.rule((self._text("{"), rests[0], self._text("}")))

    def _free_member(self, case: Case, names: list[str]) -> int:
        """llguidance has made sure that no two patterns overlap."""
        sources = list(dict.fromkeys(source for named in every(case, "patternProperties") for source in named))
        keys = {x: self._or_wider(functools.partial(_matching, x), quoted(ANY_TEXT)) for x in sources}
        taken, rule = [quoted(literal(name)) for name in names] if self._exact else [], self._builder.rule()
        for source in (*sources, None):
            rest = [x.get("patternProperties", {}).get(source, x.get("additionalProperties", True)) for x in case]
            if not any(part is False for part in rest):
                key = quoted(ANY_TEXT) if source is None else keys[source]
                excluded = (*taken, *(keys.values() if self._exact and source is None else ()))
                key = Both((key,), Either(excluded)) if excluded else key
                self._builder.add(rule, self._terminal(key), self._colon, self.value(rest))
        return rule


def _scalar(value: Any) -> Pattern:
    if isinstance(value, str):
        return quoted(literal(value))
    return literal(spelled(value + 0) if type(value) in (int, float) else json.dumps(value))
