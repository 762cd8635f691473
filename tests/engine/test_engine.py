"""The engine as its users see it. The oracle is the pure `decode` or a solo `generate`, which share no page."""

import asyncio
import gc
import random
import re
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from engines import ENDLESS, FREE, METHOD, PLAIN, ROWS, paused, solo
from tiny import words

import pdecode
from pdecode import DecodingError, Engine, Sampling, SettingError
from pdecode.clock import timed
from pdecode.engine.runner import Runner
from pdecode.engine.scheduler import Scheduler
from pdecode.models.names import with_arrays
from pdecode.skeleton.outline import Heading
from pdecode.training.blocks import split_model

FULL, LONG = pytest.mark.full, pytest.mark.long


def all_pages_are_free(engine):
    with paused(engine):  # which begins once the engine's thread has finished its step
        scheduler = engine._core.scheduler
        return all(tuple(pool.free for pool in pools) == scheduler.limits.pages for pools in scheduler.pools)


def counting(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), method(*args))[1])
    return calls


@pytest.fixture
def engine(lm):
    with Engine(lm, ROWS, method=METHOD) as engine:
        yield engine


@pytest.fixture
def held(monkeypatch):
    """A semaphore that each step must take, so that a test decides how far the engine gets."""
    permits, run = threading.Semaphore(0), Runner.dispatch

    def gated(*args):
        permits.acquire(timeout=0.05)
        return run(*args)

    monkeypatch.setattr(Runner, "dispatch", gated)
    return permits


def test_requests_from_many_threads_have_their_own_options_and_their_solo_results(lm, engine):
    stop = solo(lm, "stop me", seed=1, max_new_tokens=30, **FREE).spellings[8:14]
    cases = [
        ("stop me", {"seed": 1, "stop": [text for text in stop if text.isascii() and text], **FREE}),
        ("greedy", {"logprobs": True}),
        ("a date", {"constraint": pdecode.Regex(r"\d{4}-\d\d"), "sampling": Sampling(1.0), "seed": 2}),
        ("penalised", {"sampling": Sampling(0.7, top_k=9, repetition_penalty=1.3), "seed": 3, "max_new_tokens": 50}),
        *((words(0, 40) + words(n, n), {"seed": n, "max_new_tokens": 3 * n, **FREE}) for n in range(1, 9)),
    ]
    cases = [(prompt, {"max_new_tokens": 30} | options) for prompt, options in cases]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda case: engine.submit(case[0], **case[1]).result(), cases))
    for (prompt, options), result in zip(cases, results):
        alone = solo(lm, prompt, **options)
        assert (result.tokens, result.text, result.finish_reason) == (alone.tokens, alone.text, alone.finish_reason)
        np.testing.assert_allclose(result.logprobs or [], alone.logprobs or [], atol=1e-3)
    assert results[0].finish_reason == "stop" and re.fullmatch(r"\d{4}-\d\d", results[2].text)
    assert all_pages_are_free(engine)


def test_a_chat_reads_only_its_new_turn(lm, engine):
    first = engine.submit(words(0, 70), max_new_tokens=20, seed=0, **FREE).result()
    prompt = words(0, 70) + first.tokens + words(1, 5)
    second = engine.submit(prompt, max_new_tokens=20, seed=0, **FREE).result()
    assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, 89)
    assert second.tokens == solo(lm, prompt, max_new_tokens=20, seed=0, **FREE).tokens


def test_a_prompt_cache_carries_pages_into_an_engine_and_out_of_it(lm, engine):
    cache, options = pdecode.PromptCache(), {"max_new_tokens": 5, "seed": 0, **FREE}
    solo(lm, words(0, 70), cache=cache, **options)
    prompt = words(0, 70) + words(1, 30)
    inside = engine.submit(prompt, cache=cache, **options).result()
    outside = solo(lm, prompt, cache=cache, **options)
    assert (inside.stats.cached_tokens, outside.stats.cached_tokens) == (70, 99)
    assert inside.tokens == outside.tokens == solo(lm, prompt, **options).tokens


def test_streams_and_coroutines(lm, engine):
    options = {"max_new_tokens": 30, "seed": 0, **FREE}
    expected = solo(lm, "a", **options).text

    async def follow(pieces):
        return [piece async for piece in pieces]

    async def main():
        first, second, third = (engine.submit("a", **options) for _ in range(3))
        return await asyncio.gather(follow(first), follow(second.stream()), third)

    *streams, result = asyncio.run(main())
    request = engine.submit("a", **options)
    for pieces in (*streams, list(request.stream()), list(request.stream())):
        assert "".join(piece.text for piece in pieces) == pieces[-1].result.text == result.text == expected


