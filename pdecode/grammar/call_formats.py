"""How each family of models writes a tool call: as a grammar, and as it is read back.

A format is given a `spell` for its marks, such as `<tool_call>`. One that is a token becomes a stand-in character.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.cfg import Builder
from pdecode.grammar.patterns import Both, Chars, Concat, Either, Pattern, Repeat, literal
from pdecode.grammar.schemas import logic
from pdecode.grammar.schemas.constraint import JsonSchema
from pdecode.grammar.schemas.logic import ROOT, Logic
from pdecode.grammar.vocabulary import STAND_INS

TEXT = patterns.subtract(patterns.EVERYTHING, ((min(STAND_INS), max(STAND_INS)),))
SPACE = Repeat(Chars(((10, 10), (32, 32))), 0, 4)
_ID = "[a-zA-Z0-9]{9}"
_PYTHONS = {"True": True, "False": False, "None": None}

Call = tuple[str, Any]  # a name, and the arguments


@dataclass(frozen=True)
class Writer:
    """Builds a grammar from texts, patterns and symbols."""

    builder: Builder
    json: Callable[[JsonSchema], int]

    def all(self, *parts: str | Pattern | int) -> int:
        """Neighbouring texts and patterns are one terminal, so that a greedy lexer cannot stop between them."""
        symbols, run = list[int](), list[Pattern]()
        for part in (*parts, None):
            if isinstance(part, int | None):
                symbols += [self.builder.terminal(patterns.concat(run))] if run else []
                symbols, run = symbols + ([] if part is None else [part]), []
            elif part:
                run.append(literal(part) if isinstance(part, str) else part)
        return self.builder.rule(tuple(symbols))

    def any(self, *symbols: int) -> int:
        return self.builder.rule(*zip(symbols))

    def many(self, symbol: int, most: int | None = None) -> int:
        return self.builder.repeat(symbol, 0, most)


def optional(*parts: str | Pattern) -> Pattern:
    return Repeat(Concat(tuple(literal(x) if isinstance(x, str) else x for x in parts)), 0, 1)


def without(word: str) -> Pattern:
    """Text that does not hold the word, whose first character must not come again in it."""

    def other(*chars: str) -> Pattern:
        return Chars(patterns.subtract(TEXT, tuple((code, code) for code in sorted(map(ord, chars)))))

    if len(word) == 1:
        return Repeat(other(word), 0, None)
    begun = Repeat(Either(tuple(literal(word[:size]) for size in range(1, len(word)))), 0, None)
    left = Either(tuple(Concat((literal(word[:size]), other(word[0], word[size]))) for size in range(1, len(word))))
    return Concat((Repeat(Either((other(word[0]), Concat((begun, left)))), 0, None), begun))


@dataclass(frozen=True)
class Format:
    """Free text, and then calls, the first of which begins with the `opening`."""

    spell: Callable[[str], str]
    marks: ClassVar[tuple[str, ...]]
    head: ClassVar[str]  # a pattern for what precedes a call's arguments; a mark stands in it as its number
    parallel: ClassVar[bool] = True
    at_the_start: ClassVar[bool] = False  # whether an answer is text or a call, and never both

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.spell(self.marks[0]),)

    def text(self) -> Pattern:
        return without(self.openings[-1])

    def turn(self, write: Writer, tools: Mapping[str, JsonSchema], text: bool, most: int | None) -> int:
        """With at most so many calls; and with `text`, also before them."""
        ways = [write.all(self.text())] if text else []
        if tools:
            opening = Either(tuple(map(literal, self.openings)))
            ways.append(write.all(self.text() if text else SPACE, opening, self.calls(write, tools, most)))
        return write.any(*ways)

    def calls(self, write: Writer, tools: Mapping[str, JsonSchema], most: int | None) -> int:
        """What follows the opening."""
        one = write.any(*(self.call(write, name, schema) for name, schema in tools.items()))
        return one if most == 1 else write.all(one, write.many(write.all(self.between(), one)))

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        raise TypeError(f"{type(self).__name__} must define call.")

    def between(self) -> str:
        return "\n" + self.openings[0]

    def written(self, calls: list[Call]) -> str:
        """For a chat template that does not render earlier calls itself."""
        raise ConstraintError("This chat template does not render tool calls, so none can be passed back.")

    def read(self, text: str, tools: Mapping[str, JsonSchema]) -> Iterator[Call]:
        """The calls whose arguments are whole."""
        head = re.compile(re.sub(r"<(\d)>", lambda x: re.escape(self.spell(self.marks[int(x[1])])), self.head))
        at = self._start(text)
        with contextlib.suppress(ValueError, RecursionError):
            while found := head.search(text, at):
                arguments, at = self.arguments(text, found.end(), tools[found[1]])
                yield found[1], arguments

    def _start(self, text: str) -> int:
        if self.at_the_start:
            return 0 if text.lstrip().startswith(self.openings) else len(text)
        return min(len(text.partition(opening)[0]) for opening in self.openings)

    def arguments(self, text: str, at: int, schema: JsonSchema) -> tuple[Any, int]:
        return json.JSONDecoder().raw_decode(text, len(text) - len(text[at:].lstrip()))


class Hermes(Format):
    """Qwen 2 and 3, SmolLM3 and Granite 4."""

    marks, head = ("<tool_call>", "</tool_call>"), r'\{"name": "([^"]+)", "arguments": '

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        return write.all(f'\n{{"name": "{name}", "arguments": ', write.json(schema), "}\n", self.spell(self.marks[1]))

    def written(self, calls: list[Call]) -> str:
        return "\n".join(f"<tool_call>\n{_as_json(*call)}\n</tool_call>" for call in calls)


class Tagged(Format):
    """Qwen3-Coder and Qwen3.5, which write each argument in a tag, and a string without quotes."""

    marks, head = ("<tool_call>", "</tool_call>"), r"<function=([^>]+)>\n"
    _END = "\n</parameter>"

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        parameters = [
            write.builder.repeat(write.all(f"<parameter={key}>\n", self._value(write, schema, key), "\n"), needed, 1)
            for key, needed in self._keys(schema).items()
        ]
        return write.all(f"\n<function={name}>\n", *parameters, "</function>\n", self.spell(self.marks[1]))

    def _keys(self, schema: JsonSchema) -> dict[str, bool]:
        case = Logic(schema.rewritten).certain([ROOT])
        needed = logic.required(case)
        return {
            key: key in needed for key in (*(x for named in logic.every(case, "properties") for x in named), *needed)
        }

    def _value(self, write: Writer, schema: JsonSchema, key: str) -> int:
        proofs, ways = Logic(schema.rewritten), list[int]()
        member = logic.of_member(proofs.certain([ROOT]), key)
        cases = list(proofs.cases(member, write.builder.spend))
        if all(proofs.values(x) is None and not logic.types_of(x) & {"string", "boolean"} for x in cases) and cases:
            return write.all(write.json(schema.part(member)), self._END)
        for case in cases:
            types, values = logic.types_of(case), proofs.values(case)
            if values is None:
                values = [True, False] * ("boolean" in types) + [None] * ("null" in types)
                if others := types - {"boolean", "null"}:
                    ways.append(write.builder.terminal(self._free(case if others == {"string"} else [])))
            ways += [write.all(text, self._END) for value in values for text in _spellings(value)]
        return write.any(*ways)

    def _free(self, case: logic.Case) -> Pattern:
        parts = [without(self._END), Repeat(Chars(TEXT), *logic.counts(case, "Length"))]
        with contextlib.suppress(ConstraintError):  # it is checked at the end all the same
            parts += [patterns.parse(source, search=True) for source in logic.every(case, "pattern")]
        ended = [Concat((x, literal(self._END))) for x in parts if x != Repeat(Chars(TEXT), 0, None)]
        return Both(tuple(ended)) if ended[1:] else ended[0]

    def arguments(self, text: str, at: int, schema: JsonSchema) -> tuple[Any, int]:
        proofs, arguments = Logic(schema.given), {}
        while found := re.compile(rf"<parameter=(.*?)>\n(.*?){self._END}\n", re.DOTALL).match(text, at):
            (key, value), at = found.groups(), found.end()
            with contextlib.suppress(ValueError):
                parsed = _PYTHONS[value] if value in _PYTHONS else json.loads(value)
                fits = all(proofs.holds(part, parsed) for part in logic.of_member(proofs.certain([ROOT]), key))
                value = parsed if fits and not isinstance(parsed, str) else value
            arguments[key] = value
        if not text.startswith("</function>", at):
            raise ValueError
        return arguments, at


class Listed(Format):
    """Mistral up to Small 3.1, which writes a JSON list."""

    marks: ClassVar[tuple[str, ...]] = ("[TOOL_CALLS]",)
    head = Hermes.head

    def calls(self, write: Writer, tools: Mapping[str, JsonSchema], most: int | None) -> int:
        return write.all(optional(" "), "[", super().calls(write, tools, most), "]")

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        named = optional(', "id": "', patterns.parse(_ID), '"')
        return write.all(f'{{"name": "{name}", "arguments": ', write.json(schema), named, "}")

    def between(self) -> str:
        return ", "

    def written(self, calls: list[Call]) -> str:
        return f"{self.marks[0]}[{', '.join(_as_json(*call) for call in calls)}]"


class Granite(Listed):
    """Granite 3, which is told to write its token and often writes a tag instead."""

    marks = ("<|tool_call|>",)

    @property
    def openings(self) -> tuple[str, ...]:
        token = self.spell(self.marks[0])
        return (token, "<tool_call>") if len(token) == 1 else (token,)


class Mistral(Format):
    """From Small 3.2."""

    marks, head = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), rf"<0>([\w.:-]+)(?:<1>{_ID})?<2>"

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        _, named, arguments = map(self.spell, self.marks)
        return write.all(name, optional(named, patterns.parse(_ID)), arguments, write.json(schema))

    def between(self) -> str:
        return self.openings[0]


class Llama(Format):
    """Llama 3.1 to 3.3, whose whole answer is one call."""

    marks, head, parallel, at_the_start = ("<|python_tag|>",), r'"name": "([^"]+)", "parameters": ', False, True

    @property
    def openings(self) -> tuple[str, ...]:
        tag = self.spell(self.marks[0])
        return ("{", tag) if len(tag) == 1 else ("{",)

    def turn(self, write: Writer, tools: Mapping[str, JsonSchema], text: bool, most: int | None) -> int:
        first = Chars(patterns.intersect(TEXT, patterns.parse(r"[^{\s]").parts[0].ranges))  # type: ignore[union-attr]
        words = Concat((patterns.parse(r"\s*"), optional(first, Repeat(Chars(TEXT), 0, None))))
        opening = optional(*self.openings[1:]), "{", optional('"type": "function", ')
        calls = [write.all(*opening, f'"name": "{x}", "parameters": ', write.json(tools[x]), "}") for x in tools]
        return write.any(*calls, *([write.all(words)] if text else []))


@dataclass(frozen=True)
class Harmony(Format):
    """gpt-oss. The grammar is that of the whole turn, since a call is one of its messages."""

    thinks: bool = True

    marks = "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|start|>"
    head, parallel = r"(?:^|<4>assistant|<0>commentary) to=functions\.([\w.:-]+).*?<1>", False

    def _start(self, text: str) -> int:
        return 0

    def turn(self, write: Writer, tools: Mapping[str, JsonSchema], text: bool, most: int | None) -> int:
        channel, message, constrain, end, start = map(self.spell, self.marks)
        words, kind = (
            Repeat(Chars(TEXT), 0, None),
            optional(Either(tuple(map(literal, (" ", constrain, f" {constrain}")))), "json"),
        )
        ways = [write.all(channel, "final", message, words)] if text else []
        for name, schema in tools.items():
            to, on = f" to=functions.{name}", f"{channel}commentary"
            ways.append(write.all(Either((literal(to + on), literal(on + to))), kind, message, write.json(schema)))
        asides = Either((literal("analysis"), literal("commentary")))
        aside = write.all(channel, asides, message, words, end, start, "assistant")
        return write.all(*[write.many(aside)] * self.thinks, write.any(*ways))


def _as_json(name: str, arguments: Any) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def _spellings(value: Any) -> list[str]:
    """The template writes Python's spelling of a constant, and the model may write JSON's."""
    if isinstance(value, str):
        return [value]
    return [json.dumps(value, ensure_ascii=False), *(name for name, known in _PYTHONS.items() if known is value)]
