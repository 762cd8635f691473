"""The server, with real clients on the loopback address."""

import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import httpx
import numpy as np
import peers
from harness import LARGER, Bench, benchmark, encoded, print_table

import pdecode

Ask = Callable[[list[int]], Awaitable[tuple[float, int]]]  # from a prompt to its first token's time and its tokens
_TURNS = 2  # requests of each client in a round, one after the other


@contextlib.contextmanager
def served(model: str, *flags: str) -> Iterator[Any]:
    """Runs `pdecode serve` as a process, and yields its `url` with a `client`."""
    command = [sys.executable, "-m", "pdecode", "serve", "--model", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr or () if (found := re.search(r" at (http\S+)/v1", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=600) as client:
                yield SimpleNamespace(url=url, client=client)
        finally:
            process.terminate()
            process.communicate()


def over_http(session: Any, url: str, limit: int) -> Ask:
    async def ask(prompt: list[int]) -> tuple[float, int]:
        body = {"prompt": prompt, "max_tokens": limit, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            lines = (line async for line in response.content if line.startswith(b"data: {"))
            chunks = [(time.perf_counter(), json.loads(line[6:])) async for line in lines]
        return chunks[0][0], chunks[-1][1]["usage"]["completion_tokens"]

    return ask


def directly(engine: pdecode.Engine, limit: int) -> Ask:
    """Nothing is streamed, which is the engine's fastest way. So the first token's time is not known."""

    async def ask(prompt: list[int]) -> tuple[float, int]:
        return np.inf, len((await engine.submit(prompt, max_new_tokens=limit)).tokens)

    return ask


async def a_round(ask: Ask, prompts: list[list[int]], clients: int) -> tuple[float, list[float]]:
    """Returns the new tokens a second, and each request's seconds to its first token."""
    waits, counts = list[float](), list[int]()

    async def client(own: list[list[int]]) -> None:
        for prompt in own:
            sent = time.perf_counter()
            first, count = await ask(prompt)
            waits.append(first - sent)
            counts.append(count)

    start = time.perf_counter()
    await asyncio.gather(*(client(prompts[at::clients]) for at in range(clients)))
    return sum(counts) / (time.perf_counter() - start), waits


@benchmark
def serve(bench: Bench, clients: int = 16, limit: int = 128, rounds: int = 2, llama_server: str = "") -> None:
    """Streaming clients against `pdecode serve`, against its engine without HTTP, and against --llama-server.

    They take turns, with new prompts in each round. The first round is not counted. llama.cpp needs the gguf package.
    """
    import aiohttp

    lm, questions = bench.load(LARGER), bench.prompts()
    clients, limit, rounds = bench.size((clients, limit, rounds), (1, 8, 1))

    async def measure(engine: pdecode.Engine, urls: dict[str, str]) -> dict[str, list[Any]]:
        connector = aiohttp.TCPConnector(force_close=True)  # so that no server's idle connections matter
        async with aiohttp.ClientSession(connector=connector) as session:
            ways = {name: over_http(session, url, limit) for name, url in urls.items()}
            ways["the engine alone"] = directly(engine, limit)
            found, count = {name: list[Any]() for name in ways}, clients * _TURNS
            for turn in range(rounds + 1):
                numbers = range(turn * count, (turn + 1) * count)
                prompts = encoded(lm, (f"{n}. {questions[n % len(questions)]}" for n in numbers))
                for name in list(ways)[:: 1 if turn % 2 else -1]:
                    found[name].append(await a_round(ways[name], prompts, clients))
        return {name: own[1:] for name, own in found.items()}

    with contextlib.ExitStack() as stack:
        flags = "--dtype", "float32", "--batch-size", str(clients)
        urls = {"pdecode serve": stack.enter_context(served(lm.name, *flags)).url}
        if llama_server:
            peers.write_gguf(lm, file := bench.scratch / "F16.gguf")
            sizes = "-np", str(clients), "-c", str(1024 * clients)
            for name, cache in {"llama-server, F16": (), "the same with a unified cache": ("-kvu",)}.items():
                urls[name] = stack.enter_context(peers.LlamaServer(llama_server, file, *sizes, *cache)).url
        found = asyncio.run(measure(stack.enter_context(pdecode.Engine(lm, clients)), urls))
    ours, rows = np.array([rate for rate, _ in found["pdecode serve"]]), []
    for name, own in found.items():
        rates, waits = np.array([rate for rate, _ in own]), [wait for _, waits in own for wait in waits]
        ratio = f"{np.median(ours / rates):.2f}x ({min(ours / rates):.2f} to {max(ours / rates):.2f})"
        first = np.percentile(waits, [50, 95]).tolist() if name in urls else ["", ""]
        rows.append((name, round(np.median(rates)), ratio, *first))
    print_table([f"{clients} clients", "tokens/s", "pdecode serve over it", "first token, median s", "95th"], rows)


@benchmark
def serve_endurance(bench: Bench, requests: int = 5000) -> None:
    """Sound, bad and abandoned requests from eight clients: the statuses, and what the server holds afterwards."""
    from servers import ask_at_random, eventually

    def figure(name: str) -> float:
        return float(re.findall(rf"(?m)^{name} (.*)", server.client.get("/metrics").text)[0])

    def stage(indices: np.ndarray) -> tuple[Any, ...]:
        statuses = Counter(threads.map(lambda index: ask_at_random(server, random.Random(index)), indices.tolist()))
        eventually(lambda: figure("pdecode_running") == figure("pdecode_waiting") == 0)
        memory = round(figure("process_resident_memory_bytes") / 1e6)
        return indices[-1] + 1, dict(sorted(statuses.items(), key=str)), figure("pdecode_cache_usage"), memory

    with served(bench.name(), "--batch-size", str(bench.size(16, 1))) as server, ThreadPoolExecutor(8) as threads:
        stages = np.array_split(np.arange(bench.size(requests, 10)), 5)
        print_table(["requests", "outcomes", "share of pages held", "the server's memory, MB"], map(stage, stages))


@benchmark
def serve_stalls(bench: Bench) -> None:
    """The longest pause in a stream while another client asks for 48 tokens under a slow constraint."""

    def wide(prefix: str) -> dict[str, Any]:
        fields = {f"{prefix}{n}": {"type": "integer", "minimum": n, "maximum": 7 * n + 9} for n in range(size)}
        return {"type": "object", "properties": fields, "additionalProperties": False}

    def measure(name: str, fields: dict[str, Any]) -> tuple[str, float, float]:
        body, arrivals = {"messages": [{"role": "user", "content": "Tell a story."}], "seed": 0}, list[float]()
        start, other = time.perf_counter(), None
        while other is None or not other.done():
            streamed = body | {"stream": True, "ignore_eos": True, "return_token_ids": True, "max_tokens": 256}
            with server.client.stream("POST", "/v1/chat/completions", json=streamed) as response:
                asked = body | fields | {"max_tokens": 48}
                other = other or thread.submit(server.client.post, "/v1/chat/completions", json=asked)
                arrivals += (time.perf_counter() for _ in response.iter_lines())
        other.result().raise_for_status()
        return name, time.perf_counter() - start, max(np.diff(arrivals))

    size = bench.size(3000, 3)
    cases = {
        "no constraint": {},
        f"a schema of {size:,} properties": {"guided_json": wide("a")},
        "another, with n=8": {"guided_json": wide("b"), "n": 8},
        f"an enum of {10 * size:,}": {"guided_json": {"enum": [f"name {7919 * n}" for n in range(10 * size)]}},
        "a grammar that is ambiguous everywhere": {"guided_grammar": "start: s\ns: s s | s s s | /[a-z ]/"},
    }
    with served(bench.name(), "--batch-size", str(bench.size(16, 1))) as server, ThreadPoolExecutor(1) as thread:
        rows = (measure(*case) for case in bench.some(cases, 2).items())
        print_table(["the other request", "seconds for both", "the stream's longest pause, s"], rows)
