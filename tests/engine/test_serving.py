"""What a server needs of an engine: many requests at once, priorities, salts, a bounded queue, metrics and pieces."""

import pytest
from engines import ENDLESS, FREE, METHOD, ROWS, paused, solo
from tiny import words

import pdecode
from pdecode import Engine, QueueFullError, SettingError


def test_submit_many_gives_what_generate_batch_does(lm):
    prompts, options = [words(0, 40), "a"], {"n": 3, "seed": 4, "max_new_tokens": [5, 9], "method": METHOD, **FREE}
    with Engine(lm, ROWS, method=METHOD) as engine:
        results = [request.result() for request in engine.submit_many(prompts, **options)]
        assert engine.submit_many([]) == []
        with pytest.raises(pdecode.PromptError, match=r"Row 1.*empty"):
            engine.submit_many(["a", []])
        with pytest.raises(pdecode.PromptError, match="list of prompts"):
            engine.submit_many("a")
        assert engine.metrics()["finished"] == 6 and not engine.metrics()["running"] + engine.metrics()["waiting"]
    expected = pdecode.generate_batch(lm, prompts, batch_size=ROWS, **options)
    assert [(x.tokens, x.seed) for x in results] == [(x.tokens, x.seed) for x in expected]
    assert [x.stats.cached_tokens for x in results[:3]] == [0, 39, 39]


def test_a_lower_priority_gets_a_row_first(lm):
    with Engine(lm, ROWS, method=METHOD) as engine:
        ended = []
        with paused(engine):
            engine.submit_many([[5]] * (ROWS - 1), priority=-9, **ENDLESS)
            requests = [engine.submit([6], priority=x, max_new_tokens=1) for x in (2, 0, 1, 0, -1)]
            for index, request in enumerate(requests):
                request._log.outcome.add_done_callback(lambda _, index=index: ended.append(index))
        requests[0].result()
        for bad in ({"priority": 0.5}, {"priority": "high"}, {"cache_salt": 7}):
            with pytest.raises(SettingError, match=next(iter(bad))):
                engine.submit("a", **bad)
    assert ended == [4, 1, 3, 2, 0]


def test_only_equal_salts_share_prefixes_and_a_salted_text_teaches_no_drafts(lm):
    prompt, options = words(0, 70), {"max_new_tokens": 30, "stop_tokens": []}
    with Engine(lm, ROWS, method=METHOD) as engine:
        salts = ["a", "b", "a", "", None, None, "b"]
        results = [engine.submit(prompt, cache_salt=salt, **options).result() for salt in salts]
        with paused(engine):
            together = [engine.submit(words(1, 70), cache_salt=salt, max_new_tokens=1) for salt in "cdc"]
        assert [request.result().stats.cached_tokens for request in together] == [0, 0, 69]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 69, 0, 0, 69, 69]
    assert {tuple(result.tokens) for result in results} == {tuple(solo(lm, prompt, **options).tokens)}
    passes = [result.stats.forward_passes for result in results]
    assert len(set(passes[:4])) == 1 and passes[5] < passes[0] - 5


def test_a_prompt_cache_keeps_salts_apart_too(lm):
    cache, found = pdecode.PromptCache(), []
    for salt in ("a", "b", None, "a"):
        with Engine(lm, ROWS, method=METHOD) as engine:
            found.append(engine.submit(words(0, 70), cache=cache, cache_salt=salt, max_new_tokens=1).result())
    assert [result.stats.cached_tokens for result in found] == [0, 0, 0, 69]


def test_a_full_queue_refuses_at_once_and_metrics_count_it(lm):
    with Engine(lm, ROWS, max_waiting=2, method=METHOD) as engine:
        assert engine.metrics()["cache_tokens"] == ROWS * 1024 and not engine.metrics()["cache_usage"]
        with paused(engine):
            requests = engine.submit_many([[5]] * (ROWS + 1), **ENDLESS)
            with pytest.raises(QueueFullError, match="max_waiting=2"):
                engine.submit_many(["a", "b"])
            requests.append(engine.submit(words(0, 9), max_new_tokens=3, **FREE))
            with pytest.raises(QueueFullError):
                engine.submit("a")
            first = requests[0].stream()
            engine._send(lambda driver: [driver.core.step() for _ in range(3)] + [busy.append(engine.metrics())])
            engine._send(lambda driver: [driver.cancel(request.ticket) for request in requests[:-1]])
            busy = []
        results = [request.result() for request in requests]
        results.append(engine.submit(words(0, 9), max_new_tokens=3, **FREE).result())
        metrics = engine.metrics()
    assert (
        next(first).tokens and (busy[0]["running"], busy[0]["waiting"]) == (ROWS, 2) and 0 < busy[0]["cache_usage"] < 1
    )
    expected = {"running": 0, "waiting": 0, "cache_usage": 0, "finished": 2, "cancelled": ROWS + 1, "refused": 3}
    expected |= {"tokens": sum(len(x.tokens) for x in results), "prompt_tokens": ROWS + 18, "cached_tokens": 8}
    assert {name: metrics[name] for name in expected} == expected


@pytest.mark.parametrize(
    "options",
    [
        {"top_logprobs": 2},
        {"logprobs": True, "stop": ["a", "e"]},
        {},
        pytest.param(
            {"constraint": pdecode.Regex("[a-z]{5,90}!"), "close_in_time": True, "logprobs": True},
            marks=pytest.mark.full,
        ),
    ],
    ids=str,
)
def test_the_tokens_and_probabilities_of_pieces_join_to_the_results(lm, options):
    options = {"max_new_tokens": 40, "seed": 0, "method": METHOD, **FREE, **options}
    with Engine(lm, ROWS, method=METHOD) as engine:
        (late := engine.submit("a", **options)).result()
        streams = (
            list(pdecode.stream(lm, "a", **options)),
            list(engine.submit("a", **options).stream()),
            list(late.stream()),
        )
    assert len(streams[0]) > 3
    for pieces in streams:
        for name in ("tokens", "logprobs", "top_logprobs"):
            assert [x for piece in pieces for x in getattr(piece, name)] == (getattr(pieces[-1].result, name) or [])
        assert pieces[-1].result.tokens == streams[0][-1].result.tokens
