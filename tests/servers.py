"""What the server's tests share. With the engine tests' settings, they share those programs too."""

import contextlib
import json
import socket
import time

import httpx
import tiny
from engines import METHOD, ROWS

import pdecode

CHAT, COMPLETION, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "hi"}]
ENDLESS = {"messages": HELLO, "ignore_eos": True, "max_tokens": 900, "seed": 0}


def with_thoughts_and_tools(lm):
    tokenizer = tiny.make_tokenizer(thinking=True)
    tokenizer.chat_template = "{{ '<tool_call> arguments' if tools }}" + tokenizer.chat_template
    return lm.replace(tokenizer=tokenizer)


@contextlib.contextmanager
def serving(lm, **settings):
    """Yields a server on the loopback address, with a `client` that talks to it alone."""
    settings = {"model_name": "tiny", "batch_size": ROWS, "method": METHOD} | settings
    server = pdecode.Server(lm, port=0, **settings)
    with server, httpx.Client(base_url=server.url, trust_env=False, timeout=120) as server.client:
        yield server


@contextlib.contextmanager
def scripted(server, lm, *pieces):
    """Meanwhile, the server's model answers a chat with these tokens."""
    script = tiny.scripted(lm, [*lm.tokenizer.convert_tokens_to_ids(["Ċ", *pieces]), tiny.END])
    server.engine.update_weights(script.model)
    try:
        yield
    finally:
        server.engine.update_weights(lm.model)


def whole(server, url=CHAT, **body):
    response = server.client.post(url, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def events(server, url=CHAT, **body):
    response = server.client.post(url, json=body | {"stream": True})
    assert response.status_code == 200 and response.headers["content-type"] == "text/event-stream", response.text
    data = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    assert (data[-1] == "[DONE]") == (url != RESPONSES)
    return [json.loads(line) for line in data if line != "[DONE]"]


def sent(server, body, url=CHAT, receive_buffer=None, missing=0):
    """Returns a connection on which a request has been sent, but for its last `missing` bytes."""
    connection, text = socket.socket(), json.dumps(body).encode()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {url} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
    connection.sendall(head.encode() + text[: len(text) - missing])
    return connection


def eventually(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_idle(server):
    figures = server.engine.metrics()
    return figures["running"] == figures["waiting"] == figures["cache_usage"] == 0


def ask_at_random(server, rng):
    """Sends a request that is sound, bad or abandoned, and returns its status."""
    messages = [{"role": "user", "content": "".join(rng.choices("ab c", k=rng.randrange(1, 80))) + "?"}]
    body = {
        "messages": messages,
        "max_tokens": rng.randint(1, 12),
        "stream": rng.random() < 0.5,
        "n": rng.randint(1, 2),
    }
    body |= rng.choice([{}, {}, {"top_logprobs": 2}, {"guided_regex": "[a-z]+"}, {"stop": "e"}])
    kind = rng.choice(["sound", "sound", "bad", "leaves", "leaves early"])
    if kind.startswith("leaves"):
        with sent(server, body | {"max_tokens": 500}, missing=rng.choice([0, 0, 5])) as connection:
            connection.settimeout(rng.random() / 50)
            with contextlib.suppress(TimeoutError):
                connection.recv(1 if kind == "leaves" else 0)
        return "left"
    if kind == "bad":
        body[rng.choice(["messages", "n", "stop", "tools", "logit_bias", "seed"])] = rng.choice(
            [[[]], {"a": "b"}, -1.5]
        )
    response = server.client.post(CHAT, json=body)
    assert (response.status_code == 200) == (kind == "sound") == ('"error"' not in response.text), response.text
    return response.status_code
