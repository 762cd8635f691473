"""Decides from its wording whether a question has an answer of independent points. It knows English only.

Steps that build on each other (maths, code, estimates), texts that must flow (letters, stories) and one-line facts
do not. Advice, explanations, comparisons and what-ifs do.
"""

import re


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_LONGEST = 1200  # characters; a longer message carries a document to work on
_LISTS = (
    r"ways|tips|steps|reasons|benefits|advantages|disadvantages|pros and cons|factors|causes|effects|differences|"
    r"strategies|techniques|methods|ideas|examples|challenges|risks|implications|consequences|symptoms|types|kinds|"
    r"practices|things|features|principles|considerations|signs|options|mistakes"
)
_TEXTS = (
    r"poem|haiku|sonnet|limerick|song|lyrics|story|tale|essay|letter|e-?mail|speech|toast|blog|post|article|review|"
    r"script|scene|dialogue|paragraph|joke|tweet|slogan|message|note|description|announcement|biography|bio"
)
_SEQUENTIAL = _any(
    # code
    r"```|\b(implement|debug|refactor|regex|regular expression|stack trace|compiler? error)\b",
    r"\b(write|develop|create|build|give|show|fix)\b.{0,60}\b(function|program|code|class|query|algorithm|snippet)\b",
    r"\b(how (do|can|would) (i|you)|how to)\b.{0,80}\b(in|using|with) (python|java(script)?|c\+\+|c#|rust|sql|bash)",
    # maths and estimates
    r"\d\s*[+*/^=<>\u00d7\u00f7]\s*[\d(a-z]|\d - \d|\b[a-z]\s*[=^]\s*-?\d|\b[a-z]\([a-z\d]\)|\d\s*% of\b",
    r"\b(solve (for|the|this)|calculate|compute the|prove that|equation|inequality|integral|derivative|square root)\b",
    r"\b(find|what is) the (value|length|area|sum|probability|remainder|volume|slope)\b",
    r"\bhow (many|much|long|old|far|tall)\b|\bestimate (the|how)\b|\bstep.by.step\b",
    # prose, and work on a given text
    rf"\b(write|compose|draft|craft|pen|tell me)\b(?!.{{0,30}}\b({_LISTS})\b).{{0,60}}\b({_TEXTS})s?\b",
    r"^\W*(please )?(translate|summari[sz]e|rewrite|rephrase|paraphrase|proofread|correct|continue|classify)\b",
    r"\b(pretend|role-?play|act as|in character|imagine you are|introduce yourself)\b",
    r"\bin (one|a single) (word|sentence)\b",
    r"^\W*as an? [^,]{1,60}, (what|how) would you\b",
)
_OPEN = _any(
    rf"\b({_LISTS})\b",
    r"\b(what if|what would happen|why|explain|describe|discuss|compare|suggest|recommend|advice|list|outline|plan)\b",
    r"\bhow (can|could|do|does|did|should|would|might|to|has|have|will|is|are)\b",
    r"\bwhat (should|can|could|might|would|makes|are)\b|\b(impact|role|importance|significance) of\b",
)


def suits_skeleton(question: str) -> bool:
    return len(question) <= _LONGEST and not _SEQUENTIAL.search(question) and bool(_OPEN.search(question))
