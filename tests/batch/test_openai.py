"""OpenAI Batch files, in and out."""

import json
import sys

import jsonschema
import numpy as np
import oracle
import pytest
import tiny

import pdecode
from pdecode import Sampling, generate, run_batch
from pdecode.cli import main

OPTIONS = {
    "close_in_time": True,
    "method": pdecode.Jacobi(2),
    "max_new_tokens": 8,
    "batch_size": 2,
    "seed": 1,
    "file_format": "openai",
}
CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
BODIES = {
    "greedy": {
        "messages": [{"role": "developer", "content": [{"type": "text", "text": "S"}]}, *HELLO],
        "temperature": 0,
    },
    "samples": {"messages": HELLO, "n": 2, "seed": 5, "max_completion_tokens": 5, "stream": False, "model": "mine"},
    "scored": {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "min_tokens": 3, "logit_bias": {"2": 100}},
    "schema": {
        "messages": HELLO,
        "max_tokens": 30,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "object": {"messages": HELLO, "response_format": {"type": "json_object"}, "stop": None, "user": "someone"},
    "plain": {"prompt": ["a", "bc"], "n": 2, "temperature": 0, "logprobs": 0, "seed": -1},
    "echo": {"prompt": "true", "echo": True, "logprobs": 1, "max_tokens": 0},
    "ids": {"prompt": [5, 6], "top_p": 0},
}


def request(name, body, **changes):
    url = PLAIN if "prompt" in body else CHAT
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body} | changes)


