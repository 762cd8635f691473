"""Each paper's headline figure, beside what its method does on this model and device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pdecode.bench.methods import Entrant, compare
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.jacobi import Jacobi
from pdecode.decoding.methods.lookahead import Lookahead
from pdecode.decoding.methods.set_block import SetBlock
from pdecode.grammar import JsonSchema
from pdecode.loading.heads import certified_head
from pdecode.loading.language_model import LanguageModel
from pdecode.skeleton import Skeleton
from pdecode.text.prompts import Prompt

_PEOPLE = (
    "Marta Lindqvist, 34, lives in Tallinn and works remotely for Harbour Analytics.",
    "Based in Lyon, Owen Pritchard is 52 and has an office job at Copperleaf.",
    "Ines Carvalho, who is 27, works from home for Bluefield Systems and lives in Dundee.",
    "At 45, Tomas Novak of Graz works on site at Redwood Freight.",
    "Amara Okafor lives in Leeds, is 61 years old, and is employed by Northwind in the office.",
    "Felix Brandt, a 23-year-old from Turin, has a remote job at Pinecrest Media.",
)
_FIELDS = {"name": "string", "age": "integer", "city": "string", "company": "string", "remote": "boolean"}
_QUESTIONS = (
    "How can I keep a flat cool in summer without air conditioning?",
    "Why are bees important for farming?",
    "What if every road had a bicycle lane?",
)
_TOKENS_PER_ANSWER = 5  # A skeleton's limit is so many times that of the others.


class Paper(NamedTuple):
    name: str
    claim: str
    difference: str  # between its setting and the one that is run here


class Finding(NamedTuple):
    """The three figures are against plain decoding, or for EPIC against the same method with no constraint."""

    paper: str
    claim: str
    fewer_passes: float  # for each token
    speed: float
    same_outputs: str
    difference: str


_JACOBI = Paper("Jacobi", "up to 1.38x", "it translates with encoder-decoder models")
_LOOKAHEAD = Paper("Lookahead(15, 5, 15)", "1.6x to 2.3x", "it has a 7B model on an A100, where 120 tokens cost little")
_SIZED = Paper("Lookahead()", "", "sized to this device, with its n-grams in recycling's tree")
_HEAD = Paper("CSV-Decode", "2.67x to 4.95x", "a whole decode, under a sketch; its clusters rule out few rows here")
_BLOCKS = Paper("Set blocks", "3.0x to 3.8x fewer passes", "it trains 8B on 70B tokens; ours is a LoRA for one task")
_EPIC = Paper("EPIC", "1.00x, where its baseline has 0.81x", "it has diffusion models; ours is a schema on set blocks")
_SKELETON = Paper("Skeleton-of-Thought", "up to 2.39x", "it has far larger models; our time includes all prefill")


def findings(lm: LanguageModel, blocks: LanguageModel, prompts: Sequence[Prompt], limit: int) -> Iterator[Finding]:
    """Runs the methods greedily, at batch 1.

    Args:
        lm: The model for all but set blocks.
        blocks: A model that was trained for those, on turning a sentence about a person into JSON.
        prompts: What the lossless methods are given.
        limit: Their most new tokens.
    """
    plain: dict[str, Any] = {"method": Autoregressive(), "max_new_tokens": limit}
    head = certified_head(lm, measure=False)
    lossless = {_JACOBI: Jacobi(), _LOOKAHEAD: Lookahead(15, 5, 15), _SIZED: Lookahead()}
    changes: dict[Paper, dict[str, Any]] = {paper: {"method": method} for paper, method in lossless.items()}
    yield from _against(lm, plain, changes | {_HEAD: {"head": head}}, prompts)

    unverified = {"method": SetBlock(verify=False)}
    yield from _against(blocks, plain, {_BLOCKS: unverified}, _PEOPLE)
    properties = {name: {"type": kind} for name, kind in _FIELDS.items()}
    schema = JsonSchema(
        {"type": "object", "properties": properties, "required": [*_FIELDS], "additionalProperties": False}
    )
    yield from _against(blocks, plain | unverified, {_EPIC: {"constraint": schema}}, _PEOPLE)

    long = plain | {"max_new_tokens": _TOKENS_PER_ANSWER * limit}
    yield from _against(lm, long, {_SKELETON: {"skeleton": Skeleton("always")}}, _QUESTIONS, with_prefill=True)


def _against(
    lm: LanguageModel,
    baseline: dict[str, Any],
    changes: Mapping[Paper, dict[str, Any]],
    prompts: Sequence[Prompt],
    with_prefill: bool = False,
) -> Iterator[Finding]:
    """A constraint is run once beforehand, since it builds its tables and its hole checker when it first needs them."""
    options = {"": baseline} | {paper.name: baseline | own for paper, own in changes.items()}
    if constrained := {name: Entrant(lm, **own) for name, own in options.items() if "constraint" in own}:
        compare(constrained, prompts)
    figures = compare({name: Entrant(lm, **own) for name, own in options.items()}, prompts)
    rate = "tokens_per_second_with_prefill" if with_prefill else "tokens_per_second"
    for paper in changes:
        own, first = figures[paper.name], figures[""]
        passes, speed = (own[x] / max(first[x], 1e-9) for x in ("tokens_per_pass", rate))
        yield Finding(paper.name, paper.claim, passes, speed, f"{own['matched']}/{own['prompts']}", paper.difference)
