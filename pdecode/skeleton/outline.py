"""The outline's format, and a parser that also copes with outlines that were not held to it."""

import functools
import re
from typing import NamedTuple

from pdecode.grammar import Regex

OPENING = "1."  # the answer is prefilled with this
# After a colon, a dash or a full stop, a title would go on to explain itself. A bound on its length would break off
# the titles that are written as sentences.
_TITLE = r" [^\s\d*#:(-](?:[^\n:.\u2013\u2014-]|[a-zA-Z]-)+\.?"
FEWEST = 5  # small models tend to stop at three, which leaves little to do at once
_ALIKE = 0.75  # the share of their words that makes two titles one

_NUMBER = r"(?:\*\*)?\(?(\d{1,2})[.):](?:\*\*)?(?=\s|\*\*|[^\W\d]|$)"
_ITEM = re.compile(rf"([ \t]*)(?:#+ *)?(?:{_NUMBER}|[-*\u2022](?=\s|$))")
_INLINE = re.compile(rf"(?<=[\s;,]){_NUMBER}(?=\s)")
_AFTER = re.compile(r" ?\(after (?:points? )?(\d{1,2}\b(?:[\d ,&-]|and|to)*)\)", re.IGNORECASE)
_NOT_A_MARKER = re.compile(r"\b(in|on|of|by|to|at|than|is|was|age|chapter|step|page|level|version)\s+$", re.IGNORECASE)


@functools.cache
def outline_format(most: int) -> Regex:
    """Returns what follows the opening: titles numbered in order, one to a line."""
    pattern = ""
    for number in range(most, 1, -1):
        pattern = rf"(?:\n{number}\.{_TITLE}{pattern})" + ("?" if number > FEWEST else "")
    return Regex(_TITLE + pattern)


class Heading(NamedTuple):
    title: str
    after: tuple[int, ...] = ()  # the numbers of the earlier headings that it depends on


def parse_outline(text: str, most: int) -> list[Heading]:
    """Returns the first `most` distinct titles, in order.

    Numbers may repeat or skip; blank and nested points are dropped.
    """
    items = [(match, line[match.end() :]) for line in text.splitlines() if (match := _ITEM.match(line))]
    if len(items) > 1 and not items[0][1].strip() and not items[1][0][2]:  # a list of bullets after the opening
        items = items[1:]
    numbered = [item for item in items if item[0][2]]
    items = numbered if len(numbered) > 1 else items
    margin = min((len(match[1]) for match, _ in items), default=0)
    headings, words, renumbered = list[Heading](), list[set[str]](), dict[int, int]()
    for place, (match, rest) in enumerate(items, 1):
        parts = _split_line(rest, int(match[2] or 0)) if len(match[1]) <= margin + 1 else []
        for number, part in enumerate(parts, int(match[2] or place)):
            title = re.sub(r"^[-*\u2022] ", "", _AFTER.sub("", part.replace("**", "")).strip()).strip(" \t:;,.")
            if not (own := {word.removesuffix("s") for word in re.findall(r"\w+", title.casefold())}):
                continue
            same = [at for at, other in enumerate(words, 1) if len(own & other) >= _ALIKE * len(own | other)]
            if not same:
                after = {renumbered[n] for n in _named(part) if n in renumbered}
                headings.append(Heading(title, tuple(sorted(after))))
                words.append(own)
            renumbered[number] = same[0] if same else len(headings)
    return headings[:most]


def _named(title: str) -> list[int]:
    """Returns the numbers in its "(after 1, 3-5)"."""
    spans = re.findall(r"(\d{1,2})(?: ?(?:-|to) ?(\d{1,2}))?", " ".join(_AFTER.findall(title)))
    return [number for first, last in spans for number in range(int(first), int(last or first) + 1)]


def _split_line(text: str, number: int) -> list[str]:
    """Within a line, only the next number starts a point, so that "in 1999. Then" and "3.5 dollars" stay text."""
    titles, start, notes = [], 0, [range(*match.span()) for match in _AFTER.finditer(text)]
    for match in _INLINE.finditer(text):
        is_text = _NOT_A_MARKER.search(text[: match.start()]) or any(match.start() in note for note in notes)
        if number and int(match[1]) == number + 1 and not is_text:
            titles.append(text[start : match.start()])
            start, number = match.end(), number + 1
    return [*titles, text[start:]]
