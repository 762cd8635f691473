"""The server's answers, whole and streamed, against `generate`."""

import json
import re

import pytest
from engines import METHOD, solo
from loras import with_a_lora
from servers import CHAT, COMPLETION, HELLO, RESPONSES, events, scripted, serving, whole

import pdecode
from pdecode import Sampling

NUMBER = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "pick", "parameters": NUMBER}}]
# A body's fields, and the options of `generate` that mean the same.
CASES = {
    "sampled": ({}, {}),
    "greedy": ({"temperature": 0}, {"sampling": None}),
    "cut-offs": (
        {"top_k": 9, "min_p": 0.1, "presence_penalty": 1, "logit_bias": {"70": 3}},
        {"sampling": Sampling(1.0, 9, min_p=0.1, presence_penalty=1, logit_bias={70: 3})},
    ),
    "stops": ({"stop": ["e", "an"], "min_tokens": 3}, {"stop": ["e", "an"], "min_new_tokens": 3}),
    "bans": ({"bad_words": ["a"], "ignore_eos": True}, {"banned": ["a"], "stop_tokens": []}),
    "a regex": ({"structured_outputs": {"regex": "[a-c]{9}"}}, {"constraint": pdecode.Regex("[a-c]{9}")}),
    "a choice": ({"guided_choice": ["yes", "no"]}, {"constraint": pdecode.Choice(["yes", "no"])}),
    "a grammar": ({"guided_grammar": 'start: "a"+ "b"'}, {"constraint": pdecode.Grammar('start: "a"+ "b"')}),
    "a schema as text": ({"guided_json": json.dumps(NUMBER)}, {"constraint": pdecode.JsonSchema(NUMBER)}),
}


def merged(into, more):
    """Joins the pieces of a stream as clients do: texts and lists are appended, and the rest is replaced."""
    for key, value in more.items():
        if isinstance(value, dict):
            merged(into.setdefault(key, {}), value)
        elif isinstance(value, str | list) and into.get(key) is not None:
            into[key] = into[key] + value
        elif value is not None or key not in into:
            into[key] = value
    return into


def streamed(server, url=CHAT, **body):
    """Returns the choices that a stream adds up to, and its usage."""
    *chunks, last = events(server, url, **body, stream_options={"include_usage": True})
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1 and not last["choices"]
    choices = {}
    for [choice] in (chunk["choices"] for chunk in chunks):
        own = choices.setdefault(choice["index"], {})
        assert own.get("finish_reason") is None
        merged(own, choice)
    return [choices[index] for index in sorted(choices)], last["usage"]


def both_ways(server, url=CHAT, **body):
    """Returns the whole answer, once it is certain that a stream says the same."""
    answer, (choices, usage) = whole(server, url, **body), streamed(server, url, **body)
    for choice, own in zip(answer["choices"], choices, strict=True):
        if url == CHAT:
            own["message"] = own.pop("delta") | {"refusal": None}
            if calls := own["message"].get("tool_calls"):
                assert [call.pop("index") for call in calls] == list(range(len(calls)))
                own["message"]["content"] = own["message"]["content"] or None
        assert rounded(own) == rounded(choice)
    assert usage["total_tokens"] == answer["usage"]["total_tokens"]
    return answer


def rounded(value):
    """Without the CPU's kernels, two runs may differ in their last digits."""
    if isinstance(value, dict | list):
        return {key: rounded(x) for key, x in (value.items() if isinstance(value, dict) else enumerate(value))}
    return Close(value) if isinstance(value, float) else value


