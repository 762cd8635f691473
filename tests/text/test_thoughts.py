"""Thoughts whose marks are several tokens, the switches of templates, and prompts that end inside a thought."""

import random

import pytest
import tiny

import pdecode
from pdecode import Options
from pdecode.engine.request_state import make_guide
from pdecode.grammar.cursor import has_bit
from pdecode.text.query import make_query
from pdecode.text.transcript import Transcript

OPENS = tiny.TEMPLATE.replace("{{ opening }}", "<think>")  # as OLMo 3 Think's does
ASKS = (  # as Granite 3.3's does
    "{% if thinking and messages[0].role != 'system' %}Use <think></think> and <response></response>.{% endif %}"
    + tiny.TEMPLATE
)
PIECES = [".</", "</", "think", ">\n\n", "><", ">a", "<th", "ink>", "</think>b"]  # tokens that cut across the marks


def under(lm, template, thinking=False):
    tokenizer = tiny.make_tokenizer(thinking)
    tokenizer.add_tokens(PIECES * (not thinking))
    tokenizer.chat_template = template
    return lm.replace(tokenizer=tokenizer)


def cut_anyhow(lm, text, rng):
    tokens, known = [], {lm.tokenizer.decode([token]): token for token in range(4, len(lm.tokenizer))}
    while text:
        piece = rng.choice([piece for piece in known if text.startswith(piece)])
        tokens, text = [*tokens, known[piece]], text.removeprefix(piece)
    return tokens


def heard(query, tokens):
    transcript, pieces = Transcript(query), []
    for token in tokens:
        transcript.read([token])
        pieces.append(transcript.news())
    transcript.finish()
    pieces.append(transcript.news())
    assert "".join(piece.text for piece in pieces) == transcript.text
    assert "".join(piece.reasoning for piece in pieces) == (transcript.reasoning or "")
    return transcript.reasoning, transcript.text


@pytest.mark.parametrize(
    "template, output, expected",
    [
        (OPENS, "a STOP </thin k.</think>\n\nb </think> STOP", ("a STOP </thin k.", "b </think>")),
        (OPENS, "a </thin", ("a </thin", "")),
        (ASKS, "<think>a</think><response>b <i></response>", ("a", "b <i>")),
        (ASKS, "<think>a</think>b</response>", ("a", "b</response>")),
        (ASKS, "<thin ice <think>", (None, "<thin ice <think>")),
        (ASKS, "<thi", (None, "<thi")),
    ],
    ids=range(6),
)
def test_marks_are_found_however_they_are_cut_into_tokens(lm, template, output, expected):
    own, rng = under(lm, template), random.Random(0)
    query = make_query(own, "a", Options(stop=" STOP"))
    assert {heard(query, cut_anyhow(own, output, rng)) for _ in range(20)} == {expected}


@pytest.mark.parametrize(
    "template, output, answer",
    [
        (OPENS, "x.</think>ab", "ab"),
        (OPENS, "</think>b", "b"),
        (ASKS, "<think>x</think><a", "<a"),
        (ASKS, "<a", "<a"),
        (ASKS, "<", "<"),
        (OPENS, "x</think>aa", None),
        (OPENS, "x</think", None),
        (ASKS, "<thia", None),
    ],
    ids=range(8),
)
def test_a_constraint_begins_where_the_mark_ends(lm, template, output, answer):
    own, rng = under(lm, template), random.Random(0)
    query = make_query(own, "a", Options(constraint=pdecode.Regex("a?b|<a?")))
    for _ in range(20):
        cursor, tokens = make_guide(own, query).cursor, [*cut_anyhow(own, output, rng), tiny.END]
        allowed = [(has_bit(cursor.mask(), token), cursor.push(token)) for token in tokens]
        assert all(in_the_mask <= pushed for in_the_mask, pushed in allowed)
        assert all(pushed for _, pushed in allowed) == (answer is not None)
        assert answer is None or cursor.text().decode() == heard(query, tokens)[1] == answer


def test_closing_in_time_finishes_the_mark(lm):
    own = under(lm, OPENS)
    guide = make_guide(own, make_query(own, "a", Options(constraint=pdecode.Regex("ab"))))
    guide.follow(tokens := own.tokenizer.encode("x</th", add_special_tokens=False))
    kept, ending = guide.close(40)
    assert own.tokenizer.decode(tokens[:kept] + ending) == "x</think>ab"


def test_thinking_reaches_whichever_variable_switches_it(lm):
    def prompt(**options):
        query = make_query(own, "a", Options(**options))
        return own.tokenizer.decode(query.tokens), bool(query.thought and query.thought.opened)

    own = under(lm, ASKS)
    assert prompt(thinking=True) == prompt(template_args={"thinking": True}) != prompt(thinking=False) == prompt()
    assert prompt(thinking=True, system="b") == (prompt(system="b")[0] + "<think>", True)


def test_an_effort_reaches_a_template_that_takes_it(lm):
    own = under(lm, "{{ reasoning_effort }}" + OPENS)
    assert own.tokenizer.decode(pdecode.encode(own, ["a"], reasoning_effort="low")[0][0]).startswith("low")
    assert make_query(own, "a", Options(reasoning_effort="none")).thought is None
    assert make_query(lm, "a", Options(reasoning_effort="low")).notes == (
        "The chat template makes no use of reasoning_effort.",
    )


@pytest.mark.parametrize("marks_are_tokens", [True, False])
@pytest.mark.parametrize(
    "prompt, is_open",
    [
        ("<|im_start|>assistant\n<think>\nLet me see what", True),
        ("Question: why?\n<think>Because", True),
        ("User: why? Assistant: <think> Because", True),
        ("<think>a</think>b\nQ: c\n<think>d", True),
        ("What is <think> for", False),
        ("Write `<think>` first", False),
        ("<think>a</think>b", False),
        ("<|im_start|><think>a<|im_end|><|im_start|>b", False),
    ],
    ids=range(8),
)
def test_a_raw_prompt_may_end_inside_a_thought(lm, marks_are_tokens, prompt, is_open):
    own = under(lm, OPENS, marks_are_tokens)
    output = own.tokenizer.encode(" a. b</think>c. d", add_special_tokens=False)
    expected = (" a. b", "c") if is_open else (None, " a")
    assert heard(make_query(own, prompt, Options(raw=True, stop=".")), output) == expected
