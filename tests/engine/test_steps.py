"""What a step holds, and when it is dispatched. The core is driven by hand, so nothing here depends on timing."""

import functools
import re
import threading

import jax
import numpy as np
import oracle
import pytest
import tiny
from compiles import lowered
from marks import long, slow
from tiny import words

import pdecode
from pdecode import Regex, Sampling
from pdecode.decoding.methods.choice import choose_method
from pdecode.engine import programs
from pdecode.engine.core import Core
from pdecode.engine.masks.host import HostMasks
from pdecode.engine.runner import Runner
from pdecode.engine.step import Step
from pdecode.engine.tickets import Ticket

PLAIN, METHOD, FREE = pdecode.Autoregressive(), pdecode.Recycling(4), {"stop_tokens": [], "seed": 0}


class Driven:
    def __init__(self, lm, rows=4, method=PLAIN, **settings):
        self.core = Core(lm, pdecode.Options(method=method), rows, open_ended=True, **settings)

    def submit(self, prompt, **options):
        """Returns the list of its events."""
        events, options = [], pdecode.Options(**FREE | options)
        self.core.start(self.core.accept(prompt, options), Ticket(events.append, streams=True))
        return events

    def step(self):
        """Returns the step that it has dispatched."""
        self.core.step()
        return self.core._in_flight[0] if self.core.busy else None

    def drain(self):
        while self.core.busy:
            self.core.step()


def tokens_of(events):
    return [token for event in events if isinstance(event, pdecode.Piece) for token in event.tokens]


def recording(monkeypatch, *names):
    calls = []
    for owner, name in names:
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, name=name, usual=usual: (calls.append(name), usual(*x))[1])
    return calls


