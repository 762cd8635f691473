"""Thoughts in other marks than <think>: Harmony's channels, Gemma 4's and Mistral's."""

import pytest
import tiny

import pdecode
from pdecode import Options
from pdecode.engine.request_state import make_guide
from pdecode.loading.tokenizer import with_its_end_token
from pdecode.text.query import make_query
from pdecode.text.transcript import Transcript

HARMONY = "<|start|> <|channel|> <|message|> <|end|> <|return|> <|call|> <|constrain|>".split()
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
THOUGHT, FINAL = "<|channel|>analysis<|message|>hm 1<|end|><|start|>assistant", "<|channel|>final<|message|>"


def speaking(lm, marks, template=TEMPLATE):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    tokenizer.chat_template = template
    return lm.replace(tokenizer=tokenizer)


@pytest.fixture(scope="module")
def harmony(lm):
    return speaking(lm, HARMONY)


def spelled(lm, text):
    return lm.tokenizer.encode(text, add_special_tokens=False)


def heard(lm, text, prompt="a", **options):
    """The reasoning and the text, as a stream shows them."""
    transcript, pieces = Transcript(make_query(lm, prompt, Options(**options))), []
    for token in spelled(lm, text):
        transcript.read([token])
        pieces.append(transcript.news())
    transcript.finish()
    pieces.append(transcript.news())
    assert "".join(piece.text for piece in pieces) == transcript.text
    assert "".join(piece.reasoning for piece in pieces) == (transcript.reasoning or "")
    return transcript.reasoning, transcript.text


@pytest.mark.parametrize(
    "output, options, expected",
    [
        (f"{THOUGHT}{FINAL}1 é<|return|>", {}, ("hm 1", "1 é")),
        (f"{FINAL}yes", {}, (None, "yes")),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", {}, ("hm 1", "{}")),
        (f"{THOUGHT}<|channel|>commentary to=f<|message|>{{}}<|call|>", {}, ("hm 1\n\n{}", "")),
        (f"{THOUGHT}<|channel|>fin", {}, ("hm 1", "")),
        (f"{THOUGHT}{FINAL}0 1 2", {"stop": ["1"]}, ("hm 1", "0 ")),
        ("at once", {"thinking": False}, (None, "at once")),
        (" on", {"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "go"}]}, (None, " on")),
        (" on", {"raw": True}, (None, " on")),
        (
            f" on<|end|><|start|>assistant{FINAL}x",
            {"prompt": THOUGHT.partition("<|end|>")[0], "raw": True},
            (" on", "x"),
        ),
    ],
)
def test_the_final_channel_is_the_text_and_the_others_are_the_reasoning(harmony, output, options, expected):
    assert heard(harmony, output, **options) == expected


def test_a_turn_ends_at_a_return_or_a_call_and_not_with_a_message(harmony):
    config = harmony.model.config.replace(end_tokens=spelled(harmony, "<|end|>"))
    assert with_its_end_token(config, harmony.tokenizer).end_tokens == (
        tiny.END,
        *spelled(harmony, "<|return|><|call|>"),
    )


def test_a_constraint_begins_with_the_final_message(harmony):
    def guided(text):
        guide = make_guide(harmony, make_query(harmony, "a", Options(constraint=pdecode.Regex("ab"))))
        guide.follow(spelled(harmony, text))
        allowed = [token for token in range(tiny.VOCAB) if guide.cursor.mask()[token // 32] >> token % 32 & 1]
        return guide, allowed

    assert len(guided(THOUGHT)[1]) > 300 and tiny.END not in guided(THOUGHT)[1]
    assert guided(f"{THOUGHT}<|channel|>final")[1] == spelled(harmony, "<|message|>")
    assert guided(f"{THOUGHT}{FINAL}")[1] == spelled(harmony, "a")
    kept, ending = guided(begun := "<|channel|>analysis<|message|>hm")[0].close(40)
    assert (
        harmony.tokenizer.decode(spelled(harmony, begun)[:kept] + ending)
        == f"{begun}<|end|><|start|>assistant{FINAL}ab"
    )


@pytest.mark.parametrize(
    "opening, label, closing", [("<|channel>", "thought\n", "<channel|>"), ("[THINK]", "", "[/THINK]")]
)
def test_other_pairs_of_marks(lm, opening, label, closing):
    lm = speaking(lm, [opening, closing], tiny.TEMPLATE)
    assert heard(lm, f"{opening}{label}the hm{closing}yes") == ("the hm", "yes") and heard(lm, "no") == (None, "no")
    lm = speaking(lm, [opening, closing], tiny.TEMPLATE.replace("{{ opening }}", f"{{{{ {opening + label!r} }}}}"))
    assert heard(lm, f"the hm{closing}yes") == ("the hm", "yes")
    assert heard(lm, "yes", thinking=False) == (None, "yes")