class Close(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-3

    __hash__ = None


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("url", [CHAT, COMPLETION])
def test_an_answer_is_that_of_generate(server, talker, url, case):
    body, options = CASES[case]
    prompt = {"messages": HELLO} if url == CHAT else {"prompt": "hi"}
    options = {"sampling": Sampling(1.0), "raw": url != CHAT, "logprobs": True} | options
    expected = pdecode.generate(talker, "hi", method=METHOD, seed=5, max_new_tokens=40, **options)
    scores = {"logprobs": True, "top_logprobs": 2} if url == CHAT else {"logprobs": 2}
    answer = both_ways(server, url, **prompt, **body, **scores, seed=5, max_tokens=40, return_token_ids=True)
    [choice] = answer["choices"]
    assert (choice["message"]["content"] if url == CHAT else choice["text"]) == expected.text
    assert (choice["token_ids"], choice["finish_reason"]) == (expected.tokens, expected.finish_reason)
    assert (answer if url == CHAT else choice)["prompt_token_ids"] == expected.prompt_ids
    found = choice["logprobs"].get("token_logprobs") or [x["logprob"] for x in choice["logprobs"]["content"]]
    scores = expected.logprobs[expected.answer_start if url == CHAT else 0 :]
    assert found == pytest.approx(scores[: len(found)], abs=1e-3) and len(found) >= len(scores) - 1


def test_samples_and_lists_of_prompts(server, talker):
    prompts, options = [[5, 6, 7], "hi"], {"sampling": Sampling(1.0), "max_new_tokens": 9, "raw": True}
    answer = both_ways(server, COMPLETION, prompt=prompts, n=3, seed=2, max_tokens=9)
    expected = [
        pdecode.generate_batch(talker, [x], n=3, seed=2, batch_size=1, method=METHOD, **options) for x in prompts
    ]
    assert [choice["text"] for choice in answer["choices"]] == [x.text for own in expected for x in own]
    assert answer["usage"]["prompt_tokens"] == sum(len(own[0].prompt_ids) for own in expected)
    unseeded = whole(server, COMPLETION, prompt=["hi", "hi"], ignore_eos=True)
    assert len({x["text"] for x in unseeded["choices"]}) == 2 and unseeded["usage"]["completion_tokens"] == 2 * 16


def test_a_chat_without_a_limit_may_fill_the_context(server, talker):
    usage = whole(server, messages=HELLO, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == talker.model.config.max_model_len


def test_cached_tokens_are_counted(server):
    first, second = (whole(server, COMPLETION, prompt=[9, 8] * 30, max_tokens=1, n=2)["usage"] for _ in range(2))
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in (first, second)] == [0, 59]


@pytest.mark.parametrize("body", [{"max_tokens": 0, "logprobs": 1}, {"max_tokens": 4, "logprobs": 0}, {}])
def test_an_echo(server, body):
    [choice] = both_ways(server, COMPLETION, prompt="hello", echo=True, seed=1, **body)["choices"]
    assert choice["text"].startswith("hello") and (choice["text"] == "hello") == (body.get("max_tokens") == 0)
    assert not body or choice["logprobs"]["token_logprobs"][0] is None


def test_vllms_fields_for_ids_and_prompts(server, talker):
    def choice(**body):
        return whole(server, COMPLETION, prompt="hello", max_tokens=2, return_token_ids=True, **body)["choices"][0]

    ids = talker.tokenizer.encode("hello")
    assert choice(add_special_tokens=False)["prompt_token_ids"] == ids[1:]
    assert choice(truncate_prompt_tokens=2)["prompt_token_ids"] == ids[-2:]
    named = choice(logprobs=0, return_tokens_as_token_ids=True, ignore_eos=True)
    assert named["logprobs"]["tokens"] == [f"token_id:{token}" for token in named["token_ids"]]
    scored, expected = choice(prompt_logprobs=1), pdecode.score(talker, [ids], [len(ids)])[0].tolist()
    first, *others = scored["prompt_logprobs"]
    assert first is None and scored["logprobs"] is None and all(1 in [x["rank"] for x in y.values()] for y in others)
    assert [x[str(token)]["logprob"] for x, token in zip(others, ids[1:])] == pytest.approx(expected[1:], abs=1e-3)


def test_a_stop_string_can_be_kept(server, talker):
    with scripted(server, talker, *"abcd"):
        for keeps, text in ((False, "a"), (True, "abc")):
            answer = both_ways(server, messages=HELLO, temperature=0, stop="bc", include_stop_str_in_output=keeps)
            assert [(x["message"]["content"], x["stop_reason"]) for x in answer["choices"]] == [(text, "bc")]


def test_a_thought_is_apart_from_the_answer_and_its_log_probabilities(server, talker):
    with scripted(server, talker, "<think>", "x", "</think>", "Ġ", "o", "k"):
        [choice] = both_ways(server, messages=HELLO, temperature=0, logprobs=True)["choices"]
        response = whole(server, RESPONSES, input="hi", temperature=0, include=["message.output_text.logprobs"])
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("x", "ok")
    [thought], [text] = (item["content"] for item in response["output"])
    assert (thought["text"], text["text"], response["usage"]["output_tokens_details"]) == (
        "x",
        "ok",
        {"reasoning_tokens": 4},
    )
    assert [x["token"] for x in choice["logprobs"]["content"]] == [x["token"] for x in text["logprobs"]] == ["o", "k"]


def test_tool_calls(server, talker):
    options = {"tools": TOOLS, "tool_choice": "pick", "seed": 1}
    [call] = pdecode.generate(talker, "hi", method=METHOD, sampling=Sampling(1.0), **options).tool_calls
    [choice] = both_ways(server, messages=HELLO, **options)["choices"]
    [found], [item] = choice["message"]["tool_calls"], whole(server, RESPONSES, input="hi", **options)["output"][-1:]
    assert choice["finish_reason"] == "tool_calls" and found["id"] == item["call_id"] == call.id
    assert json.loads(found["function"]["arguments"]) == json.loads(item["arguments"]) == call.arguments


@pytest.mark.parametrize("body", [{}, {"top_logprobs": 2}, {"tools": TOOLS, "tool_choice": "required"}])
def test_a_responses_events_build_its_whole_answer(server, body):
    def comparable(response):
        return rounded(json.loads(re.sub(r"_[0-9a-f]{24}", "", json.dumps(response["output"]))))

    body = {"input": "hi", "instructions": "Be brief.", "seed": 3, "max_output_tokens": 70, **body}
    answer, stream = whole(server, RESPONSES, **body), events(server, RESPONSES, **body)
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", f"response.{answer['status']}")
    assert comparable(stream[-1]["response"]) == comparable(answer)
    for index, item in enumerate(answer["output"]):
        deltas = (event.get("delta", "") for event in stream if event.get("output_index") == index)
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_a_responses_items_are_the_chat_that_they_spell(server):
    call, arguments = {"name": "pick", "arguments": '{"n": 1}'}, {"tools": TOOLS, "seed": 4}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"role": "user", "content": "hi"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So", "annotations": []}]},
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": "7"},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "So", "reasoning": "hm", "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "7"},
    ]
    chat = whole(server, messages=messages, max_tokens=20, **arguments)
    response = whole(server, RESPONSES, input=items, max_output_tokens=20, **arguments)
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert response["output"][-1]["content"][0]["text"] == chat["choices"][0]["message"]["content"]


