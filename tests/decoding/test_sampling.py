import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from scipy import stats

import pdecode
from pdecode import Sampling
from pdecode.sampling import noise, ranking
from pdecode.sharding import make_mesh

DRAWS = 1500
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 6},
    {"temperature": 1.3, "top_p": 0.5},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.8, "min_p": 0.2},
]


def assert_drawn_from(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    common = probabilities * len(tokens) >= 5
    observed, expected = ([*x[common], x[~common].sum()] for x in (counts, probabilities * len(tokens) + 1e-9))
    assert stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_drafts_do_not_bias_the_distribution(lm, settings):
    """The second token comes from a verified tree; its law is the mixture over first tokens."""
    options = {"method": pdecode.Recycling(4), "max_new_tokens": 2, "stop_tokens": [], "logprobs": "warped"}
    decoded = pdecode.decode(
        lm.model, np.tile([5, 6], (DRAWS, 1)), np.full(DRAWS, 2), 7, sampling=Sampling(**settings), **options
    )
    first = oracle.warped(oracle.logits([5, 6])[-1], **settings)
    second = sum(p * oracle.warped(oracle.logits([5, 6, t])[-1], **settings) for t, p in enumerate(first) if p)
    tokens = np.asarray(decoded.tokens)
    assert_drawn_from(tokens[:, 0], first)
    assert_drawn_from(tokens[:, 1], second)
    np.testing.assert_allclose(decoded.logprobs[:, 0], np.log(first[tokens[:, 0]]), atol=1e-3)


@pytest.mark.parametrize(
    "sampling", [Sampling(1e-6), Sampling(1e-35), Sampling(3.0, top_k=1), Sampling(3.0, top_p=1e-9)], ids=str
)
def test_limits_are_greedy(lm, sampling):
    result = pdecode.generate(lm, [5, 6], method=pdecode.Autoregressive(), sampling=sampling, max_new_tokens=10)
    assert result.tokens == oracle.greedy([5, 6], 10)


def test_noise_is_gumbel_and_independent_along_each_axis():
    keys = np.stack([noise.seed_words(seed) for seed in range(40)])
    draws = np.asarray(noise.gumbel(keys[:, None], jnp.arange(40)[None], jnp.arange(40)))
    assert stats.kstest(draws.ravel(), "gumbel_r").pvalue > 1e-3
    for axis in range(3):
        assert abs(np.corrcoef(draws.ravel(), np.roll(draws, 1, axis).ravel())[0, 1]) < 0.015


def test_rows_of_different_jobs_get_different_seeds():
    seeds = {noise.row_seed(job, row) for job in range(50) for row in range(50)}
    assert len(seeds) == 2500 and max(seeds) < 2**53 and noise.row_seed(9, 0) == 9


@pytest.mark.parametrize(
    "size, mesh", [(7, None), (600, None), (5001, None), (12, "model=4"), (5004, "data=2,model=4")]
)
def test_searches_agree_with_sorting(size, mesh):
    rng = np.random.default_rng(size)
    values = np.float32(rng.normal(size=(4, size)).round(1))  # with ties
    if mesh:
        values = jax.device_put(values, jax.NamedSharding(make_mesh(mesh), jax.P("data", "model")))
        assert ranking.shards_of(values) == 4
    np.testing.assert_array_equal(jax.jit(ranking.argmax)(values), np.asarray(values).argmax(1))
    top, at = jax.jit(ranking.top_k, static_argnums=1)(values, 5)
    np.testing.assert_array_equal(top, -np.sort(-np.asarray(values))[:, :5])
    np.testing.assert_array_equal(np.take_along_axis(np.asarray(values), np.asarray(at), 1), top)
    np.testing.assert_array_equal(jax.jit(ranking.take)(values, at), top)
    chosen = values > np.array([[-9], [1.5], [2.5], [9]])
    ids, counts = jax.device_get(jax.jit(ranking.compact, static_argnums=1)(chosen, 50))
    for row, wanted in enumerate(map(np.flatnonzero, np.asarray(chosen))):
        assert counts[row] == len(wanted) and ids[row, : len(wanted)].tolist() == wanted[:50].tolist()


@pytest.mark.parametrize("wide", [False, True])
def test_a_cutoff_is_the_level_that_sorting_finds(wide):
    rng = np.random.default_rng(0)
    values = -np.float32(rng.lognormal(0, 20, (40, 30)))  # of every exponent
    values[:, :3], values[:, 3], values[:, 4] = values[:, 5:8], 0, -np.inf
    weights, target, wanted = rng.integers(0, 4, values.shape), rng.integers(1, 60, 40), np.arange(40) != 7
    levels = ranking.cutoff(values, lambda: (np.float32(weights), np.float32(target)), wanted, wide)[:, 0]
    for row, level in enumerate(levels.tolist()):
        enough = [x for x in values[row] if wanted[row] and weights[row, values[row] >= x].sum() >= target[row]]
        assert level == max(enough, default=-np.inf)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"temperature": "hot"},
        {"top_k": 1.5},
        {"top_k": -2},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": np.inf},
    ],
    ids=str,
)
def test_settings_out_of_range_are_named(settings):
    with pytest.raises(pdecode.SettingError, match=next(iter(settings))):
        Sampling(**settings)


def test_defaults_and_the_models_own_settings(lm):
    assert (Sampling().temperature, Sampling(top_p=0.9).temperature, Sampling(repetition_penalty=2).temperature) == (
        0,
        1,
        0,
    )
    recommended = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert Sampling.from_model(lm.replace(generation={"do_sample": True, **recommended})) == Sampling(**recommended)
    assert Sampling.from_model(lm.replace(generation=recommended)) == Sampling(repetition_penalty=1.1)
