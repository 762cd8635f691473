"""Asks the model what kind of answer a question wants, as the paper's prompting router does, in one pass.

Small models name a kind far better than they judge whether points are independent, so that follows from the kind.
"""

import functools

from pdecode.grammar import Choice

_SUITED = "advice", "discussion", "hypothesis"
_OTHERS = "code", "fact", "math", "roleplay", "writing"  # all start with different letters, so one token tells
_LONGEST = 1000  # characters of the question that are shown: its two ends

_TASK = """Name the kind of each request, in any language, with one word:
advice: tips, plans or ways to do something
discussion: explaining, comparing, or giving causes, effects and examples
hypothesis: what if things had been different
code: programming
fact: a short question with a short answer
math: a calculation, a puzzle or an estimate of a number
roleplay: speaking as a character
writing: a letter, story, poem, review, translation or summary

"""
_EXAMPLES = (
    ("Why do some languages die out, and what is lost with them?", "discussion"),
    ("Draft a note to my neighbour about his barking dog.", "writing"),
    ("How many bricks are there in all of London's houses? Reason it out.", "math"),
    ("¿Cómo puedo ahorrar dinero siendo estudiante?", "advice"),
    ("Implement a stack in Go, with tests.", "code"),
    ("You are a lighthouse keeper in 1890. How do you spend your nights?", "roleplay"),
    ("Was wäre, wenn das Rad nie erfunden worden wäre?", "hypothesis"),
    ("Who painted The Night Watch?", "fact"),
    ("电动汽车有哪些优点和缺点", "discussion"),
    ("Écris un poème sur la mer.", "writing"),
    ("A shirt costs 24 euros after a 20% discount. What did it cost before?", "math"),
    ("How can I tell whether a used car has been well looked after?", "advice"),
)


def messages(question: str) -> list[dict[str, str]]:
    if len(question) > _LONGEST:
        question = f"{question[: _LONGEST // 2]} [...] {question[-_LONGEST // 2 :]}"
    shown = "".join(f"Request: {text}\nKind: {kind}\n\n" for text, kind in _EXAMPLES)
    return [{"role": "user", "content": f"{_TASK}{shown}Request: {question}"}]


OPENING = "Kind:"


@functools.cache
def kinds() -> Choice:
    return Choice([f" {kind}" for kind in _SUITED + _OTHERS])


def is_suited(begun: str) -> bool:
    """Returns whether the kind that begins with this token suits a skeleton."""
    return any(kind[0] == begun.strip()[:1] for kind in _SUITED)
