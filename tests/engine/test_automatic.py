"""What the engine adds unasked: primed tables and the certified head. Both are let in here for a tiny model."""

import collections
import io
import threading

import jax
import numpy as np
import oracle
import pytest
import tiny
from rich.console import Console

import pdecode
from pdecode import native, progress
from pdecode.clock import timed
from pdecode.decoding import tuning as passes
from pdecode.decoding.drafting import priming
from pdecode.devices import tuning
from pdecode.engine import automatic, primed
from pdecode.engine.extras import SHORT_CALL
from pdecode.head.timing import seconds_by_head


@pytest.fixture
def cache(monkeypatch, tmp_path):
    native.available()  # which is built in the usual place
    monkeypatch.setenv("PDECODE_CACHE", str(tmp_path))
    monkeypatch.setattr(primed, "_TOY", 0)
    monkeypatch.setattr(primed, "_MOST", 1536)
    monkeypatch.setattr(primed, "_known", {})
    return tmp_path


@pytest.mark.parametrize("mesh", [None, "data=2,model=2"])
def test_the_tables_hold_the_models_own_predictions(folder, mesh):
    seen = priming.write(pdecode.load(folder, mesh=mesh).model.located(), [5, 6], 72, iter)
    texts = np.column_stack([np.tile([5, 6], (12, 1)), seen.contexts[:, 0].reshape(12, 6)])
    assert len({*map(tuple, texts)}) > 6
    expected = np.argsort(-np.array([oracle.logits(text)[2:] for text in texts]), -1)[..., :3]
    np.testing.assert_array_equal(seen.tokens.reshape(12, 6, -1)[..., :3], expected)

    totals = collections.defaultdict(collections.Counter)
    for context, chances, tokens in zip(*seen):
        for key in (context[0], None):
            totals[key].update(dict(zip(tokens.tolist(), chances)))
    unseen = next(token for token in range(300) if token not in totals)
    contexts = np.array([[unseen if key is None else key, 0, 0] for key in totals])
    found = jax.jit(type(tables := priming.tabulate(seen)).lookup)(tables, contexts)[0][:, 0, 0]
    assert found.tolist() == [own.most_common(1)[0][0] for own in totals.values()]


@pytest.mark.full
def test_primed_tables_are_built_once_beside_a_long_call_and_save_passes(lm, cache, monkeypatch):
    reciter, answering = tiny.scripted(lm, [*primed._opening(lm)[-1:], *range(100, 120)]), threading.Event()
    options, write = {"method": pdecode.Recycling(2), "max_new_tokens": 14}, priming.write

    def run():
        primed._known.clear()  # as in a new process
        return pdecode.generate(reciter, "go C", **options)

    short = run()
    assert not any(cache.glob("tables-*"))
    with monkeypatch.context() as patch:
        patch.setattr(priming, "write", lambda *given: answering.wait(60) and write(*given))
        for _ in pdecode.stream(reciter.replace(), "go C", **options | {"max_new_tokens": SHORT_CALL + 1}):
            assert answering.is_set() or not any(cache.glob("tables-*"))
            answering.set()
    [file], first = cache.glob("tables-*"), run()
    with monkeypatch.context() as patch:
        patch.setattr(priming, "write", None)
        assert run().commits == first.commits
        patch.setenv("PDECODE_PRIME", "off")
        unprimed = run()
    assert unprimed.commits == short.commits
    assert unprimed.tokens == first.tokens and unprimed.stats.forward_passes > first.stats.forward_passes + 3
    whole = file.read_bytes()
    for damaged in (whole[:1000], whole[:-9] + b"\xff" + whole[-8:]):
        file.write_bytes(damaged)
        assert run().commits == short.commits
        pdecode.generate(reciter, "go C", memory=pdecode.DraftMemory(), **options)  # which waits for them
        assert run().commits == first.commits and file.read_bytes() == whole


def test_what_cannot_be_primed_is_refused(lm, diffusion_lm):
    with pytest.raises(pdecode.SettingError, match="tokens"):
        pdecode.prime(lm, 0)
    with pytest.raises(pdecode.SettingError, match="causal"):
        pdecode.prime(diffusion_lm)


