"""A schema's patterns are ECMAScript's. This spells them as Python's."""

import functools
import re
import sys

import regex

from pdecode.errors import ConstraintError
from pdecode.grammar.patterns import all_characters

_ESCAPE = r"\\(?:[pP]\{[^}]*\}|u\{[0-9a-fA-F]+\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|c[a-zA-Z]|.)"
_PIECE = re.compile(rf"{_ESCAPE}|\[\^?(?:\\.|[^\]\\])*\]|\(\?<(?![=!])\w+>", re.DOTALL)
_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SET = re.compile(r"\\[dDsSwWpP]")
_SHARED = "AbBdDfnrsStuvwWxZ"  # escapes that Python knows; another letter stands for itself


@functools.lru_cache(maxsize=1024)
def as_python(pattern: str) -> str:
    try:
        re.compile(translated := _PIECE.sub(lambda piece: _piece(piece[0]), pattern))
    except (re.error, regex.error, ValueError, OverflowError) as error:
        raise ConstraintError(f"The pattern {pattern!r:.80} is broken: {getattr(error, 'msg', error)}.") from None
    return translated


def _piece(text: str) -> str:
    if text[0] == "(":
        return "("
    if text[0] == "\\":
        return f"[{_escape(text)}]" if _is_property(text) else _escape(text)
    negated = text.startswith("[^")
    if not (members := _MEMBER.findall(text[1 + negated : -1])):
        return r"[\s\S]" if negated else r"[^\s\S]"
    spelled, in_range = [], 0  # members that still belong to a range
    for at, member in enumerate(members):
        ends = members[at - 1 : at] + members[at + 1 : at + 2]
        if member == "-" and not in_range and len(ends) == 2 and not any(map(_SET.match, ends)):
            spelled.append(member)
            in_range = 2
        else:
            spelled.append(_escape(member) if member[0] == "\\" else re.escape(member))
            in_range = max(in_range - 1, 0)
    return f"[{'^' * negated}{''.join(spelled)}]"


def _is_property(text: str) -> bool:
    return text[1:3] in ("p{", "P{")


@functools.lru_cache(maxsize=256)
def _escape(text: str) -> str:
    """A Unicode property becomes the inside of a class."""
    if _is_property(text):
        runs = regex.finditer(f"{text}+", all_characters())
        return "".join(f"{_code(run.start())}-{_code(run.end() - 1)}" for run in runs)
    if text.startswith(r"\u{"):
        return _code(min(int(text[3:-1], 16), sys.maxunicode + 1))
    if len(text) == len(r"\ud83d\ude00"):
        return _code(ord(bytes.fromhex(text[2:6] + text[8:]).decode("utf-16-be")))
    if len(text) == len(r"\cA"):
        return _code(ord(text[2]) % 32)
    if text == r"\z":
        return r"\Z"
    return text[1] if text[1].isalpha() and text[1] not in _SHARED else text


def _code(point: int) -> str:
    return f"\\U{point:08x}"