@FULL
def test_cancelling(lm, engine, held):
    running = [engine.submit([5 + row], **ENDLESS) for row in range(ROWS)]
    waiting = engine.submit([5], **ENDLESS)
    stream = running[0].stream()
    pieces = [next(stream)]
    with pytest.raises(TimeoutError):
        waiting.result(timeout=0.01)
    waiting.cancel()
    assert (waiting.result().tokens, waiting.result().finish_reason) == ([], "cancelled")

    async def impatient():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(running[1], 0.01)

    asyncio.run(impatient())
    assert running[1].result().finish_reason == "cancelled"
    for request in running:
        request.cancel()
    result = running[0].result()
    assert result.finish_reason == "cancelled" and "".join(piece.text for piece in [*pieces, *stream]) == result.text
    assert result.tokens == solo(lm, [5], **ENDLESS | {"max_new_tokens": len(result.tokens)}).tokens
    running[0].cancel()
    assert running[0].result() is result and all_pages_are_free(engine)


def test_ctrl_c_and_an_abandoned_stream_leave_it_usable(lm, engine, held):
    request = engine.submit([5], **ENDLESS)
    next(request.stream())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        request.result()
    signal.signal(signal.SIGINT, before)
    held.release(2000)
    assert engine.submit("b", max_new_tokens=9).result().tokens == solo(lm, "b", max_new_tokens=9).tokens
    assert len(request.result().tokens) == 900


def test_closing_cancels_and_ends_the_thread(lm, held):
    with Engine(lm, ROWS, method=METHOD) as engine:
        requests = [engine.submit([5], **ENDLESS) for _ in range(ROWS + 2)]
        next(requests[0].stream())
    assert [request.result(0).finish_reason for request in requests] == ["cancelled"] * len(requests)
    assert not engine._thread.is_alive() and engine._core.runner is None
    engine.close()
    for use in (lambda: engine.submit("a"), engine.warm_up):
        with pytest.raises(SettingError, match="closed"):
            use()


def test_an_engine_that_is_dropped_finishes_its_requests_and_then_goes(lm):
    engine = Engine(lm, ROWS, method=METHOD)
    thread, request = engine._thread, engine.submit([5], max_new_tokens=9, **FREE)
    del engine
    assert len(request.result().tokens) == 9
    del request
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_bad_request_fails_alone(lm):
    embedding = lm.model.embedding
    broken = lm.replace(
        model=lm.model.replace(embedding=embedding.replace(weight=embedding.weight.at[300].set(np.nan)))
    )
    with Engine(broken, ROWS, method=METHOD) as engine:
        for prompt, options, message in [
            ([], {}, "empty"),
            ([5], {"max_new_tokens": 0}, "max_new_tokens"),
            ([5], {"method": PLAIN}, "share its method"),
            ([5], {"constraint": pdecode.Regex("a{40}"), "max_new_tokens": 2, "close_in_time": True}, "tokens"),
        ]:
            with pytest.raises(pdecode.PdecodeError, match=message):
                engine.submit(prompt, **options)
        options = {"constraint": pdecode.Regex("[a-z]{12}"), "max_new_tokens": 20, "method": METHOD}
        prompts = [[5, 6], [5, 6, 300, 7], [5, 6, 8], [9, 300], [5, 6, 9]]
        for prompt, request in [(prompt, engine.submit(prompt, **options)) for prompt in prompts]:
            if 300 in prompt:
                with pytest.raises(DecodingError, match="not finite"):
                    list(request.stream())
            else:
                assert request.result().tokens == pdecode.generate(lm, prompt, **options).tokens
        assert all_pages_are_free(engine)


