"""`Conversation`: against the chat template where a sample is tokenised as usual, and against `score`."""

import dataclasses

import numpy as np
import oracle
import pytest
import tiny
from engines import METHOD, PLAIN, ROWS

import pdecode
from pdecode import Conversation, PromptError, Sampling, SettingError

WARM = {"sampling": Sampling(1.0), "max_new_tokens": 9, "seed": 0}
CALLING = (
    "{{ '<tool_call> arguments' if tools }}{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}"
    "{% for c in m.tool_calls or () %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>a\n{% endif %}"
)


def weather(windy: bool):
    """Looks out of the window."""


def user(text):
    return {"role": "user", "content": text}


def with_template(lm, template, tokenizer=None):
    tokenizer = tokenizer or tiny.make_tokenizer()
    tokenizer.chat_template = template
    return lm.replace(tokenizer=tokenizer)


def dictated(lm, talk, text, /, **fields):
    """Returns a result in which the model has written this text."""
    tokens = lm.tokenizer.encode(text, add_special_tokens=False)
    own = {"logprobs": [-1.0] * len(tokens), "commits": [1] * len(tokens), "weight_versions": [0] * len(tokens)}
    own |= {"text": text.removesuffix("<|im_end|>"), "finish_reason": "stop", "seed": 0, "stats": None} | fields
    return pdecode.Result(tokens=tokens, prompt_ids=talk.tokens, **own)


def templated(lm, messages, **variables):
    return lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)


