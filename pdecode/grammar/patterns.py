"""Regular expressions as trees, read with Python's own parser so that they mean what `re` takes them to mean."""

import functools
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from pdecode.errors import ConstraintError

Ranges = tuple[tuple[int, int], ...]  # of code points, inclusive, sorted and disjoint

ENTRY, EXIT = 0, 1
EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_REFUSED = {"GROUPREF": "a backreference", "AT": r"\b or an inner anchor"}
_REFUSED |= dict.fromkeys(("ASSERT", "ASSERT_NOT"), "lookaround")


@dataclass(frozen=True)
class Chars:
    ranges: Ranges


@dataclass(frozen=True)
class Concat:
    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Either:
    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Pattern"
    least: int
    most: int | None


@dataclass(frozen=True)
class Both:
    """What all the `parts` match, and `but` does not."""

    parts: tuple["Pattern", ...]
    but: "Pattern" = Either(())


@dataclass(frozen=True, eq=False)
class Graph:
    """What the paths from ENTRY to EXIT match."""

    edges: tuple[tuple[int, "Pattern", int], ...]


Pattern = Chars | Concat | Either | Repeat | Both | Graph


def literal(text: str) -> Pattern:
    return Concat(tuple(Chars(((ord(char), ord(char)),)) for char in text))


def subtract(ranges: Iterable[tuple[int, int]], removed: Ranges) -> Ranges:
    kept = []
    for low, high in ranges:
        for start, end in removed:
            if start <= high and end >= low:
                kept += [(low, start - 1)] if start > low else []
                low = end + 1
        kept += [(low, high)] if low <= high else []
    return tuple(kept)


def intersect(ranges: Ranges, other: Ranges) -> Ranges:
    return subtract(ranges, subtract([(0, sys.maxunicode)], other))


@functools.lru_cache(maxsize=512)
def parse(text: str, search: bool = False, lazy: bool = True) -> Pattern:
    """Parses a pattern.

    With `search` it reads as JSON Schema does: a match anywhere, with classes that hold in both ECMAScript and Python.

    Whether a repeat is lazy does not change which texts match as a whole, but in a lexer it does: refuse it there.
    """
    try:
        parsed = _parser.parse(text)
        return _Reader(search, lazy).sequence(list(parsed), parsed.state.flags, True, True)
    except re.error as error:
        raise ConstraintError(f"The pattern {text!r:.80} is broken at position {error.pos}: {error.msg}.") from None
    except (RecursionError, OverflowError):
        raise ConstraintError(f"The pattern {text!r:.80} is nested too deeply, or repeats too often.") from None
    except ConstraintError as error:
        raise ConstraintError(f"The pattern {text!r:.80} uses {error}, which is not supported.") from None


@dataclass(frozen=True)
class _Reader:
    search: bool
    lazy: bool

    def sequence(self, items: list[Any], flags: int, first: bool, last: bool) -> Pattern:
        """`first` and `last` say whether the sequence touches an edge of the pattern that is still unanchored."""
        if first and items and items[0][0].name == "AT" and items[0][1].name.startswith("AT_BEGINNING"):
            items, first = items[1:], False
        if last and items and items[-1][0].name == "AT" and items[-1][1].name.startswith("AT_END"):
            items, last = items[:-1], False
        places, end = enumerate(items), len(items) - 1
        parts = [self.item(op.name, x, flags, first and at == 0, last and at == end) for at, (op, x) in places]
        return Concat(tuple(parts)) if parts else self.opened(Concat(()), first, last)

    def opened(self, pattern: Pattern, first: bool, last: bool) -> Pattern:
        anything = (Repeat(Chars(EVERYTHING), 0, None),)
        return Concat((*anything * first, pattern, *anything * last)) if self.search and (first or last) else pattern

    def item(self, op: str, value: Any, flags: int, first: bool, last: bool) -> Pattern:
        if op == "BRANCH":
            return Either(tuple(self.sequence(list(branch), flags, first, last) for branch in value[1]))
        if op == "SUBPATTERN":
            return self.sequence(list(value[3]), (flags | value[1]) & ~value[2], first, last)
        if op == "MAX_REPEAT" or (op == "MIN_REPEAT" and self.lazy):
            most = None if value[1] == _parser.MAXREPEAT else value[1]
            return self.opened(Repeat(self.sequence(list(value[2]), flags, False, False), value[0], most), first, last)
        if op not in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            feature = "a lazy repeat" if op == "MIN_REPEAT" else _REFUSED.get(op, op.lower().replace("_", " "))
            raise ConstraintError(feature)
        source, flags = _class_source(op, value), flags & (re.IGNORECASE | re.DOTALL | re.ASCII)
        if op == "LITERAL" and not flags & re.IGNORECASE:
            return self.opened(Chars(intersect(((value, value),), EVERYTHING)), first, last)
        ranges = _matching(source, flags)
        if self.search:
            ranges = intersect(ranges, _matching(r"[^\n\r\u2028\u2029]" if op == "ANY" else source, flags | re.ASCII))
        return self.opened(Chars(ranges), first, last)


def _class_source(op: str, value: Any) -> str:
    if op == "ANY":
        return "."
    if op in ("LITERAL", "NOT_LITERAL"):
        return f"[{'^' * (op == 'NOT_LITERAL')}\\U{value:08x}]"
    parts = []
    for kind, item in value:
        if kind.name == "CATEGORY":
            escape = _CLASSES[item.name.rpartition("_")[2]]
            parts.append(escape.upper() if "_NOT_" in item.name else escape)
        else:
            ends = item if kind.name == "RANGE" else [item]
            parts.append("^" if kind.name == "NEGATE" else "-".join(f"\\U{end:08x}" for end in ends))
    return f"[{''.join(parts)}]"


@functools.cache
def all_characters() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


@functools.lru_cache(maxsize=512)
def _matching(source: str, flags: int) -> Ranges:
    """Asks `re` itself, so that case folding and Unicode classes cannot differ from it."""
    runs = re.finditer(f"{source}+", all_characters(), flags)
    return intersect(tuple((run.start(), run.end() - 1) for run in runs), EVERYTHING)


def to_rust(pattern: Pattern) -> str:
    """Returns the same language in llguidance's syntax."""
    match pattern:
        case Chars(()):
            return r"[^\s\S]"
        case Chars(((low, high),)) if low == high and chr(low).isascii() and chr(low).isalnum():
            return chr(low)
        case Chars(ranges):
            return "[" + "".join(f"\\x{{{a:x}}}" if a == b else f"\\x{{{a:x}}}-\\x{{{b:x}}}" for a, b in ranges) + "]"
        case Concat(parts):
            return "".join(map(to_rust, parts)) or "(?:)"
        case Either(parts):
            return f"(?:{'|'.join(map(to_rust, parts))})" if parts else to_rust(Chars(()))
    assert isinstance(pattern, Repeat)
    return f"(?:{to_rust(pattern.part)}){{{pattern.least},{'' if pattern.most is None else pattern.most}}}"


def map_chars(pattern: Pattern, replace: Any) -> Pattern:
    if isinstance(pattern, Chars):
        return replace(pattern.ranges)
    if isinstance(pattern, Repeat):
        return Repeat(map_chars(pattern.part, replace), pattern.least, pattern.most)
    assert isinstance(pattern, Concat | Either)
    return type(pattern)(tuple(map_chars(part, replace) for part in pattern.parts))


def concat(parts: Sequence[Pattern]) -> Pattern:
    return parts[0] if len(parts) == 1 else Concat(tuple(parts))
