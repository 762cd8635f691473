"""How each family of models writes a tool call: as a grammar, as it is read back, and as it is put into a prompt.

A format is given a `spell` for its marks, such as `<tool_call>`. One that is a token becomes a stand-in character.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pdecode.grammar import patterns
from pdecode.grammar.calls import syntaxes
from pdecode.grammar.calls.arguments import Arguments
from pdecode.grammar.calls.syntaxes import TEXT, Json, Layout, without
from pdecode.grammar.cfg import Builder
from pdecode.grammar.patterns import Chars, Concat, Either, Pattern, Repeat, literal
from pdecode.grammar.schemas import logic
from pdecode.grammar.schemas.constraint import JsonSchema
from pdecode.grammar.schemas.logic import ROOT, Logic

SPACE = Repeat(Chars(((10, 10), (32, 32))), 0, 4)
_WORDS = Repeat(Chars(TEXT), 0, None)
_ID, _NAME = "[a-zA-Z0-9]{9}", r"([\w.:-]+)"
_CASES_TRIED = 64  # of a schema's branches, to find the types of arguments that have no quotes

Call = tuple[str, Any]  # a name, and the arguments
Tools = Mapping[str, JsonSchema]


@dataclass(frozen=True)
class Writer:
    """Builds a grammar from texts, patterns and symbols."""

    builder: Builder
    arguments: Callable[[JsonSchema], int]  # gives the rule for a tool's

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


def _optional(*parts: str | Pattern) -> Pattern:
    return Repeat(Concat(tuple(literal(x) if isinstance(x, str) else x for x in parts)), 0, 1)


def _one_of(*texts: str) -> Pattern:
    return Either(tuple(map(literal, texts)))


@dataclass(frozen=True)
class Format:
    """Free text, and then calls, the first of which begins with one of the `openings`."""

    spell: Callable[[str], str] = str
    thinks: bool = True  # it matters only where the grammar covers the thought

    marks: ClassVar[tuple[str, ...]]
    head: ClassVar[str]  # a pattern for what precedes a call's arguments; a mark stands in it as its number
    after_opening: ClassVar[str] = ""  # what tells a call from a mention of its mark
    end_marks: ClassVar[tuple[str, ...]] = ()  # tokens with which the model ends a turn of calls
    parallel: ClassVar[bool] = True
    at_the_start: ClassVar[bool] = False  # whether an answer is text or a call, and never both

    @property
    def syntax(self) -> Json:
        return Json()

    def openings(self, tools: Tools) -> tuple[str, ...]:
        """Returns the texts at which the answer's text ends and its calls begin."""
        return (self.spell(self.marks[0]),)

    def turn(self, write: Writer, tools: Tools, text: bool, most: int | None) -> int:
        """Returns the rule for a turn of at most so many calls. With `text`, that may come before or without them."""
        openings = self.openings(tools)
        ways = [write.all(without(openings[-1]))] if text else []
        if tools:
            before = without(openings[-1]) if text else SPACE
            ways.append(write.all(before, _one_of(*openings), self.calls(write, tools, most)))
        return write.any(*ways)

    def before_an_answer(self, write: Writer, space: bool) -> int:
        """Returns the rule for what precedes an answer that has a constraint of its own."""
        return write.all(*[SPACE] * space)

    def calls(self, write: Writer, tools: Tools, most: int | None) -> int:
        """Returns the rule for what follows the opening."""
        one = write.any(*(self.call(write, name, schema) for name, schema in tools.items()))
        return one if most == 1 else write.all(one, write.many(write.all(self.between(), one)))

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        raise NotImplementedError

    def between(self) -> str | Pattern:
        return self.spell(self.marks[0])

    def arguments(self, grammar: Arguments) -> int:
        return grammar.members(self.syntax.layout)

    def written(self, calls: list[Call]) -> str:
        """Returns earlier calls as text, for a chat template that does not render them itself."""
        return "\n".join(f"<tool_call>\n{_as_json(*call)}\n</tool_call>" for call in calls)

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        """Yields the calls in order. Raises `ValueError` at one whose arguments are not whole."""
        head = re.compile(re.sub(r"<(\d)>", lambda x: re.escape(self.spell(self.marks[int(x[1])])), self.head))
        at = 0
        while found := head.search(text, at):
            arguments, at = self.read_arguments(text, found.end(), tools[found[1]])
            yield found[1], arguments

    def read_arguments(self, text: str, at: int, schema: JsonSchema) -> tuple[Any, int]:
        return self.syntax.read(text, at)


