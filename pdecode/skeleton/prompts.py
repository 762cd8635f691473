"""The default prompts. Small models follow examples better than instructions, so they show three.

A point's prompt goes on from the outline's conversation, which is cached by then. It does not name the point, since
the answer is prefilled with its title; so that title is all that each point has to prefill for itself.
"""

from collections.abc import Iterator, Sequence

Conversation = Sequence[tuple[str, str]]  # roles and texts, which may name {question}, {outline} and so on

_OUTLINE = (
    "Outline an answer as a numbered list of up to {points} points, two to four words each.\nQuestion: {question}"
)
_EXPAND = "Explain one point in two sentences."
_EXAMPLES = (  # a question, the titles of its outline, and one point explained
    (
        "How do I keep a bicycle in good shape?",
        "Check tyre pressure, Oil the chain, Test the brakes, Tighten loose bolts, Wash off dirt, Store it dry",
        "2. Oil the chain: A dry chain wears out the gears and makes pedalling harder. "
        "Wipe it clean and add a drop of oil to each link every few weeks, and after every ride in the rain.",
    ),
    (
        "What if paper had never been invented?",
        "Costly books, Fewer readers, Slower science, Coins for money, Stronger oral traditions, Larger forests",
        "4. Coins for money: Without banknotes, people would have carried heavy metal for every large purchase. "
        "Trade over long distances would have been slower and far more dangerous.",
    ),
    (
        "How do trains and planes differ?",
        "Speed, Ticket prices, Comfort on board, Pollution, Luggage rules, Risk of delays",
        "1. Speed: A plane covers a long distance several times faster than any train. "
        "On a short trip the train often wins, because it starts in the city centre and has no security queue.",
    ),
)


def _examples() -> Iterator[tuple[str, str]]:
    for question, titles, point in _EXAMPLES:
        yield "user", _OUTLINE.replace("{question}", question)
        yield "assistant", "\n".join(f"{number}. {title}" for number, title in enumerate(titles.split(", "), 1))
        yield "user", _EXPAND
        yield "assistant", point


OUTLINE_PROMPT: Conversation = (*_examples(), ("user", _OUTLINE))
POINT_PROMPT: Conversation = (*OUTLINE_PROMPT, ("assistant", "{outline}"), ("user", _EXPAND))
