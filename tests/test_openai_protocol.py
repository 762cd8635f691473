"""OpenAI's requests and responses, against the types of its own package."""

import json
import typing

import pytest
import tiny

import pdecode
from pdecode import Options
from pdecode.openai import read_request, response_body
from pdecode.openai.bodies import CHAT, COMPLETION, HINTS, RESPONSES, ChatBody, CompletionBody, ResponsesBody

HELLO = [{"role": "user", "content": "hi"}]
DEFAULTS = Options(method=pdecode.Autoregressive(), max_new_tokens=12, seed=0)


def answered(lm, url=CHAT, defaults=DEFAULTS, **body):
    request = read_request(
        lm, url, {"temperature": 0, **({"messages": HELLO} if url == CHAT else {}), **body}, defaults
    )
    return response_body(lm, request, [pdecode.generate(lm, *request.prompts, **vars(request.options))], "1")


def saying(lm, *pieces):
    """Returns the model, scripted to answer a chat with these tokens."""
    return tiny.scripted(lm, [*lm.tokenizer.convert_tokens_to_ids(["Ċ", *pieces]), tiny.END])


@pytest.mark.full
def test_every_field_of_a_request_is_read_or_a_hint_or_refused_by_name(lm):
    from openai.types import completion_create_params
    from openai.types.chat import completion_create_params as chat_create_params
    from openai.types.responses import response_create_params

    of_a_service = "access_programs background background_options context_management conversation image moderation"
    of_a_service += " previous_response_id prompt storage_routing truncation"
    for url, ours, module, refused in (
        (CHAT, ChatBody, chat_create_params, "audio function_call functions modalities moderation web_search_options"),
        (COMPLETION, CompletionBody, completion_create_params, "suffix"),
        (RESPONSES, ResponsesBody, response_create_params, of_a_service),
    ):
        theirs = typing.get_type_hints(
            next(x for name, x in vars(module).items() if name.endswith("ParamsStreaming"))
        ).keys()
        assert theirs - ours.model_fields.keys() - HINTS == set(refused.split())
        for name in refused.split():
            with pytest.raises(pdecode.SettingError, match=f"'{name}' is not supported"):
                read_request(lm, url, {name: "a"}, DEFAULTS)


def test_end_tokens_and_hints(lm):
    def choice(**body):
        [found] = answered(own, max_tokens=5, **body)["choices"]
        return found["message"]["content"], found["finish_reason"]

    own, b = saying(lm, "a", "b", "c"), lm.tokenizer.vocab["b"]
    assert choice() == choice(verbosity="low", reasoning_effort="high", stop_token_ids=[9]) == ("abc", "stop")
    assert choice(stop_token_ids=[b]) == choice(stop_token_ids=[b], ignore_eos=True) == ("a", "stop")
    assert choice(ignore_eos=True)[1] == "length"


@pytest.mark.parametrize("closes", [False, True])
def test_a_stop_string_may_cut_a_schemas_text(lm, closes):
    own, form = saying(lm, "1", "2", "x"), {"type": "json_schema", "json_schema": {"schema": {"enum": [1, 12]}}}
    for stop, text, valid in (("never", "12", None), ("2", "1", None), ("1", "", False)):
        [choice] = answered(own, defaults=DEFAULTS.replace(close_in_time=closes), response_format=form, stop=stop)[
            "choices"
        ]
        assert (choice["message"]["content"], choice["finish_reason"], choice.get("valid")) == (text, "stop", valid)


def test_a_chats_log_probabilities_leave_out_the_thought(lm):
    own = saying(lm.replace(tokenizer=tiny.make_tokenizer(thinking=True)), "<think>", "x", "</think>", "Ġ", "o", "k")
    body = answered(own, logprobs=True)
    [choice] = body["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["o", "k"]
    assert (
        choice["message"]["reasoning_content"] == "x"
        and body["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4
    )
    types = pytest.importorskip("openai.types.chat")
    message = types.ChatCompletion.model_validate_json(json.dumps(body), strict=True).choices[0].message
    assert pdecode.encode(own, [[*HELLO, message]])[1] > pdecode.encode(own, [HELLO])[1]
