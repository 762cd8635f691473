"""What the server refuses, and what it keeps to itself."""

import json
import logging
import socket
from unittest import mock

import pytest
from servers import CHAT, COMPLETION, HELLO, RESPONSES, events, serving, whole

import pdecode
from pdecode.openai.server.access import Access

SECRET = "a secret"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


# The fields beside a sound chat's, and the status, the parameter and some words of their refusal.
BAD = [
    ({"model": "other"}, 404, None, "This server has: tiny"),
    ({"messages": []}, 400, None, "needs messages"),
    ({"messages": [{"role": "user", "content": "a" * 2000}]}, 400, None, "context"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
        400,
        None,
        "image",
    ),
    ({"n": 129}, 400, "n", "128"),
    ({"n": 0}, 400, "n", "cannot be 0"),
    ({"max_tokens": 0}, 400, "max_tokens", "at least 1"),
    ({"temperature": "hot"}, 400, "temperature", "'hot'"),
    ({"top_logprobs": 21}, 400, "top_logprobs", "20"),
    ({"stop": ["a"] * 65}, 400, "stop", "64"),
    ({"stop_token_ids": list(range(9))}, 400, "stop_token_ids", "8"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, 400, "logit_bias", "1024"),
    ({"logit_bias": {"5": 3e38}}, 400, "logit_bias", "within"),
    ({"repetition_penalty": 1e-30}, 400, "repetition_penalty", "at least"),
    ({"use_beam_search": True}, 400, "use_beam_search", "not supported"),
    ({"continue_final_message": True}, 400, "continue_final_message", "assistant's"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template_kwargs", "a program"),
    ({"guided_regex": "("}, 400, None, "pattern"),
    ({"guided_regex": "a", "response_format": {"type": "json_object"}}, 400, None, "several"),
    ({"guided_json": {"$ref": "http://127.0.0.1:9/schema.json"}}, 400, None, "$ref"),
    ({"guided_choice": ["a"], "bad_words": ["a"], "reasoning_effort": "none"}, 400, None, "leave no token"),
    ({"metadata": nested(300)}, 400, None, "200 deep"),
    ({"guided_json": {"const": nested(190)}}, 400, None, "64 deep"),
]


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["param"], error["message"]


@pytest.mark.parametrize("body, status, param, words", BAD, ids=[f"{next(iter(x[0]))}: {x[3]}" for x in BAD])
def test_a_bad_body(server, body, status, param, words):
    *found, message = refusal(server.client.post(CHAT, json={"messages": HELLO} | body))
    assert found == [status, param] and words in message


@pytest.mark.parametrize(
    "text", [b"", b"{", b"[]", b'{"temperature": NaN}', b'{"prompt": "\\ud800"}', b"\xff\xfe{\0}\0"]
)
def test_a_body_that_is_no_json_object(server, text):
    assert refusal(server.client.post(COMPLETION, content=text))[0] == 400


def test_a_body_from_a_file_that_opens_with_a_byte_order_mark(server):
    assert server.client.post(COMPLETION, content='{"prompt": "é"}\r\n'.encode("utf-8-sig")).status_code == 200


def test_other_routes_and_stored_state(server):
    assert [refusal(server.client.get(url))[0] for url in ("/v1/embeddings", CHAT, "/v1/models/b")] == [404, 405, 404]
    too_long = server.client.post(COMPLETION, json={"prompt": [5] * 2000})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    for body, words in (
        ({"previous_response_id": "a"}, "nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"tools": [{"type": "web_search", "name": "a"}]}, "only functions"),
    ):
        status, _, message = refusal(server.client.post(RESPONSES, json={"input": "hi"} | body))
        assert status == 400 and words in message


def test_a_large_body_is_refused_whether_it_states_its_length_or_not(server):
    parts = [b" " * 2**20] * 5
    for content in (b"".join(parts), iter(parts)):
        assert refusal(server.client.post(CHAT, content=content))[0] == 413


@pytest.mark.parametrize(
    "extremes",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-37, "top_p": 1e-300, "logit_bias": {"5": 1e6}, "repetition_penalty": 1e-6},
        {"temperature": 1e6, "frequency_penalty": -1e6, "presence_penalty": -1e6, "repetition_penalty": 1e6},
    ],
)
def test_the_most_extreme_settings_are_answered(server, extremes):
    assert whole(server, COMPLETION, prompt=[5], ignore_eos=True, logprobs=1, **extremes)["usage"]["total_tokens"] == 17


