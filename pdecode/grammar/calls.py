"""The constraint on a turn in which tools may be called."""

import functools
import json
from collections.abc import Collection
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.grammar.call_formats import Call, Format, Harmony, Writer
from pdecode.grammar.cfg import Builder, Cfg
from pdecode.grammar.constraints import Constraint
from pdecode.grammar.cursor import Thought
from pdecode.grammar.guide import Guide
from pdecode.grammar.schemas.constraint import MOST_SYMBOLS, JsonSchema, add_any_json
from pdecode.grammar.vocabulary import STAND_INS, Vocabulary
from pdecode.tokenizer import FrozenTokenizer
from pdecode.tools import Tool


class Calls(Constraint):
    def __init__(
        self,
        tokenizer: FrozenTokenizer,
        kind: type[Format],
        tools: tuple[Tool, ...],
        choice: str,
        parallel: bool,
        thinks: bool,
    ) -> None:
        added = tokenizer.added_ids
        marks = [mark for mark in kind.marks if mark in added]
        self.stand_ins = {added[mark]: chr(code) for mark, code in zip(marks, STAND_INS)}

        def spell(mark: str) -> str:
            return self.stand_ins[added[mark]] if mark in marks else mark

        self.format = Harmony(spell, thinks) if kind is Harmony else kind(spell)
        offered = [tool for tool in tools if choice in ("auto", "required") or (choice == tool.name != "none")]
        self._schemas = {tool.name: _schema_of(tool) for tool in offered}
        self.notes = tuple(f"{name}: {note}" for name, schema in self._schemas.items() for note in schema.notes)
        most = None if parallel and kind.parallel and choice in ("auto", "required") else 1
        self._turn = functools.partial(
            self.format.turn, tools=self._schemas, text=choice in ("auto", "none"), most=most
        )
        builder = Builder(MOST_SYMBOLS)
        turn = self._turn(Writer(builder, functools.cache(lambda schema: builder.embed(schema.embedded))))
        super().__init__(", ".join(self._schemas), builder.finish(turn).to_llguidance())

    @functools.cached_property
    def cfg(self) -> Cfg:  # type: ignore[override]
        try:
            builder = Builder(MOST_SYMBOLS, faithful=True)
            return builder.finish(self._turn(Writer(builder, lambda schema: schema.add_to(builder))))
        except ConstraintError:
            builder = Builder(MOST_SYMBOLS)
            anything = add_any_json(builder)
            return builder.finish(self._turn(Writer(builder, lambda _: anything)))

    def vocabulary(self, tokenizer: Any, width: int) -> Vocabulary:
        return super().vocabulary(tokenizer, width).with_marks(tuple(self.stand_ins))

    def guide(self, tokenizer: Any, width: int, stops: Collection[int], thought: Thought | None = None) -> Guide:
        return super().guide(tokenizer, width, stops, None if isinstance(self.format, Harmony) else thought)

    def read(self, text: bytes) -> list[Call]:
        return list(self.format.read(text.decode(errors="replace"), self._schemas))

    def fault_of(self, name: str, arguments: Any) -> str | None:
        """Returns why a call's arguments do not fit its tool's schema, or None if they do."""
        return self._schemas[name].fault_of(arguments)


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