class Hermes(Format):
    """Qwen 2 and 3, SmolLM3 and Granite 4."""

    marks, head, after_opening = ("<tool_call>", "</tool_call>"), rf'\{{"name": "{_NAME}", "arguments": ', "\n{"

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        head = f'\n{{"name": "{name}", "arguments": '
        return write.all(head, write.arguments(schema), "}\n", self.spell(self.marks[1]))

    def between(self) -> str:
        return "\n" + self.spell(self.marks[0])


class Tagged(Hermes):
    """Qwen3-Coder and Qwen3.5, which write each argument in a tag, and a string without quotes."""

    head, after_opening = rf"<function={_NAME}>", "\n<function="
    _END = "\n</parameter>"

    @property
    def syntax(self) -> Json:
        return syntaxes.Python()

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        return write.all(f"\n<function={name}", write.arguments(schema), "\n", self.spell(self.marks[1]))

    def arguments(self, grammar: Arguments) -> int:
        def key(name: Pattern) -> Pattern:
            return Concat((literal("\n<parameter="), name, literal(">\n")))

        names = Repeat(Chars(syntaxes.other_than(">\n")), 1, None)
        layout = Layout(literal(">"), key, literal(""), literal("\n</function>"), names)
        return grammar.bare_members(layout, self._END)

    def read_arguments(self, text: str, at: int, schema: JsonSchema) -> tuple[Any, int]:
        pairs, parameter = [], re.compile(rf"\n<parameter=(.*?)>\n(.*?){self._END}", re.DOTALL)
        while found := parameter.match(text, at):
            pairs.append((found[1], found[2]))
            at = found.end()
        if not text.startswith("\n</function>", at):
            raise ValueError("The arguments are not whole.")
        proofs, texts, readings = Logic(schema.given), syntaxes.unique_keys(pairs), []
        for case in itertools.islice(proofs.cases([ROOT], lambda _: None), _CASES_TRIED):
            readings.append({key: self._typed(own, logic.of_member(case, key), proofs) for key, own in texts.items()})
        return next((own for own in readings if proofs.holds(ROOT, own)), readings[0]), at

    def _typed(self, text: str, schemas: list[Any], proofs: Logic) -> Any:
        """Returns the value that a text spells if the schemas allow that, and otherwise the text as a string."""
        with contextlib.suppress(ValueError, RecursionError):
            value, end = self.syntax.read(text, 0)
            if not isinstance(value, str) and end == len(text) and all(proofs.holds(x, value) for x in schemas):
                return value
        return text


class Listed(Format):
    """Mistral up to Small 3.1, which writes a JSON list."""

    marks: ClassVar[tuple[str, ...]] = ("[TOOL_CALLS]",)
    head = Hermes.head

    def calls(self, write: Writer, tools: Tools, most: int | None) -> int:
        return write.all(_optional(" "), "[", super().calls(write, tools, most), "]")

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        named = _optional(', "id": "', patterns.parse(_ID), '"')
        return write.all(f'{{"name": "{name}", "arguments": ', write.arguments(schema), named, "}")

    def between(self) -> str:
        return ", "

    def written(self, calls: list[Call]) -> str:
        return f"{self.marks[0]}[{', '.join(_as_json(*call) for call in calls)}]"


class Granite(Listed):
    """Granite 3, which is told to write its token and often writes a tag instead."""

    marks, after_opening = ("<|tool_call|>",), "["

    def openings(self, tools: Tools) -> tuple[str, ...]:
        token = self.spell(self.marks[0])
        return (token, "<tool_call>") if len(token) == 1 else (token,)


class Mistral(Format):
    """From Small 3.2."""

    marks, head = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), rf"<0>{_NAME}(?:<1>{_ID})?<2>"

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        _, named, arguments = map(self.spell, self.marks)
        return write.all(name, _optional(named, patterns.parse(_ID)), arguments, write.arguments(schema))


class Gemma(Format):
    """Gemma 4."""

    marks, head, after_opening = ("<|tool_call>", "<tool_call|>", '<|"|>'), f"<0>call:{_NAME}", "call:"
    end_marks = ("<|tool_response>",)

    @property
    def syntax(self) -> Json:
        return syntaxes.Gemma(self.spell(self.marks[2]))

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        return write.all(f"call:{name}", write.arguments(schema), self.spell(self.marks[1]))