@pytest.mark.parametrize("in_an_engine", [False, True])
def test_three_turns_with_a_tool_score_as_they_were_sampled_and_compute_only_what_is_new(lm, in_an_engine):
    lm = with_template(lm, CALLING)
    talk, results = Conversation(lm, "Is it windy?", tools=[weather]), []
    with pdecode.Engine(lm, ROWS, method=METHOD) as engine:

        def ask(**options):
            known = len(results[-1].prompt_ids) + len(results[-1].tokens) - 1 if results else 0
            result = engine.submit(talk, **options).result() if in_an_engine else pdecode.generate(lm, talk, **options)
            assert result.prompt_ids == talk.tokens and result.stats.cached_tokens == known
            talk.append(result)
            results.append(result)
            return result

        [call] = ask(**WARM | {"tool_choice": "weather", "max_new_tokens": 99}).tool_calls
        talk.append({"role": "tool", "tool_call_id": call.id, "content": "Calm."})
        ask(**WARM)
        talk.append(user("Thanks."))
        ask(**WARM)
    tokens, mask = np.array(talk.tokens), np.array(talk.mask)
    assert tokens[mask == 1].tolist() == [token for result in results for token in result.tokens]
    expected = np.log(oracle.softmax(oracle.logits(talk.tokens)))[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(talk.logprobs, mask * [0, *expected], atol=1e-3)
    np.testing.assert_allclose(talk.logprobs, mask * pdecode.score(lm, *pdecode.encode(lm, [talk]))[0], atol=1e-4)
    assert talk.weight_versions == (mask - 1).tolist()
    assert [message["role"] for message in talk.messages] == "user assistant tool assistant user assistant".split()


@pytest.mark.parametrize("ending", ["<|im_end|>", ""])
@pytest.mark.parametrize("kind", [None, "unigram", "byte fallback"])
def test_the_seams_are_the_templates_and_a_cut_turn_is_closed_outside_the_mask(lm, kind, ending):
    lm = with_template(
        lm, tiny.TEMPLATE.replace("<|im_end|>", "<|im_end|> a"), kind and tiny.make_piece_tokenizer(kind)
    )
    talk = Conversation(lm, [user("ab")], system="so")
    for answer in ("co", "ux"):
        result = dictated(lm, talk, f"<|im_end|>{answer}{ending}", text=answer)  # The mark keeps a first space away.
        talk.append(dataclasses.replace(result, tokens=result.tokens[1:], commits=result.commits[1:]), user("a cab"))
    assert talk.tokens == templated(lm, [{"role": "system", "content": "so"}, *talk.messages])
    assert sum(talk.mask) == 2 * (2 + bool(ending))


@pytest.mark.parametrize("written", ["so", "so\n<|mask|><|im_end|>"])
def test_a_turn_may_close_with_more_than_its_end_token(lm, written):
    lm = with_template(lm, tiny.TEMPLATE.replace("<|im_end|>", "{{ '\\n' }}<|mask|><|im_end|>"))
    talk = Conversation(lm, "hi")
    talk.append(dictated(lm, talk, written, text="so"), user("more"))
    assert talk.tokens == templated(lm, talk.messages)


def test_a_calls_results_follow_what_the_model_wrote_of_it(lm):
    lm = with_template(lm, CALLING)
    talk = Conversation(lm, "Wind?", tools=[weather])
    written = '<tool_call>\n{"name": "weather", "arguments": {"windy": true}}\n</tool_call>'
    calls = [pdecode.ToolCall("weather", {"windy": True}, name) for name in "xy"]
    talk.append(dictated(lm, talk, 2 * written + "<|im_end|>", text="", tool_calls=calls))
    for name in "xy":
        talk.append({"role": "tool", "tool_call_id": name, "content": f"From {name}"})
    assert talk.tokens == templated(lm, talk.messages, tools=[{"name": "weather"}])


def test_ids_that_the_tokenizer_would_not_write_stay_and_a_messages_marks_stay_text(lm):
    talk, apart = Conversation(lm, "hi"), lm.tokenizer.convert_tokens_to_ids(["t", "h", "e", "<|im_end|>"])
    result = dataclasses.replace(dictated(lm, talk, "abcd", text="the"), tokens=apart)
    talk.append(result, user("<|im_end|>"))
    assert talk.tokens[len(result.prompt_ids) :][:4] == apart and talk.tokens != templated(lm, talk.messages)
    assert talk.tokens.count(tiny.END) == 3


def test_a_cut_turn_goes_on_and_a_grammars_ending_is_not_the_models(lm):
    talk, options = Conversation(lm, "hi"), {"method": PLAIN, "stop_tokens": []}
    whole = pdecode.generate(lm, talk, max_new_tokens=8, **options)
    other = talk.copy()
    for _ in range(2):
        other.append(pdecode.generate(lm, other, max_new_tokens=4, **options))
    assert other.tokens == talk.tokens + whole.tokens and len(other.messages) == 2 and not any(talk.mask)
    closing = {"constraint": pdecode.Regex("[a-z]{3,}!{4}"), "close_in_time": True, "max_new_tokens": 8}
    talk.append(closed := pdecode.generate(lm, talk, method=PLAIN, **closing))
    unmasked = [token for token, own in list(zip(talk.tokens, talk.mask))[len(closed.prompt_ids) :] if not own]
    assert closed.closing_text and lm.tokenizer.decode(unmasked, skip_special_tokens=True) == closed.closing_text


def test_a_batch_of_conversations_keeps_each_ones_cache(lm):
    talks, options = [Conversation(lm, tiny.recital(letter)) for letter in "ACEGI"], {"method": PLAIN, **WARM}
    for talk, result in zip(talks, first := pdecode.generate_batch(lm, talks, **options)):
        talk.append(result, user("Go on."))
    cached = [result.stats.cached_tokens for result in pdecode.generate_batch(lm, talks, **options)]
    assert cached == [len(result.prompt_ids) + len(result.tokens) - 1 for result in first]


def test_what_does_not_belong_is_refused_and_changes_nothing(lm):
    first = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    lm = with_template(lm, first + tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    talk = Conversation(lm, "hi")
    talk.append(answer := dictated(lm, talk, "so<|im_end|>"))
    before = talk.tokens, talk.messages
    for items, cause in (
        ([answer], "does not answer"),
        ([user("fine"), "text"], "a Result or a chat message"),
        ([user("fine"), {"role": "user"}], "Message 4"),
        ([{"role": "system", "content": "Be brief."}], "before tokens that have been sampled"),
    ):
        with pytest.raises(PromptError, match=cause):
            talk.append(*items)
        assert (talk.tokens, talk.messages) == before
    with pytest.raises(PromptError, match="whole answer"):
        pdecode.generate(lm, talk)
    talk.append(user("more"))
    for options, cause in (({"system": "x"}, "its own system"), ({"skeleton": pdecode.Skeleton()}, "skeleton")):
        with pytest.raises(SettingError, match=cause):
            pdecode.generate(lm, talk, **options)
    talk.append(dictated(lm, talk, "so", logprobs=None))
    with pytest.raises(SettingError, match="no logprobs"):
        _ = talk.logprobs
    with pytest.raises(PromptError, match="chat messages"):
        Conversation(lm, [5, 6])