def test_a_failure_of_the_device_spares_the_requests_that_wait(lm, engine, monkeypatch):
    run, submitted, failures = Runner.dispatch, threading.Event(), [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")]

    def failing(runner, step):
        submitted.wait()
        if len(step.slots) == ROWS and failures:
            raise failures.pop()
        return run(runner, step)

    monkeypatch.setattr(Runner, "dispatch", failing)
    options = ENDLESS | {"max_new_tokens": 60}
    *running, waiting = (engine.submit([5], **options) for _ in range(ROWS + 1))
    submitted.set()
    for request in running:
        with pytest.raises(DecodingError, match="RESOURCE_EXHAUSTED"):
            request.result()
    assert waiting.result().tokens == solo(lm, [5], **options).tokens


def squeezed(lm, monkeypatch, method, cache_tokens=256, **options):
    """Six requests, each of which may need half the cache, and the same ones alone."""
    preempt = counting(monkeypatch, Scheduler, "preempt")
    cases = [(words(n // 2, 10 + 4 * n), {"seed": n, "max_new_tokens": 90, **FREE, **options}) for n in range(6)]
    with Engine(lm, ROWS, cache_tokens=cache_tokens, method=method) as engine:
        with paused(engine):
            requests = [engine.submit(prompt, **own) for prompt, own in cases]
        results = [request.result() for request in requests]
        assert preempt and all_pages_are_free(engine)
    return results, [pdecode.generate(lm, prompt, method=method, **own) for prompt, own in cases]


@pytest.mark.parametrize(
    "model, method, options",
    [
        ("lm", METHOD, {"sampling": Sampling(1.0, presence_penalty=1.0, repetition_penalty=1.2), "logprobs": True}),
        pytest.param("lm", METHOD, {"constraint": pdecode.Regex("[a-z]{200}")}, marks=LONG),
        pytest.param("lm", pdecode.Lookahead(5, 4, 5), {}, marks=LONG),
        pytest.param("block_lm", pdecode.SetBlock(), {}, marks=LONG),
        pytest.param("block_lm", pdecode.SetBlock(verify=False), {}, marks=FULL),
        pytest.param("diffusion_lm", pdecode.MaskedDiffusion(block_size=8, prefix_cache=True), {}, marks=FULL),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_requests_that_are_preempted_resume_with_the_same_tokens(request, monkeypatch, model, method, options):
    for result, alone in zip(*squeezed(request.getfixturevalue(model), monkeypatch, method, **options)):
        assert result.tokens == alone.tokens
        np.testing.assert_allclose(result.logprobs or [], alone.logprobs or [], atol=1e-3)


@pytest.mark.parametrize(
    "settings, options",
    [
        ({}, {"logprobs": True}),
        pytest.param({}, {"constraint": pdecode.Regex("[a-z ]{400}")}, marks=FULL),
        pytest.param({"block_size": 16}, {}, marks=FULL),
        pytest.param({"block_size": 16}, {"constraint": pdecode.Regex("[a-z ]{400}")}, marks=LONG),
    ],
)
def test_unverified_blocks_that_are_filled_out_of_order_survive_a_preemption(lm, monkeypatch, settings, options):
    """An untrained model is equally unsure of every slot. So this gamma reveals two or so in a pass, anywhere."""
    lm = lm.replace(model=with_arrays(*split_model(lm.model, pdecode.Training(gated=True, block_size=16))))
    method = pdecode.SetBlock(gamma=6.0, verify=False, **settings)
    for result, alone in zip(*squeezed(lm, monkeypatch, method, **options)):
        assert result.tokens == alone.tokens and alone.commits != sorted(alone.commits)
        np.testing.assert_allclose(result.logprobs or [], alone.logprobs or [], atol=1e-3)


def test_what_can_never_fit_is_refused_at_once(lm):
    with Engine(lm, ROWS, cache_tokens=256, method=METHOD) as engine:
        with pytest.raises(SettingError, match=r"never fit.*cache_tokens=256"):
            engine.submit(words(0, 200), max_new_tokens=57)
        assert len(engine.submit(words(0, 200), max_new_tokens=56, **FREE).result().tokens) == 56


def test_an_engine_whose_cache_the_device_refused_tries_again(lm, monkeypatch):
    with Engine(lm, ROWS, method=METHOD) as engine:
        with monkeypatch.context() as patch, pytest.raises(DecodingError, match="MemoryError"):
            patch.setattr(Runner, "__init__", mock.Mock(side_effect=MemoryError))
            engine.submit([5]).result()
        assert len(engine.submit([5], max_new_tokens=4, **FREE).result().tokens) == 4


@pytest.mark.full
def test_a_skeleton_is_one_request(lm, engine, monkeypatch):
    monkeypatch.setattr(
        pdecode.skeleton.answer, "parse_outline", lambda *_: [Heading(x) for x in ("Eggs", "Milk", "Tea")]
    )
    skeleton = pdecode.Skeleton("always", 3, 6, outline_prompt="List: {question}", point_prompt="{question} {number}")
    options = {"skeleton": skeleton, "sampling": Sampling(1.0), "seed": 3}
    with paused(engine):
        request, cancelled = (engine.submit("food", **options) for _ in range(2))
        cancelled.cancel()
    pieces, alone = list(request.stream()), pdecode.generate(lm, "food", method=METHOD, **options)
    assert "".join(piece.text for piece in pieces) == alone.text and request.result().points == alone.points
    assert cancelled.result().finish_reason == "cancelled" and all_pages_are_free(engine)
    monkeypatch.setattr(pdecode.skeleton.answer, "parse_outline", lambda *_: 1 / 0)
    with pytest.raises(pdecode.DecodingError, match="skeleton failed"):
        engine.submit("food", **options).result(timeout=120)


@pytest.mark.parametrize("count", [pytest.param(200, marks=FULL), pytest.param(10_000, marks=LONG)])
def test_requests_among_cancels_and_preemptions_equal_their_solo_runs(lm, count):
    rng, cases, requests = random.Random(0), [], []
    kinds = [{}, {"stop": "e"}, {"constraint": pdecode.Regex("[a-z]+")}, {"priority": -1}, {"cache_salt": "a"}]
    with Engine(lm, ROWS, cache_tokens=256, method=METHOD) as engine:
        for index in range(count):
            prompt = words(rng.randrange(5), rng.randrange(50)) + words(index, rng.randint(1, 9))
            sampling = Sampling(rng.choice([0, 1]), presence_penalty=rng.choice([0, 0, 1]))
            options = {"max_new_tokens": rng.randint(1, 68), "sampling": sampling, "seed": index}
            cases.append((prompt, options | rng.choices(kinds, [8, 1, 1, 1, 1])[0]))
            requests.append(engine.submit(prompt, **cases[-1][1]))
            if rng.random() < 0.2:
                rng.choice(requests[-12:]).cancel()
            requests[max(index - 8, 0)].result()
        results = [request.result() for request in requests]
        metrics = engine.metrics()
        assert all_pages_are_free(engine) and min(metrics["preemptions"], metrics["cancelled"]) > count / 100
    for (prompt, options), result in zip(cases, results):
        alone = solo(lm, prompt, **{name: x for name, x in options.items() if name not in ("priority", "cache_salt")})
        assert result.tokens == alone.tokens[: len(result.tokens) if result.finish_reason == "cancelled" else None]


def churn(engine, count, seed):
    rng, cache, requests = random.Random(seed), pdecode.PromptCache(), []
    constraint = pdecode.Regex("[a-z]+")
    for index in range(count):
        options = rng.choices([{}, {"stop": "e"}, {"constraint": constraint}, {"cache": cache}], [20, 1, 1, 1])[0]
        prompt = words(rng.randrange(9), rng.randrange(60)) + words(index, rng.randint(1, 9))
        sampling = Sampling(rng.random(), top_k=rng.randrange(9))
        requests.append(engine.submit(prompt, max_new_tokens=rng.randint(1, 9), sampling=sampling, **options))
        if rng.random() < 0.3:
            rng.choice(requests).cancel()
        if len(requests) > 12:
            yield requests.pop(0).result().finish_reason
    yield from (request.result().finish_reason for request in requests)


@pytest.mark.parametrize(
    "count, mesh",
    [
        pytest.param(300, None, marks=FULL),
        pytest.param(10_000, None, marks=LONG),
        pytest.param(300, "data=2,model=2", marks=LONG),
    ],
)
def test_many_requests_leak_nothing_and_compile_nothing_after_warm_up(folder, count, mesh, request):
    jax.clear_caches()
    engine = Engine(pdecode.load(folder, mesh=mesh), ROWS, method=METHOD)
    request.addfinalizer(engine.close)
    engine.warm_up(context=128)
    with timed() as lap:
        reasons = list(churn(engine, count * 8 // 10, 1))
        assert len(reasons) == count * 8 // 10 and set(reasons) >= {"length", "cancelled"}
        tracemalloc.start()
        sizes = []
        for seed in (2, 3):
            assert sum(1 for _ in churn(engine, count // 10, seed)) == count // 10
            assert all_pages_are_free(engine)
            gc.collect()
            sizes.append((tracemalloc.get_traced_memory()[0], len(jax.live_arrays())))
        tracemalloc.stop()
    assert lap.compiling == 0
    assert sizes[1][0] - sizes[0][0] < 100_000 and sizes[1][1] <= sizes[0][1] + 8
