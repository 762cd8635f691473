"""The constraints that users write. Each is checked when it is made."""

import functools
import json
import os
import re
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.files.text import read_text
from pdecode.grammar import patterns
from pdecode.grammar.automata import Automaton
from pdecode.grammar.cfg import Builder, Cfg
from pdecode.grammar.cursor import Cursor
from pdecode.grammar.guide import Guide
from pdecode.grammar.holes.checker import HoleChecker
from pdecode.grammar.lark_reader import Unread, read_lark
from pdecode.grammar.patterns import EVERYTHING, Chars, Either, Pattern, Repeat
from pdecode.grammar.tables import Tables, Wanted, explore, tabulate
from pdecode.grammar.thought import Thought
from pdecode.grammar.vocabulary import Vocabulary, single_bytes, vocabulary_of

MAX_CHARACTERS = 200_000
_NODES_PER_STATE = 8  # of a nondeterministic automaton, past which the other is not worth trying
_UNFORCED = '\n%llguidance {"no_forcing": true}'  # the cursor does that, in a way that tables can repeat
_CANNOT_GO_BACK = re.compile(r"\b(max_tokens|stop|temperature)\s*=|<\[")


class Constraint:
    """The base of all. What it compiles lives and dies with it, but for the last few tables."""

    notes: tuple[str, ...] = ()  # on parts that have no effect; every result repeats them
    cfg: Cfg  # accepts at least what llguidance does

    def __init__(self, source: str, lark: str) -> None:
        self.source, self.lark = source, validated(lark)
        self._idle: dict[Any, list[Any]] = {}  # used matchers are faster than new ones: their lexers are warm
        self._unused: dict[Any, Any] = {}  # a matcher to copy, which is far quicker than compiling one
        self._shortest: dict[Any, list[int] | None] = {}
        self._tables: dict[Any, Tables | str] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.source!r})"

    @functools.cached_property
    def checker(self) -> HoleChecker:
        return HoleChecker(self.cfg)

    def accepts(self, text: str) -> bool:
        """Returns whether decoding could finish with this text, and call it valid."""
        if not isinstance(text, str):
            raise ConstraintError(f"accepts takes text, not {type(text).__name__}.")
        matcher, given = self._matcher(single_bytes()), text.encode(errors="surrogatepass")
        whole = matcher.try_consume_tokens(list(given)) == len(given) and matcher.is_accepting()
        self._idle[single_bytes()].append(matcher)
        return whole and self.fault(given) is None

    def fault(self, text: bytes) -> str | None:
        """Returns what is wrong with a text that the grammar has accepted."""
        return None

    def vocabulary(self, tokenizer: Any, width: int) -> Vocabulary:
        return vocabulary_of(tokenizer, width)

    def guide(self, tokenizer: Any, width: int, stops: Collection[int], thought: Thought | None = None) -> Guide:
        vocabulary = self.vocabulary(tokenizer, width)
        cursor = Cursor(matcher := self._matcher(vocabulary.llguidance), vocabulary, stops, thought)
        weakref.finalize(cursor, self._idle[vocabulary.llguidance].append, matcher)
        return Guide(cursor, self)

    def check_room(self, guide: Guide, limit: int) -> None:
        """Raises an error if no valid output fits the limit. The guide must not have moved."""
        if (key := (guide.cursor.vocabulary, tuple(guide.cursor.stops), guide.cursor.thought)) not in self._shortest:
            self._shortest[key] = guide.ending()
        if len(shortest := self._shortest[key] or ()) > limit:
            raise ConstraintError(
                f"The shortest valid output takes {len(shortest)} tokens, but the token limit is {limit}."
            )

    def tables(self, wanted: Wanted) -> Tables | str:
        """Or the reason why there are none."""
        if wanted not in self._tables:
            if not (recent := _recent_tables(repr(self), wanted)):
                recent.append(self._tabulated(wanted))
            self._tables[wanted] = recent[0]
        return self._tables[wanted]

    def _tabulated(self, wanted: Wanted) -> Tables | str:
        try:
            automaton = Automaton(self.pattern(wanted), True, wanted.states * _NODES_PER_STATE)
            return tabulate(explore(automaton, self._matcher(single_bytes()), wanted), wanted)
        except ConstraintError as error:
            return str(error)

    def pattern(self, wanted: Wanted) -> Pattern:
        """Returns its language as one pattern."""
        raise ConstraintError("Only a pattern, a choice or a schema has tables.")

    def _matcher(self, tokenizer: Any) -> Any:
        try:
            matcher = self._idle.setdefault(tokenizer, []).pop()  # in one step, since several threads take from it
        except IndexError:
            matcher = None
        if matcher is None or not matcher.reset() or matcher.is_error():
            if tokenizer not in self._unused:
                self._unused[tokenizer] = self._new_matcher(tokenizer)
            matcher = self._unused[tokenizer].deep_copy()
        if matcher.is_error():
            raise ConstraintError(f"The constraint cannot be used: {_first_line(matcher.get_error())}")
        return matcher

    def _new_matcher(self, tokenizer: Any) -> Any:
        return new_matcher(tokenizer, self.lark)


