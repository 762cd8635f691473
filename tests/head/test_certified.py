import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
from marks import slow

import pdecode
from pdecode import Sampling, certified_head, generate, native
from pdecode.head import coarse
from pdecode.loading import heads

BOUNDS = ["int8", "int4", "clusters"]


def awkward(lm, seed, cap=None):
    """A head with uneven rows and columns, a large mean, duplicates and a bias; and hidden states from 0 to huge."""
    rng = np.random.default_rng(seed)
    weight = rng.normal(size=(tiny.VOCAB, 64)) * rng.lognormal(0, 0.7, (tiny.VOCAB, 1)) * rng.lognormal(
        0, 1, 64
    ) + 3 * rng.normal(size=64)
    weight[100:110], weight[7] = weight[:10], 0
    bias = np.where(rng.random(tiny.VOCAB) < 0.05, -np.inf, 2 * rng.normal(size=tiny.VOCAB))
    hidden = np.float32(rng.normal(size=(24, 64)) * np.array([0, 1e-25, 1e12, *rng.lognormal(-1, 1, 21)])[:, None])
    output = lm.model.head.replace(weight=jnp.float32(weight), bias=jnp.float32(bias))
    model = lm.model.replace(head=output, config=lm.model.config.replace(logit_cap=cap))
    logits = np.float64(hidden) @ np.float64(output.weight).T + np.float64(output.bias)
    return model, hidden, logits if cap is None else cap * np.tanh(logits / cap)


@jax.jit
def everything(head, model, hidden):
    return (
        head.bounds(model, hidden),
        model.logits(hidden),
        head.top_k(model, hidden, 5),
        head.softmax(model, hidden, 0.8),
    )


@pytest.mark.parametrize("cap", [None, 30.0])
@pytest.mark.parametrize("bound", BOUNDS)
def test_bounds_and_certificates_against_float64(lm, bound, cap):
    proved = np.zeros(2)
    for seed in range(6):
        model, hidden, truth = awkward(lm, seed, cap)
        head = certified_head(model, bound, 0.02, budget=tiny.VOCAB if bound == "clusters" else 280, measure=False)
        (low, high), dense, top, soft = jax.device_get(everything(head, model, hidden))
        assert (low <= np.minimum(truth, dense)).all() and (high >= np.maximum(truth, dense)).all()
        for row in np.flatnonzero(top.certified):
            np.testing.assert_allclose(truth[row, top.ids[row]], -np.sort(-truth[row])[:5], rtol=1e-5, atol=1e-5)
        for row in np.flatnonzero(soft.certified):
            ours = np.bincount(soft.ids[row], oracle.softmax(np.float64(soft.logits[row]) / 0.8), tiny.VOCAB)
            assert np.abs(ours - oracle.softmax(truth[row] / 0.8)).sum() / 2 <= 0.02
        proved += top.certified.mean(), soft.certified.mean()
    assert (proved / 6 > (0.3 if cap else 0.9)).all()


def test_rounding_is_allowed_for_where_the_sketch_has_no_error(lm):
    rng = np.random.default_rng(0)
    half = rng.integers(-127, 128, (160, 64))
    half[range(160), np.arange(160) % 64] = 127
    model = lm.model.replace(head=lm.model.head.replace(weight=jnp.float32(np.concatenate([half, -half]) / 3)))
    hidden = np.float32(rng.normal(size=(24, 64)))
    (low, high), dense, *_ = everything(certified_head(model, measure=False), model, hidden)
    truth = np.float64(hidden) @ np.float64(model.head.weight).T
    assert (low <= np.minimum(truth, dense)).all() and (high >= np.maximum(truth, dense)).all()
    assert (high - low).max() < 0.3


SAMPLINGS = [
    Sampling(),
    Sampling(repetition_penalty=1.5, presence_penalty=1.0),
    Sampling(1.0),
    Sampling(0.8, top_k=10, top_p=0.7),
    Sampling(0.7, top_p=0.6),
    Sampling(1.5, top_p=0.95),
    Sampling(1.2, min_p=0.1, repetition_penalty=1.3),
]


@pytest.mark.parametrize("bound", [BOUNDS[0], *slow(*BOUNDS[1:])])
def test_the_dense_heads_tokens(lm, bound):
    head = certified_head(lm, bound, measure=False)
    options = {
        "method": pdecode.Recycling(4),
        "sampling": SAMPLINGS,
        "max_new_tokens": 60,
        "stop_tokens": [],
        "seed": 1,
    }
    prompts = [[5, 6, row] for row in range(len(SAMPLINGS))]
    ours, dense = (pdecode.generate_batch(lm, prompts, head=h, **options) for h in (head, None))
    assert [r.tokens for r in ours] == [r.tokens for r in dense]
    rates = [r.stats.head_fallback_rate for r in ours]
    assert dense[0].stats.head_fallback_rate is None
    if bound == "int8":
        assert (
            rates[:4] == [0] * 4 and max(rates[4], rates[6]) < 0.1 < rates[5] and ours[0].stats.head_rows_share < 0.01
        )
    elif bound == "clusters":
        assert min(rates) == 1


