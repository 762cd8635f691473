"""From tokens to text: streams, stop strings and thoughts, against the tokenizer's own decoding of the whole."""

import itertools
import random

import pytest
import tiny

import pdecode
from pdecode import Options, generate
from pdecode.text import detokeniser
from pdecode.text.query import make_query
from pdecode.text.transcript import Transcript

KINDS = ["byte level", "byte fallback", "unigram"]
METHODS = [pdecode.Autoregressive(), pdecode.Recycling(6)]


def speaking(lm, kind):
    return lm.replace(tokenizer=tiny.make_tokenizer() if kind == "byte level" else tiny.make_piece_tokenizer(kind))


def transcribed(lm, passes, prompt="a", **options):
    """The transcript, and what a stream shows after each pass."""
    transcript, pieces = Transcript(make_query(lm, prompt, Options(**options))), []
    for number, tokens in enumerate(passes, 1):
        transcript.read(tokens)
        if number == len(passes):
            transcript.finish()
        pieces.append(transcript.news())
    assert "".join(piece.text for piece in pieces) == transcript.text
    assert "".join(piece.reasoning for piece in pieces) == (transcript.reasoning or "")
    return transcript, pieces


def spoken(lm, text, prompt="a", **options):
    return transcribed(
        lm, [[token] for token in lm.tokenizer.encode(text, add_special_tokens=False)], prompt, **options
    )