def test_no_path_that_a_request_names_is_opened(server, tmp_path, monkeypatch):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    (tmp_path / "grammar.lark").write_text('start: "a"')
    monkeypatch.chdir(tmp_path)
    for body, words in (
        ({"guided_json": str(tmp_path / "schema.json")}, "must be JSON"),
        ({"structured_outputs": {"json": '"schema.json"'}}, "must be an object"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "schema.json"}}}, "dictionary"),
        ({"guided_grammar": "grammar.lark"}, "broken"),
        ({"guided_grammar": "%import .grammar.start"}, "can be imported"),
        ({"guided_grammar": "%import.grammar.start"}, "can be imported"),
    ):
        status, _, message = refusal(server.client.post(CHAT, json={"messages": HELLO} | body))
        assert status == 400 and words in message


def test_a_web_page_cannot_use_it(server):
    def status(**headers):
        return server.client.post(COMPLETION, json={"prompt": "a", "max_tokens": 1}, headers=headers).status_code

    assert [status(host=x) for x in ("localhost:80", "[::1]:8", "a.example", "localhost.example", "")] == [200] * 2 + [
        403
    ] * 3
    assert [status(origin=x) for x in (server.url, "http://a.example", "http://localhost:3000", "null")] == [200] + [
        403
    ] * 3
    assert server.client.get("/health", headers={"host": "a.example"}).status_code == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "a.example"])
def test_any_other_address_needs_a_key(lm, host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", mock.Mock(side_effect=AssertionError))
    for key, words in ((None, "needs an API key"), ([], "needs an API key"), ("", "not empty")):
        with pytest.raises(pdecode.SettingError, match=words):
            pdecode.Server(lm, host, api_key=key)
    access = Access(host, 0, "key", ["llm.example"], [])
    for own in ("192.0.2.7:8000", "LLM.example"):
        access.check_source({"host": own})
    with pytest.raises(pdecode.PdecodeError, match="allowed-host"):
        access.check_source({"host": "b.example"})


def test_keys_keep_callers_apart(lm):
    def cached(key, **body):
        body |= {"prompt": [9, 8] * 30, "max_tokens": 1}
        answer = server.client.post(COMPLETION, json=body, headers={"authorization": f"Bearer {key}"}).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(lm, api_key=["one", "two"], allowed_origins="http://app.example") as server:
        assert [cached("one"), cached("two"), cached("one"), cached("two", cache_salt="[0, null]")] == [0, 0, 59, 0]
        for given in ("", "Bearer", "Bearer three", "Basic one", "Bearer é".encode()):
            for url in ("/v1/models", "/metrics"):
                assert refusal(server.client.get(url, headers={"authorization": given}))[0] == 401
        assert server.client.get("/health").status_code == 200
        asking = {"origin": "http://app.example", "access-control-request-method": "POST"}
        assert server.client.options(CHAT, headers=asking).headers["access-control-allow-origin"] == asking["origin"]
        assert server.client.get("/health", headers={"origin": "http://b.example"}).status_code == 403


def test_the_log_holds_no_prompt_even_where_the_server_fails(server, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    body = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 2}
    whole(server, **body)
    monkeypatch.setattr("pdecode.openai.completions.ChatAnswer._content", mock.Mock(side_effect=KeyError(SECRET)))
    assert refusal(server.client.post(CHAT, json=body))[0] == 500
    assert events(server, **body)[-1]["error"]["type"] == "server_error"
    assert caplog.text.count("failed with KeyError") == 2 and SECRET not in caplog.text


def test_a_port_that_is_taken(server, lm):
    with pytest.raises(pdecode.SettingError, match="cannot listen"):
        pdecode.Server(lm, port=int(server.url.rpartition(":")[2]))