@pytest.mark.full
@pytest.mark.skipif(not native.available(), reason=native.status().detail)
def test_the_automatic_head_is_exact_and_follows_the_weights(lm, cache, monkeypatch):
    monkeypatch.setattr(automatic, "_SMALLEST_HEAD", 0)
    monkeypatch.setenv("PDECODE_PRIME", "off")
    lm, prompt, options = tiny.on_device(lm, ridge=4.0), [5, 9, 4], {"max_new_tokens": 12, "stop_tokens": [], "seed": 1}
    early = pdecode.generate(lm, prompt, **options)
    assert early.tokens == oracle.greedy(prompt, 12) and early.stats.head_fallback_rate is None
    pdecode.generate(lm, prompt, **options | {"max_new_tokens": SHORT_CALL + 1})
    for penalty in (1.0, 1.5):
        result = pdecode.generate(lm, prompt, sampling=pdecode.Sampling(repetition_penalty=penalty), **options)
        assert result.tokens == oracle.greedy(prompt, 12, penalty) and result.stats.head_fallback_rate == 0
    for sampling in (pdecode.Sampling(2.0), pdecode.Sampling(2.0, top_k=5, top_p=0.9, presence_penalty=0.5)):
        ours, plain = (
            pdecode.generate(lm, prompt, method=m, sampling=sampling, **options)
            for m in (None, pdecode.Autoregressive())
        )
        assert ours.tokens == plain.tokens and ours.stats.head_fallback_rate == 0
    for needs_all in ({"sampling": pdecode.Sampling(2.0, top_p=0.9)}, {"logprobs": True}):
        ours, plain = (
            pdecode.generate(lm, prompt, method=m, **needs_all, **options) for m in (None, pdecode.Autoregressive())
        )
        assert ours.tokens == plain.tokens and ours.stats.head_fallback_rate is None
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    head = lm.model.head
    other = lm.replace(model=lm.model.replace(head=head.replace(weight=-head.weight)))
    assert pdecode.generate(other, prompt, **options).tokens[0] == oracle.logits(prompt)[-1].argmin()


def test_a_terminal_is_shown_that_it_compiles_and_only_then(lm, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        progress, "Console", lambda **_: Console(file=screen, force_terminal=True, width=80, _environ={})
    )
    jax.clear_caches()
    for compiles in (True, False):
        pieces = pdecode.stream(lm, [5, 6], method=pdecode.Autoregressive(), max_new_tokens=12, stop_tokens=[])
        next(pieces)
        assert ("Compiling" in screen.getvalue()) == compiles
        screen.seek(0), screen.truncate()
        with timed() as lap:
            assert list(pieces)[-1].result.tokens == oracle.greedy([5, 6], 12)
        assert not screen.getvalue() and not lap.compiling


@pytest.mark.full
@pytest.mark.parametrize("seconds, used", [(0.5, True), (0.95, False)])
def test_an_accelerator_takes_the_head_where_it_is_timed_faster(lm, cache, monkeypatch, seconds, used):
    def timed_so(*arguments):
        return dict.fromkeys(seconds_by_head(*arguments), 1.0) | {"certified": seconds}

    monkeypatch.setattr(automatic, "_SMALLEST_HEAD", 0)
    monkeypatch.setattr(automatic, "seconds_by_head", timed_so)
    monkeypatch.setattr(tuning, "_known", {})
    monkeypatch.setenv("PDECODE_PRIME", "off")
    lm = tiny.on_device(lm.replace(model=lm.model.replace(kernels="xla")), present=True, wide=True, ridge=300.0)
    monkeypatch.setattr(passes, "seconds_by_width", lambda _: None)
    result = pdecode.generate(
        lm, [5, 9, 4], max_new_tokens=SHORT_CALL + 1, stop_tokens=[], memory=pdecode.DraftMemory()
    )
    assert result.tokens == oracle.greedy([5, 9, 4], SHORT_CALL + 1)
    assert (result.stats.head_fallback_rate is not None) == used
