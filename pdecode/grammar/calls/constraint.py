"""The constraint on a turn in which tools may be called."""

import functools
import json
from collections.abc import Collection
from typing import Any, NamedTuple

from pdecode.errors import ConstraintError
from pdecode.grammar.calls.arguments import Arguments
from pdecode.grammar.calls.either import EitherMatcher
from pdecode.grammar.calls.formats import Call, Format, Harmony, Writer
from pdecode.grammar.calls.syntaxes import RepeatedKey
from pdecode.grammar.cfg import Builder, Cfg
from pdecode.grammar.constraints import Constraint, new_matcher
from pdecode.grammar.guide import Guide
from pdecode.grammar.schemas.constraint import MOST_SYMBOLS, JsonSchema
from pdecode.grammar.thought import Thought, mark_at
from pdecode.grammar.vocabulary import STAND_INS, Vocabulary
from pdecode.tokenizer import FrozenTokenizer
from pdecode.tools import Tool

_ANY_OBJECT: dict[str, Any] = {"0": {"type": "object"}}


class Turn(NamedTuple):
    """What a turn may hold."""

    tools: tuple[Tool, ...]  # those that may be called
    must_call: bool
    parallel: bool
    thinks: bool
    answer: Constraint | None  # on a text. Under one, a turn is a text or calls, and never both


class Calls(Constraint):
    def __init__(self, tokenizer: FrozenTokenizer, kind: type[Format], turn: Turn) -> None:
        added = tokenizer.added_ids
        self._spellings = dict(zip((mark for mark in kind.marks if mark in added), map(chr, STAND_INS)))
        self.stand_ins = {added[mark]: stand_in for mark, stand_in in self._spellings.items()}
        self.end_tokens = tuple(added[mark] for mark in kind.end_marks if mark in added)
        self.format = kind(lambda mark: self._spellings.get(mark, mark), turn.thinks)
        self.answer = None if turn.must_call else turn.answer
        self.at_the_start = kind.at_the_start or self.answer is not None  # whether no text may precede a call
        self._schemas = {tool.name: _schema_of(tool) for tool in turn.tools}
        self.openings = self.format.openings(self._schemas)
        self.notes = tuple(f"{name}: {note}" for name, schema in self._schemas.items() for note in schema.notes)
        loose = (name for name, schema in self._schemas.items() if not _fits(schema, kind()))
        self.notes += tuple(
            f"{name}: Its schema has too many branches to follow, so it is checked at the end." for name in loose
        )
        self.notes += self.answer.notes if self.answer else ()

        grammars = [self._answer_grammar(self.answer)] if self.answer else []
        grammars += [self._turn_grammar(turn)] if turn.tools or not self.answer else []
        self._larks, self._turn_cfg = [grammar.to_llguidance() for grammar in grammars], grammars[-1]
        super().__init__(", ".join(self._schemas), self._larks[-1])

    def _turn_grammar(self, turn: Turn) -> Cfg:
        builder, text = Builder(MOST_SYMBOLS * max(len(turn.tools), 1)), not turn.must_call and not self.answer
        most = None if turn.parallel and self.format.parallel else 1

        def arguments(schema: JsonSchema) -> int:
            definitions = schema.rewritten if _fits(schema, type(self.format)()) else _ANY_OBJECT
            return self.format.arguments(Arguments(builder, definitions, self.format.syntax))

        return builder.finish(self.format.turn(Writer(builder, arguments), self._schemas, text, most))

    def _answer_grammar(self, answer: Constraint) -> Cfg:
        """Space may precede a call. It may precede JSON too, so that it does not commit the model to a call."""
        write = Writer(builder := Builder(), lambda _: builder.rule())
        before = self.format.before_an_answer(write, space=isinstance(answer, JsonSchema))
        return builder.finish(write.all(before, builder.embed(f"%lark {{\n{answer.lark}\n}}", builder.rule(()))))

    def _new_matcher(self, tokenizer: Any) -> Any:
        first, *others = matchers = [new_matcher(tokenizer, lark) for lark in self._larks]
        return EitherMatcher(matchers) if others else first

    @property
    def cfg(self) -> Cfg:  # type: ignore[override]
        """The answer's grammar, where there is one, since only an answer may be closed in time."""
        return self.answer.cfg if self.answer else self._turn_cfg

    def vocabulary(self, tokenizer: Any, width: int) -> Vocabulary:
        return super().vocabulary(tokenizer, width).with_marks(tuple(self.stand_ins))

    def guide(self, tokenizer: Any, width: int, stops: Collection[int], thought: Thought | None = None) -> Guide:
        return super().guide(tokenizer, width, stops, None if isinstance(self.format, Harmony) else thought)

    def ending_a_thought(self, thought: Thought) -> Thought:
        """Returns the thought, which a call now ends too: a model may begin one without closing its thought."""
        if isinstance(self.format, Harmony) or not self._schemas:
            return thought
        marks = {ord(x): mark_at(len(thought.tokens) + at) for at, x in enumerate(self.stand_ins.values())}
        openings = (x.translate(marks) + self.format.after_opening for x in self.openings if not x.startswith("{"))
        return thought._replace(tokens=(*thought.tokens, *self.stand_ins), call_openings=tuple(openings))

    def from_the_first_call(self, text: bytes) -> str:
        """Returns the part of a turn that holds its calls, which is empty if it has none."""
        turn = text.decode(errors="replace")
        if self.at_the_start:
            return turn if turn.lstrip().startswith(self.openings) else ""
        return turn[min(len(turn.partition(opening)[0]) if opening else 0 for opening in self.openings) :]

    def read(self, text: bytes, whole: bool) -> tuple[list[Call], list[str]]:
        """Returns the whole calls that fit their schemas, and a note on each other one that a `whole` turn has."""
        sound, faults = list[Call](), list[str]()
        try:
            for name, arguments in self.format.read(self.from_the_first_call(text), self._schemas):
                if fault := self._schemas[name].fault_of(arguments):
                    faults.append(f"A call of {name} is left out. {fault} It had {json.dumps(arguments):.400}.")
                else:
                    sound.append((name, arguments))
        except RepeatedKey as error:
            faults.append(f"A call gives {str(error)!r:.80} twice. It is left out, and so is any later one.")
        except (ValueError, KeyError, RecursionError):
            faults += ["A call cannot be read. It is left out, and so is any later one."] * whole
        return sound, faults


@functools.lru_cache(maxsize=256)
def _fits(schema: JsonSchema, form: Format) -> bool:
    """Returns whether a schema's branches are few enough to be written out. If not, it is only checked at the end."""
    try:
        form.arguments(Arguments(Builder(MOST_SYMBOLS), schema.rewritten, form.syntax))
    except (ConstraintError, RecursionError):
        return False
    return True


@functools.lru_cache(maxsize=256)
def _schema_of(tool: Tool) -> JsonSchema:
    """A function takes no arguments but those that it names, unless its schema says so."""
    from pdecode.grammar.schemas.dialects import check_is_a_schema

    schema = {"type": "object", **(given := json.loads(tool.parameters))}
    plain = isinstance(schema.get("properties"), dict) and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    if plain and all(name in schema["properties"] for name in _listed(schema.get("required"))):
        schema.setdefault("additionalProperties", False)
    try:
        check_is_a_schema(given)
        return JsonSchema(schema, strict=False)
    except ConstraintError as error:
        raise ConstraintError(f"The tool {tool.name!r}: {error}") from None


def _listed(names: Any) -> list[str]:
    return [str(name) for name in names] if isinstance(names, list) else []
