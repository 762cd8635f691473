"""An engine beside a trainer: versions of the weights, donated arrays, pauses and sleep."""

import gc
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from compiles import lowered
from engines import ENDLESS, FREE, METHOD, ROWS, solo

import pdecode
from pdecode import Engine, SettingError

PROMPT = tiny.words(0, 20)
SHORT = {"max_new_tokens": 30, "seed": 0, **FREE}
donated = jax.jit(lambda arrays: jax.tree.map(lambda x: x * 0, arrays), donate_argnums=0)


def other_weights(seed=1):
    return {name: jnp.asarray(array) for name, array in tiny.weights("llama", seed).items()}


def begun(engine, **options):
    """Returns a request that the engine has been paused in the middle of."""
    engine.pause()
    request = engine.submit(PROMPT, **ENDLESS | options)
    request.stream()
    engine._send(lambda driver: (driver.resume(), [driver.core.step() for _ in range(4)], driver.pause(None)))
    engine.pause()
    assert not request.done
    return request


def test_each_token_names_the_weights_that_made_it(lm):
    models, counts = [lm, *(lm.with_weights(other_weights(seed)) for seed in (1, 2))], []
    with Engine(lm, ROWS, method=METHOD) as engine:
        request = begun(engine, logprobs=True, max_new_tokens=400)
        for version in (1, 2):
            counts.append(engine.metrics()["tokens"])
            assert engine.update_weights(other_weights(version)) == version
            engine._send(lambda driver: [driver.core.step() for _ in range(4)])
            engine.pause()
        engine.resume()
        result, pieces = request.result(), list(request.stream())
    assert result.weight_versions == np.searchsorted(counts, range(400), "right").tolist() and 0 < counts[0] < counts[1]
    assert [version for piece in pieces for version in piece.weight_versions] == result.weight_versions
    scores = [pdecode.score(model, [PROMPT + result.tokens], [420])[0, 20:] for model in models]
    np.testing.assert_allclose(result.logprobs, np.choose(result.weight_versions, scores), atol=1e-3)
    assert solo(lm, PROMPT, **SHORT).weight_versions == [0] * 30


def test_a_trainer_may_donate_what_the_engine_was_made_with_and_what_it_is_given(folder, lm):
    own = pdecode.load(folder)
    with Engine(own, ROWS, method=METHOD) as engine:
        donated(arrays := own.model.arrays())
        assert arrays["head.weight"].is_deleted()
        assert engine.submit(PROMPT, **SHORT).result().tokens == solo(lm, PROMPT, **SHORT).tokens
        expected = solo(lm.with_weights(other_weights()), PROMPT, **SHORT).tokens
        engine.update_weights(arrays := jax.device_put(other_weights(), jax.devices()[0]))
        donated(arrays)
        assert engine.submit(PROMPT, **SHORT).result().tokens == expected


def test_weights_that_were_not_copied_are_missed_by_name_and_can_be_replaced(folder, monkeypatch):
    monkeypatch.setattr("pdecode.loading.updates._MOST_COPIED", 0)
    with Engine(own := pdecode.load(folder), ROWS, method=METHOD) as engine:
        engine.submit(PROMPT, **SHORT).result()
        donated(own.model.arrays("layers.0.query"))
        with pytest.raises(pdecode.DecodingError, match="donated"):
            engine.submit(PROMPT, **SHORT).result()
        engine.update_weights(other_weights())
        assert engine.submit(PROMPT, **SHORT).result().weight_versions == [1] * 30


def test_a_pause_freezes_requests_and_changes_no_token(lm):
    with Engine(lm, ROWS, method=METHOD) as engine:
        request, later, dropped = begun(engine), engine.submit(PROMPT, **SHORT), engine.submit(PROMPT, **SHORT)
        before = engine.metrics()
        time.sleep(0.05)
        assert engine.metrics() == before and (before["running"], before["waiting"]) == (1, 2)
        dropped.cancel()
        assert dropped.result().finish_reason == "cancelled" and not later.done
        engine.resume()
        assert request.result().tokens == solo(lm, PROMPT, **ENDLESS).tokens
        assert later.result().tokens == request.result().tokens[:30]
        engine.pause()
        last = engine.submit(PROMPT, **SHORT)
    assert last.result().finish_reason == "cancelled"


def test_a_pause_that_drains_keeps_every_result_to_one_version(lm):
    with Engine(lm, ROWS, method=METHOD) as engine:
        earlier = engine.submit_many([PROMPT], n=ROWS + 2, **SHORT)
        engine.pause(drain=True)
        assert all(request.done for request in earlier)
        later = engine.submit(PROMPT, **SHORT)
        engine.pause(drain=True)
        engine.update_weights(other_weights())
        engine.resume()
        assert [set(x.result().weight_versions) for x in (*earlier, later)] == [{0}] * (ROWS + 2) + [{1}]


def test_sleep_frees_the_cache_and_waking_compiles_nothing(lm):
    def held():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    with Engine(lm, ROWS, method=METHOD) as engine:
        engine.warm_up(context=2)
        request, layout = begun(engine), lm.model.cache_layout
        awake, cache = held(), layout.size([layout.pages(engine.metrics()["cache_tokens"])])
        with lowered() as programs:
            for _ in range(2):
                engine.sleep()
            assert held() <= awake - cache
            engine.resume()
            later = engine.submit(PROMPT, **SHORT)
            for refused in (engine.warm_up, lambda: engine.pause(drain=True)):
                with pytest.raises(SettingError, match="asleep"):
                    refused()
            engine.update_weights(lm.model)
            assert not request.done and not later.done
            for _ in range(2):
                engine.wake()
            tokens = request.result().tokens, later.result().tokens
        assert not programs
        engine.sleep()
    assert tokens == (expected := solo(lm, PROMPT, **ENDLESS).tokens, expected[:30])


def test_the_engines_copy_shares_a_prompt_cache_with_its_model(lm):
    options = {"cache": pdecode.PromptCache(), **SHORT}
    solo(lm, PROMPT, **options)
    with Engine(lm, ROWS, method=METHOD) as engine:
        assert engine.submit(PROMPT, **options).result().stats.cached_tokens == len(PROMPT) - 1


def test_arrays_that_were_not_copied_at_first_are_when_they_are_given(folder, lm, monkeypatch):
    monkeypatch.setattr("pdecode.loading.updates._MOST_COPIED", 0)
    with Engine(own := pdecode.load(folder), ROWS, method=METHOD) as engine:
        engine.update_weights(arrays := own.model.arrays())
        donated(arrays)
        assert engine.submit(PROMPT, **SHORT).result().tokens == solo(lm, PROMPT, **SHORT).tokens