BAD = {
    "not JSON": '{"custom_id": "torn", "bo',
    "earlier line": request("greedy", {"messages": HELLO}),
    "custom_id": request(None, {"messages": HELLO}),
    "url": request("embed", {"input": "a"}, url="/v1/embeddings"),
    "method": request("get", {"messages": HELLO}, method="GET"),
    "an object": request("list", [1]),
    "needs messages": request("text", {"messages": "hi"}),
    "'stream'": request("stream", {"messages": HELLO, "stream": True}),
    "'audio'": request("audio", {"messages": HELLO, "audio": {"voice": "a"}}),
    "temperature": request("cold", {"messages": HELLO, "temperature": -1}),
    "an image": request("image", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    "response_format": request("form", {"messages": HELLO, "response_format": "json"}),
    "context": request("long", {"prompt": ["a", "b" * 2000]}),
}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def job(lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    (folder / "in.jsonl").write_text("\n".join([*(request(*pair) for pair in BODIES.items()), "", *BAD.values()]))
    assert run_batch(lm, folder / "in.jsonl", folder / "out.jsonl", ordered=True, **OPTIONS).failed == len(BAD)
    return folder


@pytest.fixture(scope="module")
def bodies(job):
    return {line["custom_id"]: line["response"]["body"] for line in lines_of(job / "out.jsonl")[: len(BODIES)]}


def test_chats(lm, bodies):
    def contents(name):
        return [choice["message"]["content"] for choice in bodies[name]["choices"]]

    alone = generate(lm, "hi", system="S", method=OPTIONS["method"], max_new_tokens=8)
    assert contents("greedy") == [alone.text] and bodies["greedy"]["choices"][0]["finish_reason"] == "length"
    settings = {"sampling": Sampling(1.0), "max_new_tokens": 5, "method": OPTIONS["method"]}
    samples = pdecode.generate_batch(lm, ["hi"], n=2, seeds=[5], **settings)
    assert contents("samples") == [result.text for result in samples] and bodies["samples"]["model"] == "mine"
    read = samples[0].stats.prompt_tokens
    counts = {name: x for name, x in bodies["samples"]["usage"].items() if not name.endswith("details")}
    assert counts == {"prompt_tokens": read, "completion_tokens": 10, "total_tokens": read + 10}
    [scored] = bodies["scored"]["choices"]
    entries = scored["logprobs"]["content"]
    assert scored["finish_reason"] == "stop" and [len(entry["top_logprobs"]) for entry in entries] == [2, 2, 2]
    assert (
        bytes(byte for entry in entries for byte in entry["bytes"] or ()).decode(errors="replace")
        == contents("scored")[0]
    )
    jsonschema.validate(json.loads(contents("schema")[0]), SCHEMA)
    assert isinstance(json.loads(contents("object")[0]), dict)


def test_plain_completions(lm, bodies):
    def text(prompt):
        return lm.tokenizer.decode(oracle.greedy(prompt, 8), skip_special_tokens=True)

    texts = [text(lm.tokenizer.encode(prompt)) for prompt in ("a", "a", "bc", "bc")]
    assert [(choice["index"], choice["text"]) for choice in bodies["plain"]["choices"]] == list(enumerate(texts))
    assert bodies["plain"]["usage"]["prompt_tokens"] == 2 + 3 and bodies["ids"]["choices"][0]["text"] == text([5, 6])
    [echo], tokens = bodies["echo"]["choices"], lm.tokenizer.encode("true")
    assert (echo["text"], echo["logprobs"]["tokens"]) == ("true", [tiny.SPECIAL[0], "true"])
    (first, second), (nothing, top) = echo["logprobs"]["token_logprobs"], echo["logprobs"]["top_logprobs"]
    np.testing.assert_allclose(second, oracle.logprobs(tokens)[0, tokens[1]], atol=1e-3)
    assert first is nothing is None and top["true"] == second and len(top) == 2
    chosen = bodies["plain"]["choices"][0]["logprobs"]
    assert chosen["top_logprobs"] == [dict([pair]) for pair in zip(chosen["tokens"], chosen["token_logprobs"])]
    assert bodies["echo"]["usage"]["completion_tokens"] == 0


def test_a_bad_line_fails_alone(job):
    for number, (cause, line) in enumerate(zip(BAD, lines_of(job / "out.jsonl")[len(BODIES) :], strict=True)):
        assert line.keys() == {"id", "custom_id", "response", "error"} and line["response"] is None
        message = line["error"]["message"]
        assert message.startswith(f"Line {len(BODIES) + 2 + number}: ") and cause.lower() in message.lower()
        assert line["error"]["code"] == "invalid_request"


@pytest.mark.full
def test_the_openai_package_takes_every_body(bodies):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    for name, body in bodies.items():
        if name != "echo":  # whose first log-probability is null, as the service's is, though its type says otherwise
            (Completion if "prompt" in BODIES[name] else ChatCompletion).model_validate(body, strict=True)


def test_the_command_resumes_a_torn_file(folder, job, tmp_path, monkeypatch):
    def answers(path):
        return [
            (x["id"], x["error"] or [y.get("text", y.get("message")) for y in x["response"]["body"]["choices"]])
            for x in lines_of(path)
        ]

    for path in job.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes()[: 2000 if path.name == "out.jsonl" else None])
    flags = "--format openai --ordered --method jacobi:window=2 --max-new-tokens 8 --batch-size 2".split()
    flags.append("--close-in-time")
    monkeypatch.setattr(
        sys,
        "argv",
        ["pdecode", "batch", f"{tmp_path}/in.jsonl", f"{tmp_path}/out.jsonl", "--model", str(folder), *flags],
    )
    with pytest.raises(SystemExit, match="3"):
        main()
    assert answers(tmp_path / "out.jsonl") == answers(job / "out.jsonl")


def test_what_the_format_cannot_take(lm, job, tmp_path):
    for output, options in (("out.parquet", {}), ("out.jsonl", {"keep": ["url"]})):
        with pytest.raises(pdecode.SettingError, match="OpenAI's format"):
            run_batch(lm, job / "in.jsonl", tmp_path / output, **OPTIONS | options)
    with pytest.raises(pdecode.DataError, match="No row has OpenAI's"):
        run_batch(lm, ["a prompt"], tmp_path / "out.jsonl", **OPTIONS)
    with pytest.raises(pdecode.DataError, match=r"No row has a 'prompt'.*--format openai"):
        run_batch(lm, job / "in.jsonl", tmp_path / "out.jsonl")