def cut(rng, tokens):
    edges = sorted({0, len(tokens), *rng.choices(range(len(tokens)), k=rng.randrange(8))})
    return [tokens[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize("kind", KINDS)
def test_any_cutting_into_passes_gives_the_same_text_stream_and_stop(lm, kind):
    lm, rng, stopped = speaking(lm, kind), random.Random(0), 0
    decode, parts = lm.tokenizer.backend_tokenizer.decode, [*"abco é\n", " a", "ab", "  ", "<|mask|>", "\ufffd"]
    parts += [] if kind == "unigram" else ["😀", "潮", "\n😀"]
    for _ in range(300):
        tokens = lm.tokenizer.encode("x" + "".join(rng.choices(parts, k=rng.randrange(12))), add_special_tokens=False)
        stops = ["".join(rng.choices([*"abc \né", "😀"], k=rng.randrange(1, 3))) for _ in range(rng.randrange(3))]
        texts = [decode(tokens[:count]) for count in range(len(tokens) + 1)]
        count = next((n for n, text in enumerate(texts) if any(stop in text for stop in stops)), len(tokens))
        expected = texts[count][
            : min((texts[count].find(stop) for stop in stops if stop in texts[count]), default=None)
        ]
        transcript, _ = transcribed(lm, cut(rng, tokens), stop=stops)
        assert (transcript.tokens, transcript.text) == (tokens[:count], expected)
        assert "".join(transcript.spellings) == texts[count]
        stopped += transcript.stopped

        noise = rng.choices(range(3, tiny.VOCAB), k=60)  # broken characters, and ids that the tokenizer lacks
        one, other = (transcribed(lm, cut(rng, noise), stop=stops)[0] for _ in "12")
        assert (one.tokens, one.text, one.spellings) == (other.tokens, other.text, other.spellings)
        assert kind == "byte fallback" or stops or one.text == decode(noise)
    assert stopped > 50


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("text", ["a 😀\n", "\ufffd", "<|mask|>", None])
def test_a_stream_decodes_each_token_a_bounded_number_of_times(lm, kind, text, monkeypatch):
    """The library's stream decodes all that it holds at each step, so what it holds is counted."""
    lm, held, push = speaking(lm, kind), [], detokeniser.Detokeniser.push

    def counted(speller, token):
        held.append(len(speller._waiting))
        return push(speller, token)

    monkeypatch.setattr(detokeniser.Detokeniser, "push", counted)
    tokens = lm.tokenizer.encode(text or "😀", add_special_tokens=False)
    tokens = (tokens if text else tokens[-4:-3]) * 500  # without a text: a character that is begun again and again
    transcript, _ = transcribed(lm, [[token] for token in tokens], stop="never")
    assert max(held) < 40 and (text == "\ufffd" or transcript.text == lm.tokenizer.backend_tokenizer.decode(tokens))


def test_a_stream_shows_neither_half_a_character_nor_the_start_of_a_stop(lm):
    _, pieces = spoken(lm, "x😀ABxABC", stop="ABC")
    assert [piece.text for piece in pieces] == ["x", "", "", "", "😀", "", "", "ABx", "", "", ""]


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_a_line_break_before_an_emojis_bytes(lm, method):
    lm = speaking(lm, "byte fallback")
    script = lm.tokenizer.convert_tokens_to_ids(["x", "o", "<0x0A>", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "c"])
    lm, prompt = tiny.scripted(lm, script), [*script[:4], script[0]]  # so that a drafter has something to copy
    result = generate(lm, prompt, stop="\n", method=method, max_new_tokens=7)
    assert (result.text, result.tokens) == ("o", script[1:3])
    for limit, text in ((3, "o\n\ufffd"), (7, "o\n😀c")):
        pieces = list(pdecode.stream(lm, prompt, method=method, max_new_tokens=limit))
        assert "".join(piece.text for piece in pieces) == pieces[-1].result.text == text


@pytest.mark.parametrize(
    "stop, text, count",
    [("<|mask|>", "ab\n", 5), ("\n<|mask|>u", "ab", 6), ("<|mask|>x", "ab\nuc", 7), ("<", "ab\nuc", 7)],
)
def test_a_stop_string_may_spell_a_special_token(lm, stop, text, count):
    transcript, _ = spoken(lm, "a<|im_start|>b\n<|mask|>uc", stop=stop)
    assert (transcript.text, len(transcript.tokens)) == (text, count)


@pytest.fixture
def thinker(lm):
    return lm.replace(tokenizer=tiny.make_tokenizer(thinking=True))


def test_thoughts(thinker):
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>\nLet me see what"}]
    for text, prompt, options, thought in (
        ("<think>\nA STOP\n</think>\n\nB STOP", "a", {}, "A STOP"),
        ("A STOP</think>B STOP", "a", {"thinking": True}, "A STOP"),
        (" A STOP\n</think>B STOP", begun, {}, " A STOP"),
        ("B STOP", [*begun, {"role": "user", "content": "<think>"}], {}, None),
        ("B STOP", "What is <think> for", {"raw": True}, None),
    ):
        transcript, _ = spoken(thinker, text, prompt, stop=" STOP", **options)
        assert (transcript.reasoning, transcript.text) == (thought, "B")
    options = {"constraint": pdecode.Regex("[xy]{3}"), "thinking": True, "method": METHODS[1], "max_new_tokens": 20}
    cut, result = (generate(thinker, "a", close_in_time=closes, **options) for closes in (False, True))
    assert cut.reasoning and (cut.text, cut.valid, cut.finish_reason) == ("", False, "length")
    assert result.reasoning and len(result.text) == 3 and set(result.text) <= set("xy") and result.valid
    assert result.closing_text == result.text


@pytest.mark.parametrize("marks_are_tokens", [True, False])
def test_thinking_false_closes_a_thought_that_the_template_opens(lm, marks_are_tokens):
    thinker = lm.replace(tokenizer=tiny.make_tokenizer(thinking=marks_are_tokens))
    thinker.tokenizer.chat_template = tiny.TEMPLATE + "{{ '<think>\n' }}"
    request = make_query(thinker, "a", Options(thinking=False))
    assert request.thought is None and thinker.tokenizer.decode(request.tokens).endswith("<think>\n\n</think>\n\n")


def test_a_thought_against_orders_is_noted(thinker):
    script = thinker.tokenizer.convert_tokens_to_ids(["Ċ", "<think>", "x"])
    result = generate(tiny.scripted(thinker, script), "a", thinking=False, method=METHODS[0], max_new_tokens=2)
    assert result.tokens == script[1:] and "thinking=False" in result.notes[0]


def test_any_tokens_spell_valid_text_even_where_a_broken_character_precedes_a_mark(lm):
    tokenizer, rng = tiny.make_tokenizer(thinking=True), random.Random(0)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = "{{ '<tool_call> arguments' if tools }}" + tokenizer.chat_template
    lm, names = lm.replace(tokenizer=tokenizer), ["Ò", "<think>", "</think>", "<tool_call>", "<|mask|>", "a", "Ġ"]
    ids = tokenizer.convert_tokens_to_ids(names)
    assert transcribed(lm, [ids[:2]])[0].text == "\ufffd<think>"
    for options in [{}, {"tools": [{"name": "now"}]}] * 200:
        transcript, _ = transcribed(lm, cut(rng, rng.choices(ids, k=5)), **options)
        assert not any("\ud800" <= x <= "\udfff" for x in transcript.text + (transcript.reasoning or ""))
