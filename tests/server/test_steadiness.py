"""The server under clients that are many, slow or gone, and as it starts and stops."""

import contextlib
import gc
import random
import socket
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from compiles import lowered
from engines import paused
from servers import CHAT, COMPLETION, ENDLESS, HELLO, ask_at_random, events, eventually, is_idle, sent, serving, whole

import pdecode
from pdecode.openai import constraints
from pdecode.openai.server import exchange
from pdecode.openai.server import server as server_module


def open_outputs(server):
    figures = server.engine.metrics()
    return figures["running"] + figures["waiting"]


@pytest.mark.parametrize("body", [{}, {"stream": True}, {"stream": True, "n": 3}])
def test_a_client_that_leaves_frees_its_request(server, body, monkeypatch):
    cancel, cancels, before = pdecode.Request.cancel, [], server.engine.metrics()
    monkeypatch.setattr(pdecode.Request, "cancel", lambda request: (cancel(request), cancels.append(request)))
    with paused(server.engine):
        with sent(server, ENDLESS | body):
            eventually(lambda: open_outputs(server))
        eventually(lambda: len(set(cancels)) == body.get("n", 1))
    eventually(lambda: is_idle(server))
    assert server.engine.metrics()["cancelled"] - before["cancelled"] == body.get("n", 1)


def test_a_full_queue_is_refused_at_once_and_a_stalled_upload_gives_up_its_place(lm, monkeypatch):
    def status(**body):
        return server.client.post(CHAT, json={"messages": HELLO, "max_tokens": 1} | body).status_code

    with serving(lm, max_waiting=1) as server, contextlib.ExitStack() as connections:
        assert status(n=6) == 400
        with paused(server.engine):
            connections.enter_context(sent(server, ENDLESS | {"n": 5}))
            eventually(lambda: open_outputs(server) == 5)
            refused = server.client.post(CHAT, json=ENDLESS)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            connections.close()
        eventually(lambda: is_idle(server))
        eventually(lambda: connections.enter_context(sent(server, ENDLESS, missing=1)) and status() == 429)
        connections.close()
        eventually(lambda: status() == 200)
        monkeypatch.setattr(exchange, "UPLOAD_SECONDS", 0.05)
        assert connections.enter_context(sent(server, ENDLESS, missing=1)).recv(99).startswith(b"HTTP/1.1 408")


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops a connection that is not read")
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_holds_a_small_buffer_and_is_dropped(lm, monkeypatch, stream):
    monkeypatch.setattr(server_module, "STALL_SECONDS", 2.0)
    large = ENDLESS | {"n": 6, "logprobs": True, "top_logprobs": 20, "stream": stream}  # about 7 MB
    with serving(lm) as server, sent(server, large, receive_buffer=2048):
        connections, buffers = server._http.server_state.connections, []
        eventually(lambda: connections)
        [transport] = (connection.transport for connection in connections)
        eventually(lambda: buffers.append(transport.get_write_buffer_size()) or not connections)
        assert 0 < max(buffers) <= 2**18
        eventually(lambda: is_idle(server) and not server._http.server_state.tasks)


def test_schemas_that_are_slow_to_compile_hold_up_no_plain_request(server, monkeypatch):
    compiling, done = threading.Semaphore(0), threading.Event()
    monkeypatch.setitem(
        constraints._MAKERS, "json", lambda x: (compiling.release(), done.wait(), pdecode.JsonSchema(x))[2]
    )
    with ThreadPoolExecutor(50) as clients:
        try:
            bodies = ({"messages": HELLO, "guided_json": {"const": n}, "reasoning_effort": "none"} for n in range(50))
            slow = [clients.submit(whole, server, **body) for body in bodies]
            assert all(compiling.acquire(timeout=60) for _ in range(4))
            assert whole(server, **ENDLESS | {"max_tokens": 9})["usage"]["completion_tokens"] == 9
        finally:
            done.set()
    assert [x.result()["choices"][0]["message"]["content"] for x in slow] == list(map(str, range(50)))


def test_it_is_healthy_only_once_it_has_warmed_up_and_then_compiles_nothing(lm, monkeypatch):
    start, warm_up, servers, early = pdecode.Server._start, pdecode.Engine.warm_up, [], []

    def asking_first(*arguments, **options):
        with httpx.Client(base_url=servers[0].url, trust_env=False) as client:
            early.extend((client.get("/health").status_code, client.post(CHAT, json=ENDLESS).status_code))
        warm_up(*arguments, **options)

    monkeypatch.setattr(pdecode.Server, "_start", lambda self, *rest: (servers.append(self), start(self, *rest)))
    monkeypatch.setattr(pdecode.Engine, "warm_up", asking_first)
    with serving(lm, cache_tokens=256) as server, lowered() as programs:
        assert early == [503, 503] and server.client.get("/health").status_code == 200
        assert (
            whole(server, messages=HELLO, ignore_eos=True)["usage"]["total_tokens"] == 256
        )  # all that the cache holds
        whole(server, COMPLETION, prompt="hi", echo=True, logprobs=3, n=3, guided_regex="a+", stop_token_ids=[7, 8])
        assert programs == []


@pytest.mark.parametrize("timeout", [None, 0])
def test_closing_finishes_what_is_open_unless_time_runs_out(lm, timeout):
    with serving(lm) as server, ThreadPoolExecutor(3) as threads:
        with paused(server.engine):
            stream, plain = (
                threads.submit(events, server, **ENDLESS),
                threads.submit(server.client.post, CHAT, json=ENDLESS),
            )
            eventually(lambda: open_outputs(server) == 2)
            closed = threads.submit(server.close, timeout)
            eventually(lambda: server._http.should_exit if timeout is None else not server.engine._stop.alive)
        closed.result()
        if timeout is None:
            assert stream.result()[-1]["choices"][0]["finish_reason"] == "length"
            assert plain.result().json()["usage"]["completion_tokens"] == 900
        else:
            assert stream.result()[-1]["error"]["code"] == plain.result().json()["error"]["code"] == "shutting_down"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))


@pytest.mark.parametrize("count", [200, pytest.param(5000, marks=pytest.mark.full)])
def test_many_requests_with_disconnects_and_bad_bodies_leave_nothing_behind(server, count):
    def outcomes(indices):
        with ThreadPoolExecutor(8) as clients:
            found = Counter(clients.map(lambda index: ask_at_random(server, random.Random(index)), indices))
        eventually(lambda: is_idle(server) and not server._http.server_state.tasks)
        return found, gc.collect(), len(gc.get_objects())

    (early, _, before), (late, _, after) = outcomes(range(count // 2)), outcomes(range(count // 2, count))
    assert (early + late).keys() == {200, 400, "left"} and after - before < 2000
    assert 'status="500"' not in server.client.get("/metrics").text and not server.engine.metrics()["failed"]