def test_running_requests_get_a_token_in_each_pass_of_a_long_prompt(long_folder, monkeypatch):
    engine = Driven(lm := pdecode.load(long_folder))
    running = [
        engine.submit([5], max_new_tokens=400),
        engine.submit([6], max_new_tokens=400, constraint=Regex("[a-z]+")),
    ]
    while not all(running):
        engine.step()
    passes = recording(monkeypatch, *((programs, x) for x in ("run", "run_pass", "prefill", "run_pass_beside_prefill")))
    long_one, counts = engine.submit(words(0, 4000), max_new_tokens=1), []
    while engine.step().plan.budget:
        counts.append([len(tokens_of(events)) for events in running])
    assert (np.diff(counts, axis=0) == 1).all() and passes[:-1] == ["run_pass_beside_prefill"] * (4000 // 32)
    assert long_one[-1].tokens == pdecode.generate(lm, words(0, 4000), method=PLAIN, max_new_tokens=1).tokens
    assert tokens_of(running[0]) == oracle.greedy([5], len(tokens_of(running[0])))


def test_after_a_first_request_no_length_and_no_load_compiles_or_empties_the_cache(long_folder):
    engine = Driven(pdecode.load(long_folder))
    engine.submit(words(0, 70), max_new_tokens=2)
    engine.drain()
    with lowered() as compiled:
        for lengths in ([16], [300, 5, 1100], [1900, 2, 3, 4, 5]):
            answers = [engine.submit(words(n, n), max_new_tokens=9, sampling=Sampling(1.0, 5)) for n in lengths]
            engine.drain()
        again = engine.submit(words(0, 70), max_new_tokens=2)
        longest = engine.submit(words(0, 8190), max_new_tokens=9)
        engine.drain()
    assert compiled == [] and again[-1].stats.cached_tokens == 69
    assert [len(events[-1].tokens) for events in (*answers, longest)] == [9] * 5 + [2]


@pytest.mark.parametrize(
    "options", [{}, {"stop": "never"}, {"constraint": pdecode.Grammar("start: /[a-z]+/")}], ids=str
)
def test_the_model_is_dispatched_before_the_last_step_is_read(lm, monkeypatch, options):
    engine = Driven(lm, method=METHOD)
    requests = engine.submit([5], max_new_tokens=300), engine.submit([6], max_new_tokens=300, **options)
    while not all(requests):
        engine.step()
    watched = (
        (Runner, "run"),
        (Runner, "run_pass"),
        (Step, "wait"),
        (HostMasks, "_constrain_tree"),
        (Runner, "close_pass"),
    )
    calls = recording(monkeypatch, *watched)
    engine.step()
    assert calls == (
        ["run_pass", "wait", "_constrain_tree", "close_pass"] if "constraint" in options else ["run", "wait"]
    )


@pytest.mark.full
def test_tables_are_built_in_the_background_and_then_take_over_from_the_host(lm, monkeypatch):
    engine, built, tabulated = Driven(lm), threading.Event(), Regex._tabulated
    options = {
        "constraint": Regex("([a-z] and so on )*"),
        "max_new_tokens": 150,
        "stop_tokens": None,
        "min_new_tokens": 150,
    }
    monkeypatch.setattr(Regex, "_tabulated", lambda *x: (built.wait(60), tabulated(*x))[1])
    calls = recording(monkeypatch, (HostMasks, "dispatch"))
    free, held = engine.submit([5], max_new_tokens=150), engine.submit([6], **options)
    for _ in range(9):
        engine.step()
    assert len(tokens_of(free)) == len(tokens_of(held)) == len(calls) == 8
    built.set()
    engine.core._structured._builder._last.result()
    engine.drain()
    assert len(calls) == 8 and free[-1].tokens == oracle.greedy([5], 150)
    assert held[-1].tokens == list(pdecode.stream(lm, [6], method=PLAIN, **options))[-1].result.tokens


def test_only_changes_are_sent(lm, monkeypatch):
    engine, sent, write = Driven(lm), [], programs.write
    monkeypatch.setattr(programs, "write", lambda *x: (sent.append((x[1][0] >= 0).sum()), write(*x))[1])
    engine.submit(words(0, 100), max_new_tokens=220)
    engine.drain()
    assert sum(sent) == 100 + 2 + 320 // 32  # its prompt, its cached length, its adapter and its pages


def test_speculation_follows_the_load_and_a_named_method_keeps_its_width(lm, monkeypatch):
    lm = tiny.on_device(lm, ridge=8.0)
    lone, pair = (choose_method(lm.model, rows).width for rows in (1, 2))  # which calls of so many rows get
    assert lone > pair > 1
    for method, widths in ((None, [lone, pair, 1]), (METHOD, [4, 4, 4])):
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "warm_up", lambda _: None)
            engine, found, batches = Driven(lm, 16, method), [], []
            patch.setattr(Runner, "run", lambda *_: None)
            for count in (1, 2, 13):
                for row in range(count):
                    engine.submit([5 + row], max_new_tokens=99)
                while (step := engine.step()).plan.budget:
                    assert step.decoder.method == (method or PLAIN)
                found.append(step.decoder.method.pass_width)
                batches.append(step.rows)
        assert (found, batches) == (widths, [1, 4, 16])


