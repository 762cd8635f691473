"""The default prompts. Small models follow examples better than instructions, so they show three.

A point's prompt goes on from the outline's conversation, which is cached by then. It does not name the point, since
the answer is prefilled with its title; so that title is all that each point has to prefill for itself.
"""

from collections.abc import Iterator, Sequence

Conversation = Sequence[tuple[str, str]]  # roles and texts, which may name {question}, {outline} and so on

_OUTLINE = (
    "Outline a full answer as a numbered list of up to {points} different points, two to five words each. "
    "If a point needs the text of earlier ones, name them, as in (after 1, 2).\nQuestion: {question}"
)
_EXPAND = "Answer with one point only, in two or three specific sentences. Leave the other points' matters out."
_EXAMPLES = (  # a question, the titles of its outline, and one point explained
    (
        "How do trains and planes differ, and which should I take?",
        "Speed; Ticket prices; Comfort on board; Pollution; Luggage rules; Which to take (after 1, 2)",
        "1. Speed: A plane cruises at about 850 km/h, nearly three times as fast as the best trains. "
        "Below some 600 km the train often wins anyway, because it starts in the city centre and has no security "
        "queue.",
    ),
    (
        "What if paper had never been invented?",
        "Books stay a luxury; Slower science; Coins for all money; Stronger oral traditions; Smaller states; "
        "Larger forests",
        "3. Coins for all money: Without banknotes or cheques, people would have carried heavy metal for every large "
        "purchase. A merchant going from Venice to Bruges would have needed guards for his chests. Trade over long "
        "distances would have stayed slow and risky.",
    ),
    (
        "Why do bicycles wear out, and how do I keep mine in good shape?",
        "Why parts wear; Check tyre pressure; Oil the chain; Test the brakes; Tighten loose bolts; Store it dry",
        "3. Oil the chain: A dry chain grinds down the gears and makes pedalling harder. Wipe it with a rag and put a "
        "drop of oil on each link every few weeks, and after every ride in the rain. Wipe off what is left over, or it "
        "will gather grit.",
    ),
)


def _examples() -> Iterator[tuple[str, str]]:
    for question, titles, point in _EXAMPLES:
        yield "user", _OUTLINE.replace("{question}", question)
        yield "assistant", "\n".join(f"{number}. {title}" for number, title in enumerate(titles.split("; "), 1))
        yield "user", _EXPAND
        yield "assistant", point


OUTLINE_PROMPT: Conversation = (*_examples(), ("user", _OUTLINE))
POINT_PROMPT: Conversation = (*OUTLINE_PROMPT, ("assistant", "{outline}"), ("user", _EXPAND))
