"""Pages that rows share or leave behind, in calls and in the pure interface."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from marks import long, slow
from tiny import words

import pdecode
from pdecode import Sampling
from pdecode.engine import programs
from pdecode.engine.runner import Runner
from pdecode.models import ForwardBatch, Transformer

PLAIN, HOT = pdecode.Autoregressive(), {"sampling": Sampling(1.0), "stop_tokens": []}


@pytest.fixture
def runners(monkeypatch):
    made, start = [], Runner.__init__
    monkeypatch.setattr(Runner, "__init__", lambda self, *args: (made.append(self), start(self, *args))[1])
    return made


def cached_tokens(cache):
    return [pool.keys.shape[1] * pool.page_size for pool in cache.pools]


def assert_drawn_from_the_whole_text(lm, prompt, tokens, logprobs):
    """`score` has no cache at all."""
    text = np.zeros((1, 512), np.int32)
    text[0, : len(prompt) + len(tokens)] = prompt + tokens
    scores = pdecode.score(lm.model, text, [len(prompt) + len(tokens)])[0, len(prompt) :]
    np.testing.assert_allclose(logprobs, scores[: len(tokens)], atol=2e-3)


def test_samples_and_instructions_are_read_once(lm):
    prompts = [words(0, 150) + words(own, 50) for own in (1, 2)]
    results = pdecode.generate_batch(lm, prompts, n=3, method=PLAIN, max_new_tokens=20, logprobs=True, **HOT)
    assert sorted(result.stats.cached_tokens for result in results) == [0, 150, 199, 199, 199, 199]
    assert len({tuple(result.tokens) for result in results}) == 6
    for row, result in enumerate(results):
        assert_drawn_from_the_whole_text(lm, prompts[row // 3], result.tokens, result.logprobs)


def test_one_long_row_does_not_make_the_others_long(long_folder, runners):
    lm = pdecode.load(long_folder)
    prompts = [words(0, 4000), *(words(row, 100) for row in range(1, 16))]
    results = pdecode.generate_batch(lm, prompts, method=PLAIN, max_new_tokens=8, logprobs=True, **HOT)
    [runner] = runners
    assert runner.sizes.rows == 16 and cached_tokens(runner.state.cache)[0] <= 16 * 4096 / 8
    assert_drawn_from_the_whole_text(lm, prompts[9], results[9].tokens, results[9].logprobs)


def test_rows_take_turns_where_memory_is_short(lm, runners):
    page = lm.model.cache_layout.pools[0].page_bytes
    small = tiny.on_device(lm, memory=4 * 40 * page + 3)  # a host's cache may take a quarter
    prompts = [words(row, 300) for row in range(6)]
    results = pdecode.generate_batch(small, prompts, method=PLAIN, max_new_tokens=100, logprobs=True, **HOT)
    assert runners[0].sizes.pages[0] <= 40
    for prompt, result in zip(prompts, results):
        assert_drawn_from_the_whole_text(lm, prompt, result.tokens, result.logprobs)


@pytest.mark.parametrize("family", [*slow("gemma3"), *long("mistral")])
def test_a_window_is_all_that_its_layers_hold(tmp_path, runners, family):
    lm, prompt = pdecode.load(tiny.write(tmp_path, family, sliding_window=40)), words(0, 300)
    options = {"method": pdecode.Jacobi(4), "max_new_tokens": 200, "logprobs": True, **HOT}
    results = pdecode.generate_batch(lm, [prompt], n=2, seeds=[1, 2], **options)
    state = pdecode.init(lm.model, np.array([prompt]), [300], n=2, **options)
    decoded = pdecode.decode(lm.model, np.array([prompt]), [300], n=2, **options)
    for row, result in enumerate(results):
        assert_drawn_from_the_whole_text(lm, prompt, result.tokens, result.logprobs)
        assert_drawn_from_the_whole_text(lm, prompt, decoded.tokens[row].tolist(), decoded.logprobs[row])
    assert results[1].stats.cached_tokens == 299
    window = [pool.window for pool in lm.model.cache_layout.pools].index(40)
    assert cached_tokens(state.state.cache)[window] == 3 * 96
    pdecode.generate(lm, words(0, 1000), **options)
    assert cached_tokens(runners[-1].state.cache)[window] <= 512


@pytest.mark.parametrize("mesh", [*slow("data=2,model=2"), *long(None)])
def test_decode_reads_a_prompt_once_for_its_samples(lm, folder, mesh):
    tokens, lengths = np.array([words(row, 200) for row in range(2)]), np.array([200, 64])
    options = {"method": PLAIN, "max_new_tokens": 40, **HOT}
    model = pdecode.load(folder, mesh=mesh).model if mesh else lm.model
    sampled = jax.jit(lambda model: pdecode.decode(model, tokens, lengths, 7, n=3, **options))(model)
    repeated = pdecode.decode(lm.model, tokens.repeat(3, 0), lengths.repeat(3), 7, **options)
    np.testing.assert_array_equal(sampled.tokens, repeated.tokens)
    np.testing.assert_allclose(sampled.logprobs, repeated.logprobs, atol=1e-3)
    assert len({tuple(row) for row in sampled.tokens.tolist()}) == 6
    table = pdecode.init(lm.model, tokens, lengths, n=3, **options).state.cache.pools[0].table
    assert [len(set(column)) for column in table[:3].T.tolist()][:8] == [1] * 6 + [3] * 2


def test_pages_lie_where_the_weights_do(lm, runners):
    lm = lm.replace(model=jax.device_put(lm.model, jax.devices()[3]))
    pdecode.generate(lm, [5], method=PLAIN, max_new_tokens=1)
    fresh = programs.vacant(runners[0].decoders.widest, runners[0].sizes, None, runners[0].limits.reach)
    assert fresh.cache.pools[0].keys.devices() == {jax.devices()[3]}


@pytest.mark.full
def test_a_drafter_is_shown_the_layers_that_it_names(lm):
    @dataclasses.dataclass(frozen=True)
    class Watcher(pdecode.Drafter):
        target_layers = (0, -1)

        def new_memory(self, model):
            return jnp.zeros((2, model.config.hidden_size))

        def follow_prompt(self, model, head, memory, chunk):
            return memory + jnp.where(chunk.real[..., None, None], chunk.states, 0).sum((0, 1))

        def observe(self, state, verdict):
            return state.replace(memory=state.memory + verdict.states[0, 0])

    memory, prompt = pdecode.DraftMemory(), words(0, 70)
    result = pdecode.generate(lm, prompt, method=Watcher(), memory=memory, max_new_tokens=5, stop_tokens=[])
    decoded = pdecode.decode(lm.model, np.array([prompt]), [70], method=Watcher(), max_new_tokens=5, stop_tokens=[])
    batch = ForwardBatch.chain(jnp.array([prompt + result.tokens[:-1]]), jnp.zeros(1, jnp.int32))
    states = jax.jit(Transformer.forward, static_argnums=3)(lm.model, None, batch, (0, -1)).states
    for seen in (*memory.tables.values(), decoded.memory):
        np.testing.assert_allclose(seen, states.sum((0, 1)), atol=0.02)
    assert not np.allclose(states[:, :, 0], states[:, :, 1])