class Grammar(Constraint):
    """The output follows a context-free grammar.

    The lexer is greedy, so `/a+/ "ab"` refuses `aab`. Ignored text may stand between terminals, but not at either end.
    A grammar in llguidance's own dialect, with `%json` for example, is handed to it as it is. pdecode cannot derive the
    shortest ending of such a grammar, so its output may not be closed in time.

    Args:
        grammar: A grammar in Lark's syntax, or the path of one. It may use `%ignore` and import from `common` and
            `unicode`, but not templates or lazy repeats. It may have 200,000 characters, and 50,000 symbols when
            written out.
        start: The rule that the whole output matches.

    Raises:
        ConstraintError: It is broken, unsupported or too large.
    """

    def __init__(self, grammar: str | os.PathLike[str], start: str = "start") -> None:
        is_path = isinstance(grammar, os.PathLike) or (isinstance(grammar, str) and os.path.isfile(grammar))
        self._read(read_text(os.fspath(grammar)) if is_path else grammar, start)

    @classmethod
    def from_text(cls, text: str) -> "Grammar":
        """Returns the grammar that a text spells, even if it is also the name of a file. Use it for others' text."""
        grammar = cls.__new__(cls)
        grammar._read(text, "start")
        return grammar

    def _read(self, text: Any, start: str) -> None:
        source, self.start = checked(text), start
        try:
            self.cfg = read_lark(source, checked(start))
        except Unread as ours:
            try:
                super().__init__(source, "" if start != "start" or _CANNOT_GO_BACK.search(source) else source)
            except ConstraintError:
                raise ConstraintError(str(ours)) from None
            self.cfg = _of_pattern(Repeat(Chars(EVERYTHING), 0, None))
        else:
            super().__init__(source, self.cfg.to_llguidance())


class Regex(Constraint):
    """The whole output matches a pattern.

    Args:
        pattern: It has the syntax and meaning of Python's `re`, without lookaround, backreferences or word boundaries.
            It may have 200,000 characters, and 100,000 states.

    Raises:
        ConstraintError: It is broken, unsupported or too large.
    """

    def __init__(self, pattern: str) -> None:
        self._match(pattern, patterns.parse(checked(pattern)))

    def _match(self, source: str, pattern: Pattern) -> None:
        self._pattern, self.cfg = pattern, _of_pattern(pattern)
        super().__init__(source, self.cfg.to_llguidance())

    def pattern(self, wanted: Wanted) -> Pattern:
        return self._pattern


class Choice(Regex):
    """The output is one of some texts.

    Args:
        choices: The texts.

    Raises:
        ConstraintError: There are none, or one is not text.
    """

    def __init__(self, choices: Iterable[str]) -> None:
        texts = list(choices) if isinstance(choices, Iterable) and not isinstance(choices, str) else []
        if not texts or not all(isinstance(text, str) for text in texts):
            raise ConstraintError(f"Choice takes a list of one or more strings, not {choices!r:.60}.")
        self.choices = tuple(sorted(set(texts)))
        source = checked(json.dumps(self.choices, ensure_ascii=False))
        self._match(source, Either(tuple(map(patterns.literal, self.choices))))

    def __repr__(self) -> str:
        return f"Choice({list(self.choices)!r})"


@functools.lru_cache(maxsize=4)
def _recent_tables(constraint: str, wanted: Wanted) -> list[Tables | str]:
    """Returns a shared slot for a constraint's tables, since a caller may make the same constraint anew
    for each call.
    """
    return []


def _of_pattern(pattern: Pattern) -> Cfg:
    builder = Builder()
    return builder.finish(builder.terminal(pattern))


def checked(source: Any, most: int = MAX_CHARACTERS) -> str:
    if not isinstance(source, str):
        raise ConstraintError(f"A grammar or pattern must be text, not {type(source).__name__}.")
    if len(source) > most:
        raise ConstraintError(f"The constraint has {len(source):,} characters, past the limit of {most:,}.")
    if re.search("[\ud800-\udfff]", source):
        raise ConstraintError("The constraint is not valid Unicode: it holds a lone surrogate.")
    return source


def new_matcher(tokenizer: Any, lark: str) -> Any:
    from llguidance import LLMatcher

    return LLMatcher(tokenizer, lark + _UNFORCED, log_level=0, limits=_limits())


def validated(lark: str) -> str:
    """llguidance raises nothing for a bad grammar; it would just allow no token. A warning means a part is ignored."""
    from llguidance import LLMatcher

    _, problems = LLMatcher.validate_grammar_with_warnings(lark, single_bytes(), limits=_limits())
    if problems:
        raise ConstraintError(f"The constraint cannot be used: {_first_line(problems[0])}")
    return lark


@functools.cache
def _limits() -> Any:
    """A rewritten schema may keep many alternatives alive, and a slow mask is better than a request that fails."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=50_000, step_max_items=2_000_000, initial_lexer_fuel=5_000_000, step_lexer_fuel=2_000_000
    )


def _first_line(message: str) -> str:
    first_line = message.strip().partition("\n")[0]
    return re.sub(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?", "", first_line)[:300]
