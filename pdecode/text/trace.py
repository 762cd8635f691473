"""A picture of a result: its text, coloured by the pass that committed each token."""

import itertools
import re
from collections.abc import Iterator, Sequence
from html import escape

from rich.text import Text

_COLOURS = ("#cfe8ff", "#ffe2b8", "#d3f2cf", "#f6d4ea", "#fff3a8", "#ddd6ff")
_NO_PASS = "#e0e0e0"
# Control characters other than tab and newline, and those that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _runs(spellings: Sequence[str], commits: Sequence[int]) -> Iterator[tuple[str, int, str]]:
    for commit, run in itertools.groupby(zip(spellings, commits), key=lambda pair: pair[1]):
        colour = _COLOURS[commit % len(_COLOURS)] if commit else _NO_PASS
        yield harmless("".join(text for text, _ in run)), commit, colour


def html(spellings: Sequence[str], commits: Sequence[int], passes: int) -> str:
    spans = "".join(
        f'<span title="{f"pass {commit}" if commit else "no pass"}" style="background:{colour};color:#111">'
        f"{escape(text)}</span>"
        for text, commit, colour in _runs(spellings, commits)
    )
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><pre style="white-space:pre-wrap;line-height:1.5">{spans}</pre>'
        f"<small>{len(commits)} tokens in {passes} passes; each run of one colour came from one pass</small></div>"
    )


def terminal(spellings: Sequence[str], commits: Sequence[int]) -> Text:
    return Text.assemble(*((text, f"#111111 on {colour}") for text, _, colour in _runs(spellings, commits)))
