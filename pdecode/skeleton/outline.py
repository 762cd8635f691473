"""The outline's format, and a parser that also copes with outlines that were not held to it."""

import functools
import re

from pdecode.grammar import Regex

OPENING = "1."  # the answer is prefilled with this
_TITLE = r" [^\s\d*#:-][^\n:\u2013\u2014]{1,79}"  # with a colon or a dash, it would go on to explain itself
_FEWEST = 5  # small models tend to stop at three, which leaves little to do at once

_NUMBER = r"(?:\*\*)?\(?(\d{1,2})[.):](?:\*\*)?(?=\s|\*\*|[^\W\d]|$)"
_ITEM = re.compile(rf"([ \t]*)(?:#+ *)?(?:{_NUMBER}|[-*\u2022](?=\s|$))")
_INLINE = re.compile(rf"(?<=[\s;,]){_NUMBER}(?=\s)")
_NOT_A_MARKER = re.compile(r"\b(in|on|of|by|to|at|than|is|was|age|chapter|step|page|level|version)\s+$", re.IGNORECASE)


@functools.cache
def outline_format(most: int) -> Regex:
    """What follows the opening: titles numbered in order, one to a line."""
    pattern = ""
    for number in range(most, 1, -1):
        pattern = rf"(?:\n{number}\.{_TITLE}{pattern})" + ("?" if number > _FEWEST else "")
    return Regex(_TITLE + pattern)


def parse_outline(text: str, most: int) -> list[str]:
    """The first `most` distinct titles, in order. Numbers may repeat or skip; blank and nested points are dropped."""
    items = [(match, line[match.end() :]) for line in text.splitlines() if (match := _ITEM.match(line))]
    if len(items) > 1 and not items[0][1].strip() and not items[1][0][2]:  # a list of bullets after the opening
        items = items[1:]
    numbered = [item for item in items if item[0][2]]
    items = numbered if len(numbered) > 1 else items
    margin = min((len(match[1]) for match, _ in items), default=0)
    titles: dict[str, str] = {}
    for match, rest in items:
        for title in _split_line(rest, int(match[2] or 0)) if len(match[1]) <= margin + 1 else []:
            title = re.sub(r"^[-*\u2022] ", "", title.replace("**", "").strip()).strip(" \t:;,.")
            if key := re.sub(r"\W+", " ", title).strip().casefold():
                titles.setdefault(key, title)
    return list(titles.values())[:most]


def _split_line(text: str, number: int) -> list[str]:
    """Within a line, only the next number starts a point, so that "in 1999. Then" and "3.5 dollars" stay text."""
    titles, start = [], 0
    for match in _INLINE.finditer(text):
        if number and int(match[1]) == number + 1 and not _NOT_A_MARKER.search(text[: match.start()]):
            titles.append(text[start : match.start()])
            start, number = match.end(), number + 1
    return [*titles, text[start:]]