@pytest.fixture
def staged(monkeypatch):
    """Keeps the int4 stage, however little it rules out."""
    if not native.available():
        pytest.skip(native.status().detail)
    monkeypatch.setattr(coarse, "_MOST_IN_DOUBT", 1.0)


def test_the_int4_stage_bounds_every_logit_and_is_tightest_on_typical_states(lm, staged):
    for seed in range(3):
        model, hidden, _ = awkward(lm, seed)
        model = model.replace(head=model.head.replace(bias=None))
        head, typical = certified_head(model, measure=False), coarse.typical_states(model)[1]
        hidden = np.concatenate([hidden, 1e3 * head.coarse.directions[:4] / head.coarse.columns, typical])
        low, high = head.replace(bound=head.coarse).bounds(model, hidden)
        truth, dense = np.float64(hidden) @ np.float64(model.head.weight).T, model.logits(hidden)
        assert (low <= np.minimum(truth, dense)).all() and (high >= np.maximum(truth, dense)).all()
        plain = np.diff(certified_head(model, "int4", measure=False).bounds(model, typical), axis=0)
        assert (high - low)[-len(typical) :].mean() < 0.9 * plain.mean()


def test_the_int4_stage_gives_the_dense_heads_tokens_and_is_stored(lm, staged, tmp_path):
    built, head = (certified_head(lm, index=tmp_path / "index", measure=False) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, built, head)
    assert head.coarse is not None
    options = {"method": pdecode.Autoregressive(), "max_new_tokens": 60, "stop_tokens": [], "seed": 1}
    for row, sampling in enumerate(SAMPLINGS):
        ours, dense = (generate(lm, [5, 6], head=h, sampling=sampling, **options) for h in (head, None))
        assert ours.tokens == dense.tokens and (row > 3 or ours.stats.head_fallback_rate == 0)


@pytest.mark.full
def test_epsilon_trades_exactness_for_fewer_fallbacks(lm):
    options = {
        "method": pdecode.Autoregressive(),
        "sampling": Sampling(1.0, top_p=0.95),
        "max_new_tokens": 60,
        "seed": 1,
    }
    exact, loose = (generate(lm, [5], head=certified_head(lm, epsilon=e, measure=False), **options) for e in (0, 0.5))
    assert loose.stats.head_fallback_rate < exact.stats.head_fallback_rate
    asked = generate(lm, [5], head=certified_head(lm, measure=False), logprobs=True, **options)
    assert (
        asked.stats.head_fallback_rate == 1 and asked.logprobs == generate(lm, [5], logprobs=True, **options).logprobs
    )


@pytest.mark.parametrize("bound", ["int4", "clusters"])
def test_an_index_is_stored_and_a_stale_one_refused(lm, tmp_path, bound):
    built, restored = (certified_head(lm, bound, index=tmp_path / "index", measure=False) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, built, restored)
    nudged = lm.model.head.weight.at[200, 3].multiply(1 + 2e-7)
    tuned = lm.replace(model=lm.model.replace(head=lm.model.head.replace(weight=nudged)))
    with pytest.raises(pdecode.CheckpointError, match="stale"):
        certified_head(tuned, bound, index=tmp_path / "index")
    with pytest.raises(pdecode.CheckpointError, match="stale"):
        generate(tuned, "a", head=built)
    with pytest.raises(pdecode.CheckpointError, match=f"holds the {bound} bound"):
        certified_head(lm, index=tmp_path / "index")


@pytest.mark.full
def test_in_traced_code_the_sketch_follows_the_weights(lm):
    stale = certified_head(lm, measure=False)

    @jax.jit
    def run(model):
        heads = (certified_head(model), None, stale)
        return [
            pdecode.decode(model, [[5, 6]], [2], method=pdecode.Autoregressive(), max_new_tokens=9, head=h)
            for h in heads
        ]

    fresh, dense, old = run(jax.tree.map(lambda x: x[::-1], lm.model))
    assert fresh.tokens.tolist() == dense.tokens.tolist() != run(lm.model)[0].tokens.tolist()
    assert (old.status[0], old.lengths[0]) == (pdecode.Status.STALE_HEAD, 0)


def test_it_says_when_it_is_not_faster(lm, monkeypatch):
    assert heads.speed_ratio(lm.model, certified_head(lm, measure=False)) > 0
    monkeypatch.setattr(heads, "speed_ratio", lambda *_: 0.8)
    with pytest.warns(UserWarning, match="not faster here.*0.80x"):
        certified_head(lm)
