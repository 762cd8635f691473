"""One request cannot fail or change another. The oracle is each request's solo run."""

import dataclasses
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import tiny
from engines import ENDLESS, paused, solo
from marks import long, slow

import pdecode
from pdecode import Engine, PdecodeError, Regex, Sampling, generate
from pdecode.engine.masks import throttle
from pdecode.grammar import Guide

METHOD, PLAIN, ROWS, NAN = pdecode.Recycling(4), pdecode.Autoregressive(), 4, 300
DIGITS = Regex(r"\d{2,5}-[a-c]{3}")
SKELETON = pdecode.Skeleton("always", 2, 3, outline_prompt="List: {question}", point_prompt="{question} {number}")


def with_a_nan_token(lm):
    return lm.with_weights({"embedding.weight": lm.model.embedding.weight.at[NAN].set(np.nan)})


class Treacherous(Regex):
    """It passes the checks at `submit`. Then one of the things that the engine does with it raises."""

    def __init__(self, part, after):
        super().__init__("[a-z]{40}")
        self._part, self._after = part, after

    def guide(self, *arguments):
        guide = super().guide(*arguments)
        owner = guide if hasattr(Guide, self._part) else guide.cursor
        usual = getattr(owner, self._part)
        setattr(owner, self._part, lambda *x: usual(*x) if len(guide.cursor.tokens) < self._after else 1 / 0)
        return guide

    def tables(self, wanted):
        return 1 / 0 if self._after == 8 else "It has none."


def sound_request(rng):
    """A prompt, its options in plain Python, and the same options as a data frame might hand them over."""
    text = rng.choice(["Tides", "<|im_end|> spelt", "écume 潮", "the true in 10 " * rng.randint(1, 4)])
    prompt = rng.choice([text, [{"role": "user", "content": text}], tiny.words(rng.randrange(4), rng.randint(1, 40))])
    options = {"seed": rng.randrange(2**40), "max_new_tokens": rng.randint(1, 12), "banned": [NAN]}
    options |= rng.choice(
        [
            {},
            {"stop": ["e", "\n"]},
            {"banned": [NAN, "a", "th"]},
            {"top_logprobs": 2},
            {"constraint": DIGITS},
            {"constraint": DIGITS, "close_in_time": True, "max_new_tokens": 7},
            {"stop_tokens": [5, 6], "min_new_tokens": 1},
        ]
    )
    numbers = {"temperature": rng.choice([0.0, 0.5, 1.0]), "top_k": rng.choice([0, 5])}
    from_a_frame = {name: np.array(x)[()] if name not in ("constraint", "banned") else x for name, x in options.items()}
    from_a_frame["sampling"] = Sampling(jnp.float32(numbers["temperature"]), np.int64(numbers["top_k"]))
    options["sampling"] = Sampling(**numbers)
    return prompt, options, rng.choice([options, from_a_frame])


ODD = [  # each is refused or fails
    lambda: ("", {}),
    lambda: (None, {}),
    lambda: ([5, 9999], {}),
    lambda: ("\ud800", {}),
    lambda: ("a" * 2000, {}),
    lambda: ("<|im_start|>u\nHi<|im_end|><|im_start|>a\n", {}),
    lambda: ([{"role": "user", "content": object()}], {}),
    lambda: ([*tiny.words(0, 9), NAN, 7], {}),
    lambda: ([*tiny.words(1, 30), NAN], {"prompt_logprobs": True}),
    lambda: ("a", {"sampling": Sampling(logit_bias={NAN: 99.0}), "stop_tokens": []}),
    lambda: ("a", {"sampling": Sampling(temperature=[0.5])}),
    lambda: ("a", {"sampling": Sampling(top_p=[0.5, 0.9])}),
    lambda: ("a", {"sampling": Sampling(min_p=np.array([[0.1]]))}),
    lambda: ("a", {"max_new_tokens": np.float64(2.5)}),
    lambda: ("a", {"max_new_tokens": np.array([3, 4])}),
    lambda: ("a", {"top_logprobs": np.int64(21)}),
    lambda: ("a", {"seed": np.int64(-1)}),
    lambda: ("a", {"stop_tokens": [[1]]}),
    lambda: ("a", {"template_args": {"chat_template": "{{ 1 / 0 }}"}}),
    lambda: ("a", {"skeleton": pdecode.Skeleton(lambda _: 1 / 0)}),
    lambda: ("a", {"constraint": Regex("ab"), "banned": ["ab"]}),
    *(
        lambda part=part, after=after: ("a", {"constraint": Treacherous(part, after), "max_new_tokens": 9})
        for part, after in [("mask", 0), ("mask", 3), ("follow", 2), ("push", 4), ("back_to", 5), ("follow", 8)]
    ),
]


def essence(result):
    return result.stats.prompt_tokens, result.tokens, result.text, result.finish_reason, result.valid


