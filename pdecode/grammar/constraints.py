"""The constraints that users write. Each is checked when it is made."""

import json
import os
import weakref
from collections.abc import Collection
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.files.text import read_text
from pdecode.grammar import patterns
from pdecode.grammar.cfg import MAX_DEPTH, Builder, Cfg
from pdecode.grammar.cursor import Cursor, Thought
from pdecode.grammar.guide import Guide
from pdecode.grammar.holes import HoleChecker
from pdecode.grammar.lark_reader import read_lark
from pdecode.grammar.schema_check import CheckedSchema
from pdecode.grammar.schema_reader import read_schema
from pdecode.grammar.vocabulary import Vocabulary, vocabulary_of

MAX_CHARACTERS = 200_000


class Constraint:
    """The base of `JsonSchema`, `Grammar` and `Regex`. What it compiles lives and dies with it."""

    def __init__(self, source: str, cfg: Cfg, compiled: str) -> None:
        self.source, self.checker, self._compiled = source, HoleChecker(cfg), compiled
        self._idle: dict[Vocabulary, list[Any]] = {}  # used matchers are faster than new ones: their lexers are warm

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.source!r})"

    def guide(self, tokenizer: Any, width: int, stops: Collection[int], thought: Thought | None = None) -> Guide:
        from llguidance import LLMatcher

        vocabulary = vocabulary_of(tokenizer, width)
        idle = self._idle.setdefault(vocabulary, [])
        matcher = idle.pop() if idle else None
        if matcher is None or not matcher.reset() or matcher.is_error():
            matcher = LLMatcher(vocabulary.llguidance, self._compiled, log_level=0)
        if matcher.is_error():
            raise ConstraintError(f"The constraint cannot be used: {_first_line(matcher.get_error())}")
        cursor = Cursor(matcher, vocabulary, stops, thought)
        weakref.finalize(cursor, idle.append, matcher)
        return Guide(cursor, self.checker)


class JsonSchema(Constraint):
    """Takes a dict, JSON text, the path of a file, or a Pydantic model."""

    def __init__(self, schema: Any) -> None:
        from llguidance import LLMatcher

        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        try:
            if isinstance(schema, str | os.PathLike):
                inline = isinstance(schema, str) and schema.lstrip().startswith("{")
                schema = json.loads(schema if inline else read_text(os.fspath(schema)))  # type: ignore[arg-type]
            source = json.dumps(schema, allow_nan=False, ensure_ascii=False)
        except json.JSONDecodeError as error:
            raise ConstraintError(
                f"The schema is not JSON: {error.msg} at line {error.lineno}, column {error.colno}."
            ) from None
        except RecursionError:
            raise ConstraintError(f"The schema is nested more than {MAX_DEPTH} deep.") from None
        except (TypeError, ValueError) as error:
            raise ConstraintError(f"The schema cannot be read: {error}") from None
        schema = json.loads(_checked(source))
        checked = CheckedSchema(schema)
        compiled = _validated(LLMatcher.grammar_from_json_schema(json.dumps(checked.schema), overrides=checked.options))  # type: ignore[arg-type]
        super().__init__(source, read_schema(schema), compiled)


class Grammar(Constraint):
    """Takes a grammar in Lark's syntax, or the path of one."""

    def __init__(self, grammar: str | os.PathLike[str], start: str = "start") -> None:
        is_path = isinstance(grammar, os.PathLike) or (isinstance(grammar, str) and os.path.isfile(grammar))
        source = _checked(read_text(os.fspath(grammar)) if is_path else grammar)
        cfg, self.start = read_lark(source, _checked(start)), start
        super().__init__(source, cfg, _validated(cfg.to_llguidance()))


class Regex(Constraint):
    """Takes a pattern in Python's syntax, which the whole output must match."""

    def __init__(self, pattern: str) -> None:
        builder = Builder()
        cfg = builder.finish(builder.terminal(patterns.parse(_checked(pattern))))
        super().__init__(pattern, cfg, _validated(cfg.to_llguidance()))


def _checked(source: Any) -> str:
    if not isinstance(source, str):
        raise ConstraintError(f"A grammar or pattern must be text, not {type(source).__name__}.")
    if len(source) > MAX_CHARACTERS:
        raise ConstraintError(f"The constraint has {len(source):,} characters, past the limit of {MAX_CHARACTERS:,}.")
    if any("\ud800" <= char <= "\udfff" for char in source):
        raise ConstraintError("The constraint is not valid Unicode: it holds a lone surrogate.")
    return source


def _validated(compiled: str) -> str:
    """llguidance raises nothing for a bad grammar; it would just allow no token. A warning means a part is ignored."""
    from llguidance import LLMatcher

    _, problems = LLMatcher.validate_grammar_with_warnings(compiled)
    if problems:
        raise ConstraintError(f"The constraint cannot be used: {_first_line(problems[0])}")
    return compiled


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0].partition(" Enable '")[0][:300]
