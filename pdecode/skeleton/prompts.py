"""The default prompts. Small models follow examples better than instructions, so each shows two."""

from collections.abc import Sequence

Conversation = Sequence[tuple[str, str]]  # roles and texts; the last text may name {question}, {outline} or {point}

_OUTLINE = (
    "Outline an answer as a numbered list of up to {points} points, two to four words each.\nQuestion: {question}"
)
_EXPAND = "Question: {question}\nOutline:\n{outline}\nExplain point {number} only, in one or two sentences."

_BICYCLE = "How do I keep a bicycle in good shape?"
_BICYCLE_OUTLINE = (
    "1. Check tyre pressure\n2. Oil the chain\n3. Test the brakes\n"
    "4. Tighten loose bolts\n5. Wash off dirt\n6. Store it dry"
)
_WETLANDS = "Why are wetlands important?"
_WETLANDS_OUTLINE = (
    "1. Flood protection\n2. Cleaner water\n3. Homes for wildlife\n4. Carbon storage\n5. Food and jobs\n6. Recreation"
)

OUTLINE_PROMPT: Conversation = (
    ("user", _OUTLINE.replace("{question}", _BICYCLE)),
    ("assistant", _BICYCLE_OUTLINE),
    ("user", _OUTLINE.replace("{question}", _WETLANDS)),
    ("assistant", _WETLANDS_OUTLINE),
    ("user", _OUTLINE),
)
POINT_PROMPT: Conversation = (
    ("user", _EXPAND.format(question=_BICYCLE, outline=_BICYCLE_OUTLINE, number=2)),
    (
        "assistant",
        "2. Oil the chain: A dry chain wears out the gears and makes pedalling harder. "
        "Wipe it clean and add a drop of oil to each link every few weeks, and after every ride in the rain.",
    ),
    ("user", _EXPAND.format(question=_WETLANDS, outline=_WETLANDS_OUTLINE, number=1)),
    (
        "assistant",
        "1. Flood protection: Marshes soak up heavy rain like a sponge and release it slowly over many days. "
        "That lowers the peak of a flood and protects the towns and farms downstream.",
    ),
    ("user", _EXPAND),
)
