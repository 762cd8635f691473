"""Other people's programs against the server: OpenAI's package, lm-evaluation-harness and schemathesis."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from engines import METHOD
from servers import HELLO, RESPONSES, events, eventually, is_idle, scripted, whole

import pdecode

pytestmark = pytest.mark.full


class Pick(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    sure: bool


@pytest.fixture(scope="module")
def client(server):
    import openai

    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http) as client:
        yield client


def test_chats_and_streams(client, talker):
    import openai

    expected = pdecode.generate(talker, "hi", method=METHOD, sampling=pdecode.Sampling(1.0), seed=1, max_new_tokens=30)
    asked = {"model": client.models.list().data[0].id, "messages": HELLO, "seed": 1, "max_completion_tokens": 30}
    assert client.chat.completions.create(**asked).choices[0].message.content == expected.text
    with client.chat.completions.stream(**asked, logprobs=True, stream_options={"include_usage": True}) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == expected.text
        assert stream.current_completion_snapshot.usage.completion_tokens == len(expected.tokens)
    with client.responses.stream(model="tiny", input="hi", max_output_tokens=30, extra_body={"seed": 1}) as stream:
        assert "".join(x.delta for x in stream if x.type == "response.output_text.delta") == expected.text
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**asked | {"model": "other"})
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**asked, n=1000)
    assert refused.value.param == "n"


def test_parsed_output(client):
    asked = {"model": "tiny", "extra_body": {"seed": 0}}
    answer = client.chat.completions.parse(**asked, messages=HELLO, response_format=Pick, reasoning_effort="none")
    response = client.responses.parse(**asked, input="hi", text_format=Pick, reasoning={"effort": "none"})
    assert (
        isinstance(answer.choices[0].message.parsed, Pick)
        and response.output_parsed == answer.choices[0].message.parsed
    )
    assert client.responses.create(**asked, input=[*HELLO, *response.output, *HELLO], max_output_tokens=2).output


def test_a_tool_loop(client):
    import openai

    asked = {"model": "tiny", "tools": [openai.pydantic_function_tool(Pick)], "extra_body": {"seed": 0}}
    messages, items, sizes = list(HELLO), list(HELLO), []
    for _ in range(2):
        choice = {"type": "function", "function": {"name": "Pick"}}
        with client.chat.completions.stream(**asked, messages=messages, tool_choice=choice) as stream:
            [call] = (message := stream.get_final_completion().choices[0].message).tool_calls
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
        with client.responses.stream(**asked, input=items, tool_choice={"type": "function", "name": "Pick"}) as stream:
            item = (response := stream.get_final_response()).output[-1]
        items += [*response.output, {"type": "function_call_output", "call_id": item.call_id, "output": "done"}]
        assert (
            isinstance(call.function.parsed_arguments, Pick) and item.parsed_arguments == call.function.parsed_arguments
        )
        sizes.append(response.usage.input_tokens)
    assert sizes[1] > sizes[0]


def test_every_chunk_and_event_has_its_type(server, talker):
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
    from openai.types.responses import Response, ResponseStreamEvent

    def check(kind, *values):
        for value in values:
            pydantic.TypeAdapter(kind).validate_json(json.dumps(value), strict=True)

    plain = {"temperature": 0, "top_logprobs": 2}
    with scripted(server, talker, "<think>", "x", "</think>", "o", "k"):
        for asked in (plain, {"tools": [{"type": "function", "name": "now"}], "tool_choice": "now", "seed": 0}):
            check(ChatCompletion, whole(server, messages=HELLO, **asked))
            check(ChatCompletionChunk, *events(server, messages=HELLO, stream_options={"include_usage": True}, **asked))
            check(Response, whole(server, RESPONSES, input="hi", **asked))
            check(ResponseStreamEvent, *events(server, RESPONSES, input="hi", **asked))


def test_the_harness_gets_the_scores_of_our_own_class(server, talker, tmp_path, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from pdecode.integrations.lm_eval import PdecodeLM

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    talker.tokenizer.save_pretrained(tmp_path)
    settings = {"tokenizer": str(tmp_path), "tokenizer_backend": "huggingface", "add_bos_token": True}
    theirs = LocalCompletionsAPI(
        f"{server.url}/v1/completions", model="tiny", batch_size=4, max_length=1024, **settings
    )
    ours = PdecodeLM(talker, method=METHOD)
    greedy = pdecode.generate(talker, "abc", raw=True, method=METHOD, max_new_tokens=1).text
    pairs = [("The capital of France is", " Paris"), ("The capital of France is", " Rome"), ("abc", greedy or "d")]
    asked = {
        "loglikelihood": pairs,
        "loglikelihood_rolling": [(text,) for text, _ in pairs],
        "generate_until": [(text, {"until": ["e"], "max_gen_toks": 12}) for text, _ in pairs],
    }
    for kind, arguments in asked.items():
        requests = [Instance(kind, {}, own, index) for index, own in enumerate(arguments)]
        for found, expected in zip(getattr(theirs, kind)(requests), getattr(ours, kind)(requests), strict=True):
            assert found == pytest.approx(expected, abs=1e-3)


def test_schemathesis_finds_no_fault(server, tmp_path):
    command = [Path(sys.executable).parent / "schemathesis", "run", f"{server.url}/openapi.json", "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--max-examples", "60", "--phases", "fuzzing"]
    before = server.engine.metrics()["finished"]
    run = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env={"NO_PROXY": "127.0.0.1"}, timeout=600
    )
    eventually(lambda: is_idle(server))
    assert run.returncode == 0, run.stdout[-4000:]
    assert server.engine.metrics()["finished"] > before