class Olmo(Format):
    """OLMo 3, which writes calls as Python does, one to a line."""

    marks, head = ("<function_calls>", "</function_calls>"), rf"{_NAME}(?=\()"
    brackets: ClassVar[tuple[str, str]] = "", ""
    separator: ClassVar[str] = "\n"

    @property
    def syntax(self) -> syntaxes.Python:
        return syntaxes.Python()

    def calls(self, write: Writer, tools: Tools, most: int | None) -> int:
        before, after = self.brackets
        return write.all(before, super().calls(write, tools, most), after, self.spell(self.marks[1]))

    def call(self, write: Writer, name: str, schema: JsonSchema) -> int:
        return write.all(name, write.arguments(schema))

    def between(self) -> str:
        return self.separator

    def arguments(self, grammar: Arguments) -> int:
        return grammar.members(self.syntax.keywords)

    def written(self, calls: list[Call]) -> str:
        def value(given: Any) -> str:
            return json.dumps(given, ensure_ascii=False) if isinstance(given, str) else repr(given)

        each = (f"{name}({', '.join(f'{key}={value(x)}' for key, x in own.items())})" for name, own in calls)
        return self.marks[0] + self.separator.join(each).join(self.brackets) + self.marks[1]


class Lfm(Olmo):
    """LFM2, which writes them in a list."""

    marks, brackets, separator, after_opening = ("<|tool_call_start|>", "<|tool_call_end|>"), ("[", "]"), ", ", "["


class Llama(Format):
    """Llama 3.1 to 3.3, whose whole answer is one call."""

    marks, head, end_marks = ("<|python_tag|>",), rf'"name": "{_NAME}", "parameters": ', ("<|eom_id|>",)
    parallel, at_the_start = False, True

    def openings(self, tools: Tools) -> tuple[str, ...]:
        tag = self.spell(self.marks[0])
        return *(head for name in tools for head in self._heads(name)), *[tag] * (len(tag) == 1)

    def _heads(self, name: str) -> list[str]:
        return [f'{{{kind}"name": "{name}", "parameters": ' for kind in ("", '"type": "function", ')]

    def turn(self, write: Writer, tools: Tools, text: bool, most: int | None) -> int:
        first = Chars(patterns.intersect(TEXT, patterns.parse(r"[^{\s]").parts[0].ranges))  # type: ignore[union-attr]
        words, tag = Concat((patterns.parse(r"\s*"), _optional(first, _WORDS))), _optional(*self.openings({}))
        calls = [write.all(SPACE, tag, _one_of(*self._heads(x)), write.arguments(tools[x]), "}") for x in tools]
        return write.any(*calls, *([write.all(words)] if text else []))

    def read(self, text: str, tools: Tools) -> Iterator[Call]:
        return itertools.islice(super().read(text, tools), 1)


class Harmony(Format):
    """gpt-oss. The grammar is that of the whole turn, since a call is one of its messages.

    The model is told to call from its commentary channel, and often does so from its analysis.
    """

    marks = "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|start|>"
    head, parallel = rf"(?:^|<4>assistant|<0>commentary|<0>analysis) to=functions\.{_NAME}.*?<1>", False

    def openings(self, tools: Tools) -> tuple[str, ...]:
        return ("",)

    def turn(self, write: Writer, tools: Tools, text: bool, most: int | None) -> int:
        channel, message, constrain, _, _ = map(self.spell, self.marks)
        kind = _optional(_one_of(" ", constrain, f" {constrain}"), _one_of("json", "code"))
        ways = [write.all(channel, "final", message, _WORDS)] if text else []
        for name, schema in tools.items():
            to, channels = f" to=functions.{name}", (f"{channel}commentary", f"{channel}analysis")
            header = _one_of(*(to + on for on in channels), *(on + to for on in channels))
            ways.append(write.all(header, kind, message, write.arguments(schema)))
        return write.all(self._asides(write), write.any(*ways))

    def before_an_answer(self, write: Writer, space: bool) -> int:
        channel, message, constrain, _, _ = map(self.spell, self.marks)
        return write.all(self._asides(write), channel, "final", _optional(f" {constrain}json"), message)

    def _asides(self, write: Writer) -> int:
        channel, message, _, end, start = map(self.spell, self.marks)
        aside = write.all(channel, _one_of("analysis", "commentary"), message, _WORDS, end, start, "assistant")
        return write.many(aside, None if self.thinks else 0)


def _as_json(name: str, arguments: Any) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