def test_the_models_and_the_metrics(server, talker):
    from prometheus_client.parser import text_string_to_metric_families

    def figures():
        families = text_string_to_metric_families(server.client.get("/metrics").text)
        return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}

    [model] = server.client.get("/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == ("tiny", talker.model.config.max_model_len)
    assert server.client.get("/v1/models/tiny").json() == model
    before, _, after = figures(), events(server, messages=HELLO, max_tokens=5, ignore_eos=True), figures()
    gains = {key: value - before.get(key, 0) for key, value in after.items()}
    assert gains["pdecode_tokens_total",] == 5 and gains["pdecode_http_responses_total", "200"] == 2
    assert gains["pdecode_time_to_first_token_seconds_count",] == gains["pdecode_outputs_total", "finished"] == 1
    assert {f"pdecode_{name}" for name in server.engine.metrics()} - {x[0].removesuffix("_total") for x in after} == {
        f"pdecode_{outcome}" for outcome in ("finished", "cancelled", "failed", "refused")
    }


def test_adapters_are_models(lm):
    adapted, body = (
        {name: with_a_lora(lm, seed) for seed, name in enumerate("ab")},
        {"prompt": [5, 6, 7], "max_tokens": 9},
    )
    body |= {"temperature": 0, "return_token_ids": True}
    with serving(lm, adapters={"a": adapted["a"]}, max_loras=2) as server:
        server.engine.add_adapter("b", adapted["b"])
        listed = [(model["id"], model["parent"]) for model in server.client.get("/v1/models").json()["data"]]
        assert listed == [("tiny", None), ("a", "tiny"), ("b", "tiny")]
        for name, own in (adapted | {"tiny": lm}).items():
            answer, expected = whole(server, COMPLETION, model=name, **body), solo(own, [5, 6, 7], max_new_tokens=9)
            assert (answer["model"], answer["choices"][0]["token_ids"]) == (name, expected.tokens)
        server.engine.remove_adapter("a")
        assert server.client.post(COMPLETION, json=body | {"model": "a"}).status_code == 404