@pytest.mark.parametrize("count", [*slow(200), *long(5000)])
def test_sound_requests_among_odd_ones_from_several_threads(folder, count):
    lm, cache, done = with_a_nan_token(pdecode.load(folder)), pdecode.PromptCache(), threading.Event()

    def meddle():
        """The user's own calls leave their settings in the tokenizer."""
        while not done.wait(0.001):
            lm.tokenizer("<|im_end|> a b", split_special_tokens=True, truncation=True, max_length=2)

    def client(number):
        rng = random.Random(number)
        if number % 3 == 0:
            prompt, options = ODD[number // 3 % len(ODD)]()
            with pytest.raises(PdecodeError):
                engine.submit(prompt, **options).result(300)
            return None
        prompt, plain, given = sound_request(rng)
        if number % 25 == 1:
            prompt, plain = "food", {"skeleton": SKELETON, "seed": number, "banned": [NAN], "max_new_tokens": 90}
            given = plain
        request = engine.submit(prompt, cache=rng.choice([None, None, cache]), **given)
        if number % 11 == 0:
            engine.submit(prompt, **given).cancel()
        return prompt, plain, list(request.stream())[-1].result if number % 7 == 0 else request.result(300)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with Engine(lm, np.int64(ROWS), method=METHOD) as engine, ThreadPoolExecutor(9) as threads:
            meddling = threads.submit(meddle)
            try:
                answered = list(filter(None, threads.map(client, range(count))))
            finally:
                done.set()
            meddling.result()
    finally:
        sys.setswitchinterval(interval)
    assert len(answered) == count * 2 // 3
    for prompt, options, result in answered:
        assert essence(result) == essence(generate(lm, prompt, method=PLAIN, **options)), (prompt, options)


ODD_ROWS = [
    {"prompt": None},
    {"prompt": [5, NAN, 6]},
    {"prompt": {"a": 1}},
    {"prompt": "<|im_start|>u\nHi<|im_end|>"},
    {"messages": [[]]},
    *({"prompt": "a", name: value} for name in Sampling.numbers for value in ([0.5], {"a": 1}, "NaN", "hot", True)),
    *({"prompt": "a", name: [[1]]} for name in "seed n max_tokens stop stop_tokens raw system logprobs tools".split()),
    *({"prompt": "a", name: {"a": [1]}} for name in "logit_bias banned schema top_logprobs tool_choice".split()),
    {"prompt": "a", "n": 10**9},
    {"prompt": "a", "regex": "("},
    {"prompt": "a", "schema": {"name": "string"}},
    {"prompt": "a", "template_args": {"documents": ["lost"]}},
]


def test_sound_rows_among_odd_ones_in_one_run_of_a_job(folder, tmp_path):
    lm, rng = with_a_nan_token(pdecode.load(folder)), random.Random(0)
    sound = pandas.DataFrame({"prompt": list("abcdefgh") * 4, "seed": range(32), "max_tokens": [3, 5] * 16})
    rows = [{**row, "temperature": np.float32(0.5), "seed": np.int64(row["seed"])} for row in sound.to_dict("records")]
    rows = rng.sample(rows + ODD_ROWS, len(rows) + len(ODD_ROWS))
    options = {"method": METHOD, "banned": [NAN], "batch_size": np.int64(ROWS), "max_new_tokens": np.int64(8)}
    summary = pdecode.run_batch(lm, rows, tmp_path / "out.jsonl", ordered=True, **options)
    assert (summary.written, summary.failed) == (len(rows), len(ODD_ROWS))
    for row, record in zip(rows, pdecode.read_records(tmp_path / "out.jsonl"), strict=True):
        if any(row is odd for odd in ODD_ROWS):
            assert record["finish_reason"] == "error" and (
                "NaN" not in row.values() or "not a number" in record["error"]
            )
        else:
            own = {"seed": row["seed"], "max_new_tokens": row["max_tokens"], "sampling": Sampling(0.5), "banned": [NAN]}
            assert record["tokens"] == generate(lm, row["prompt"], method=PLAIN, **own).tokens


def test_numpys_values_are_taken_by_every_entry_point(lm):
    five, frame = np.int64(5), pandas.DataFrame({"limit": [2, 3], "seed": [7, 8]}, index=[1, 0])
    options = {"method": pdecode.Recycling(np.int64(4)), "sampling": Sampling(1.0), "stop_tokens": np.array([], int)}
    results = pdecode.generate_batch(
        lm, ["a", "b"], n=np.int64(1), batch_size=five, max_new_tokens=frame["limit"], seeds=frame["seed"], **options
    )
    assert [(len(result.tokens), result.seed) for result in results] == [(2, 7), (3, 8)]
    assert pdecode.Options(thinking=np.False_).thinking is False and type(options["method"].width) is int
    assert pdecode.decode(lm, [[5]], [1], method=PLAIN, max_new_tokens=five, n=np.int64(1)).tokens.shape == (1, 5)


def test_options_are_a_copy_of_what_was_given():
    arguments = {"documents": [{"text": "a"}]}
    options = pdecode.Options(template_args=arguments)
    arguments["documents"][0]["text"] = "b"
    assert options.template_args == {"documents": [{"text": "a"}]}


@pytest.mark.parametrize("call", [pdecode.generate_batch, lambda lm, rows, n: pdecode.decode(lm, rows, [1], n=n)])
def test_too_many_samples_are_refused(lm, call):
    with pytest.raises(pdecode.SettingError, match="at most 1,000,000"):
        call(lm, [[5]], n=10**9)


def test_so_are_too_many_rows(lm):
    with pytest.raises(pdecode.SettingError, match="from 1 to 65536"):
        Engine(lm, 10**9)


@dataclasses.dataclass(frozen=True)
class Poisoner(pdecode.Drafter):
    """It drafts the token whose embedding is NaN, beside and below the right tokens."""

    text: tuple

    def propose(self, state):
        right = jnp.array(self.text)[state.rows.produced[:, None] + jnp.array([0, 0, 0, 1, 0])]
        return pdecode.Tree(jnp.where(jnp.array([0, 1, 0, 0, 1]), NAN, right), jnp.array([[0, 0, 0, 2, 3]]))


@pytest.mark.parametrize(
    "family, kernels",
    [
        ("llama", "auto"),
        pytest.param("llama", "xla", marks=pytest.mark.full),
        pytest.param("qwen3_5_moe", "xla", marks=pytest.mark.full),
        *(pytest.param(family, "auto", marks=pytest.mark.long) for family in ("qwen3_5", "lfm2", "gpt_oss")),
    ],
)
def test_a_rejected_drafts_nan_spoils_nothing(tmp_path, family, kernels):
    lm = with_a_nan_token(pdecode.load(tiny.write(tmp_path, family), kernels=kernels))
    options = {"banned": [NAN], "max_new_tokens": 9, "stop_tokens": []}
    plain = generate(lm, [5, 6], method=PLAIN, **options)
    drafted = generate(lm, [5, 6], method=Poisoner((*plain.tokens, 0)), **options)
    assert drafted.tokens == plain.tokens and drafted.stats.forward_passes < 6


def test_a_nan_in_a_prompt_does_not_reach_the_prefix_that_others_share(lm):
    prefix, options = tiny.words(0, 20), {"banned": [NAN], "max_new_tokens": 4}
    with Engine(with_a_nan_token(lm), 1, method=PLAIN) as engine:
        with pytest.raises(pdecode.DecodingError, match="not finite"):
            engine.submit([*prefix, NAN, 7], **options).result()
        result = engine.submit([*prefix, 8], **options).result()
    assert result.tokens == generate(lm, [*prefix, 8], method=PLAIN, **options).tokens


@pytest.mark.full
def test_one_prompt_cache_in_an_engine_whose_cache_fills_the_memory(tmp_path):
    lm = pdecode.load(tiny.write(tmp_path, "gemma3", max_position_embeddings=2**17))
    with Engine(lm, 2, cache_tokens=2**14, method=PLAIN) as probe:
        sizer, sizes = probe._core.resources._sizer, probe._core.resources._sizes
    full = tiny.on_device(lm, memory=sum(sizer._footprint(2).parts(*sizes).values()))
    cache, options = pdecode.PromptCache(), {"max_new_tokens": 9, "stop_tokens": []}
    with Engine(full, 2, cache_tokens=2**14, method=PLAIN) as engine:
        requests = [engine.submit(tiny.words(n, 50), cache=cache if n == 1 else None, **options) for n in range(4)]
        with pytest.raises(pdecode.SettingError, match="never fit"):
            engine.submit([5], max_new_tokens=2**14)
        tokens = [request.result().tokens for request in requests]
    alone = [generate(full, tiny.words(n, 50), method=PLAIN, cache=cache, **options) for n in (1, 0, 2, 3)]
    assert sorted(tokens) == sorted(result.tokens for result in alone) and alone[0].stats.cached_tokens == 49


def test_a_request_whose_masks_are_slow_rests_while_others_decode_and_keeps_its_tokens(lm, monkeypatch):
    monkeypatch.setattr(throttle, "SLOW_SECONDS", 0)
    monkeypatch.setattr(throttle, "_REST_PER_SECOND", 1e9)
    options = {"constraint": pdecode.Grammar("start: /[a-z]/ ~ 20"), "sampling": Sampling(1.0), "seed": 1}
    with Engine(lm, ROWS, method=METHOD) as engine:
        with paused(engine):
            slow, other, ended = engine.submit([5], **options), engine.submit([6], **ENDLESS), []
            for request in (slow, other):
                request._log.outcome.add_done_callback(lambda _, own=request: ended.append(own))
        assert slow.result().tokens == solo(lm, [5], **options).tokens and ended[0] is other


def test_the_samples_of_a_constrained_request_compile_it_once(lm, monkeypatch):
    constraint = pdecode.Regex("[a-z]{5}")
    monkeypatch.setattr(constraint, "_new_matcher", compile_it := mock.Mock(wraps=constraint._new_matcher))
    with Engine(lm, ROWS, method=METHOD) as engine:
        assert all(x.result().valid for x in engine.submit_many([[5]], n=ROWS, constraint=constraint))
    tokenizers = [call.args[0] for call in compile_it.call_args_list]
    assert len(tokenizers) == len(set(tokenizers))
