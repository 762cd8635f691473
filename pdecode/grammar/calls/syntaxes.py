"""How models spell the values in a call: as JSON, as Python's literals, or in Gemma's own way."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pdecode.grammar import patterns
from pdecode.grammar.patterns import Chars, Concat, Either, Pattern, Ranges, Repeat, literal
from pdecode.grammar.schemas.reader import ANY_TEXT, quoted
from pdecode.grammar.schemas.rewriting import LONGEST_SPACE
from pdecode.grammar.vocabulary import STAND_INS

TEXT = patterns.subtract(patterns.EVERYTHING, ((min(STAND_INS), max(STAND_INS)),))  # the characters that are no marks
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_SPACE = Repeat(patterns.parse(r"[ \t\r\n]"), 0, LONGEST_SPACE)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_ESCAPE = re.compile(r"((?:\\u[0-9a-fA-F]{4})+)|\\(x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})|\\(.)", re.DOTALL)
_PUNCTUATION = ",:=()[]{}'\""


class RepeatedKey(ValueError):
    """An object names the same key twice."""


class Layout(NamedTuple):
    """How the members of an object stand."""

    opening: Pattern
    key: Callable[[Pattern], Pattern]  # from the characters of a name to all that precedes its value
    separator: Pattern
    closing: Pattern
    names: Pattern = ANY_TEXT  # those that it can spell


def other_than(characters: str) -> Ranges:
    return patterns.subtract(TEXT, tuple((code, code) for code in sorted(map(ord, characters))))


def opening(bracket: str) -> Pattern:
    return Concat((literal(bracket), _SPACE))


def closing(bracket: str) -> Pattern:
    return Concat((_SPACE, literal(bracket)))


def between(sign: str) -> Pattern:
    return Concat((_SPACE, literal(sign), _SPACE))


def within(content: Pattern, allowed: Ranges) -> Pattern:
    """Returns the pattern, with only the allowed characters in each of its places."""
    return patterns.map_chars(content, lambda ranges: Chars(patterns.intersect(ranges, allowed)))


def without(word: str) -> Pattern:
    """Returns the texts that do not hold the word, whose first character must not come again in it."""
    if len(word) == 1:
        return Repeat(Chars(other_than(word)), 0, None)
    starts = [word[:size] for size in range(1, len(word))]
    begun = Repeat(Either(tuple(map(literal, starts))), 0, None)
    left = Either(tuple(Concat((literal(x), Chars(other_than(word[0] + word[len(x)])))) for x in starts))
    return Concat((Repeat(Either((Chars(other_than(word[0])), Concat((begun, left)))), 0, None), begun))


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise RepeatedKey(key)
        members[key] = value
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


@dataclass(frozen=True)
class Json:
    """The base of the others. A spelling of `content` is a spelling of each text that the pattern matches."""

    def string(self, content: Pattern) -> Pattern:
        return quoted(content)

    def any_string(self) -> Pattern:
        return self.string(ANY_TEXT)

    def constant(self, value: bool | None) -> list[str]:
        return [json.dumps(value)]

    @property
    def layout(self) -> Layout:
        return Layout(opening("{"), lambda name: Concat((self.string(name), between(":"))), between(","), closing("}"))

    def read(self, text: str, at: int) -> tuple[Any, int]:
        """Returns the value that starts at this place, and where it ends. Raises `ValueError` if it is not whole."""
        return _DECODER.raw_decode(text, at)


@dataclass(frozen=True)
class _Translated(Json):
    """A syntax that is read by turning it into JSON, a token at a time."""

    def constant(self, value: bool | None) -> list[str]:
        """Templates print Python's spelling of some, and a model may write either."""
        return [json.dumps(value), repr(value)]

    def _key(self, sign: str, name: Pattern) -> Pattern:
        """A name is bare, unless it holds punctuation."""
        return Concat((Either((within(name, other_than(_PUNCTUATION)), self.string(name))), opening(sign)))

    def _string_token(self) -> str:
        raise NotImplementedError

    def _unquoted(self, token: str) -> str:
        raise NotImplementedError

    def read(self, text: str, at: int) -> tuple[Any, int]:
        sign = re.escape(_PUNCTUATION.strip("'\""))
        tokens = re.compile(rf"\s*(?:({self._string_token()})|([{sign}])|([^{sign}\s][^{sign}]*))", re.DOTALL)
        pieces, depth = [], 0
        while token := tokens.match(text, at):
            (string, punctuation, word), at = token.groups(), token.end()
            if punctuation:
                pieces.append({"(": "{", ")": "}", "=": ":"}.get(punctuation, punctuation))
                depth += (punctuation in "([{") - (punctuation in ")]}")
            elif string:
                pieces.append(json.dumps(self._unquoted(string)))
            elif text[at : at + 1] in (":", "="):
                pieces.append(json.dumps(word))
            else:
                pieces.append(json.dumps(PYTHON_CONSTANTS[x]) if (x := word.strip()) in PYTHON_CONSTANTS else x)
            if not depth:
                break
        return _DECODER.decode("".join(pieces)), at


@dataclass(frozen=True)
class Python(_Translated):
    """Python's literals, which take in JSON's. A line break may stand in a string as it is, as templates print it."""

    def string(self, content: Pattern) -> Pattern:
        def in_quotes(quote: str) -> Pattern:
            def spellings(ranges: Ranges) -> Pattern:
                held = (x for x, character in _ESCAPES.items() if any(a <= ord(character) <= b for a, b in ranges))
                plain = Chars(patterns.intersect(ranges, other_than(quote + "\\")))
                return Either((plain, *(literal("\\" + x) for x in held if x in f"nrt\\{quote}")))

            return Concat((literal(quote), patterns.map_chars(content, spellings), literal(quote)))

        return Either((in_quotes('"'), in_quotes("'"), quoted(content)))

    def any_string(self) -> Pattern:
        def in_quotes(quote: str) -> Pattern:
            character = Either((Chars(other_than(quote + "\\")), Concat((literal("\\"), Chars(TEXT)))))
            return Concat((literal(quote), Repeat(character, 0, None), literal(quote)))

        return Either((in_quotes('"'), in_quotes("'")))

    @property
    def keywords(self) -> Layout:
        """The layout of a function's keyword arguments."""
        names = Repeat(Chars(other_than(_PUNCTUATION + " \t\r\n")), 1, None)
        return Layout(opening("("), functools.partial(self._key, "="), between(","), closing(")"), names)

    def _string_token(self) -> str:
        return r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""

    def _unquoted(self, token: str) -> str:
        def unescaped(found: re.Match[str]) -> str:
            json_units, code_point, letter = found.groups()
            if json_units:
                return json.loads(f'"{json_units}"')
            return chr(int(code_point[1:], 16)) if code_point else _ESCAPES.get(letter, found[0])

        return _ESCAPE.sub(unescaped, token[1:-1])


@dataclass(frozen=True)
class Gemma(_Translated):
    """A string stands between two marks, with no escapes."""

    quote: str

    def string(self, content: Pattern) -> Pattern:
        return Concat((literal(self.quote), within(content, TEXT), literal(self.quote)))

    def any_string(self) -> Pattern:
        return self.string(without(self.quote))

    @property
    def layout(self) -> Layout:
        names = Concat((Chars(other_than(" \t\r\n")), without(self.quote)))
        return super().layout._replace(key=functools.partial(self._key, ":"), names=names)

    def _string_token(self) -> str:
        return f"{re.escape(self.quote)}.*?{re.escape(self.quote)}"

    def _unquoted(self, token: str) -> str:
        return token[len(self.quote) : -len(self.quote)]