def come_and_go(lm, method, rows=4, **options):
    """Prompts arrive while others decode, and the load rises and falls. Each must get the tokens of a plain call."""
    engine, cases, requests = Driven(lm, rows, method), [], []
    for index, (length, limit) in enumerate([(3, 40), (50, 9), (7, 20), (70, 5), (2, 12)]):
        prompt = words(0, 40 * (index == 3)) + words(index // 3, length)
        cases.append((prompt, {"max_new_tokens": limit, "sampling": Sampling(index % 2), "logprobs": True, **options}))
        requests.append(engine.submit(prompt, **cases[-1][1]))
        engine.step(), engine.step()
    engine.drain()
    for (prompt, own), events in zip(cases, requests):
        tokens, text = events[-1].tokens, np.zeros((1, 160), np.int32)
        text[0, : len(prompt) + len(tokens)] = prompt + tokens
        scores = pdecode.score(lm, text, [len(prompt) + len(tokens)])[0, len(prompt) :]  # which has no cache at all
        np.testing.assert_allclose(events[-1].logprobs, scores[: len(tokens)], atol=2e-3)
        assert len(tokens) == own["max_new_tokens"] and tokens_of(events) == tokens
    return engine


@pytest.mark.parametrize(
    "case",
    [
        ("llama", "xla", None),
        *slow(("qwen3_5", "auto", None), ("gemma4", "xla", "data=2,model=2")),
        *long(("qwen3_5_moe", "xla", None), ("lfm2", "auto", "data=2"), ("gpt_oss", "auto", "model=2")),
        *long(("mistral", "tpu-interpret", None), ("llama", "gpu-interpret", None), ("llama", "auto", "tree=2")),
    ],
    ids=str,
)
def test_trees_and_chunks_in_one_pass_give_the_whole_texts_probabilities(tmp_path, case):
    family, kernels, mesh = case
    come_and_go(pdecode.load(tiny.write(tmp_path, family), kernels=kernels, mesh=mesh), pdecode.Jacobi(2))


@pytest.mark.full
def test_a_draft_model_keeps_up_while_its_width_changes(lm, tmp_path, monkeypatch):
    drafted = tiny.on_device(
        pdecode.load(lm.name, draft=str(tiny.write(tmp_path, "llama", num_hidden_layers=1))), ridge=40.0
    )
    monkeypatch.setattr(type(drafted.model), "draft_cost", 0.05)  # so that the automatic choice takes it
    engine = come_and_go(drafted, None)
    decoders = engine.core.runner.decoders
    assert decoders.widest.method.uses_draft and decoders.beside_prefill.method.width == 1


@pytest.mark.long
def test_verified_blocks_share_a_pass_with_prompts(block_lm):
    come_and_go(block_lm, pdecode.SetBlock(branches=1))


@pytest.mark.full
def test_a_call_on_an_accelerator_decodes_beside_its_prompts(lm, monkeypatch):
    passes = recording(monkeypatch, (programs, "prefill"), (programs, "run_pass_beside_prefill"))
    prompts, limits = [words(row, 9 + 30 * row) for row in range(5)], [30, 3, 9, 4, 5]
    options = {"method": METHOD, "batch_size": 2, "max_new_tokens": limits, **FREE}
    results = pdecode.generate_batch(tiny.on_device(lm, wide=True), prompts, **options)
    assert [x.tokens for x in results] == list(map(oracle.greedy, prompts, limits)) and "prefill" not in passes


def test_longer_lists_of_stop_tokens_and_biases_leave_the_cache_and_the_running_rows(lm):
    engine, expected = Driven(lm), oracle.greedy(words(0, 70), 200)
    running = engine.submit(words(0, 70), max_new_tokens=200)
    while not running:
        engine.step()
    stopped = engine.submit(words(0, 70), stop_tokens=[*sorted({*range(4, 99)} - {*expected[:6]})[:11], expected[5]])
    engine.drain()
    assert running[-1].tokens == expected and stopped[-1].tokens == expected[: expected.index(expected[5]) + 1]
    assert stopped[-1].stats.cached_tokens == 69


@pytest.mark.full
def test_nothing_as_long_as_the_vocabulary_is_kept_for_a_row_or_crosses_between_devices(tmp_path, monkeypatch):
    vocab, compiled = 4 * 97, {}
    engine = Driven(pdecode.load(tiny.write(tmp_path, "llama", vocab_size=vocab), mesh="model=4"), 2, METHOD)

    def compiling(name, usual, *arguments):
        compiled[name] = compiled.get(name) or usual.lower(*arguments).compile().as_text()
        return usual(*arguments)

    for name in ("run", "enter", "run_pass_beside_prefill", "close_pass"):
        monkeypatch.setattr(programs, name, functools.partial(compiling, name, getattr(programs, name)))
    engine.submit([5], max_new_tokens=1)
    engine.step()
    assert not [x.shape for x in jax.tree.leaves(engine.core.runner.state) if vocab in x.shape]
    exchanges = re.findall(r"= (.*?) (?:all-\w+|collective-permute)\(", " ".join(compiled.values()))
    assert len(compiled) == 4 and exchanges and not re.search(rf"[\[,]({vocab}|{vocab // 4})[,\]]", " ".join(exchanges))
