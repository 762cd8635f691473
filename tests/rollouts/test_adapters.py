"""An adapter for each request: against the base model with that adapter merged by NumPy."""

import json

import jax
import numpy as np
import pytest
import tiny
from compiles import lowered
from engines import FREE, METHOD, ROWS, paused, solo
from loras import merged, with_a_lora
from marks import slow

import pdecode
from pdecode import CheckpointError, Engine, SettingError

PROMPT = tiny.words(0, 40)
OPTIONS = {"max_new_tokens": 12, "logprobs": True, **FREE}
SETTINGS = [{"rank": 8}, {"rank": 3, "alpha": 6}, {"targets": ["query"]}, {"rank": 16, "targets": ["down", "output"]}]


@pytest.fixture(scope="module")
def adapted(lm):
    return {f"a{seed}": with_a_lora(lm, seed, **SETTINGS[seed % 4]) for seed in range(8)}


def check(result, reference, prompt=PROMPT):
    """Its log-probabilities are the reference's, whichever way a near tie may have gone."""
    text = np.pad(prompt + result.tokens, (0, 64 - len(prompt) - len(result.tokens)))
    expected = pdecode.score(reference, [text], [64])[0, len(prompt) :][: len(result.tokens)]
    np.testing.assert_allclose(result.logprobs, expected, atol=2e-3)


def test_each_row_of_a_batch_of_eight_equals_its_solo_run(lm, adapted):
    with Engine(lm, 9, method=METHOD) as engine:
        for name, own in adapted.items():
            engine.add_adapter(name, own.model.arrays("lora"))
        with paused(engine):
            requests = engine.submit_many([PROMPT] * 9, seeds=[0] * 9, adapter=[*adapted, None], **OPTIONS)
        results = [request.result() for request in requests]
        assert engine.metrics()["passes"] < 3 * 12 and len({tuple(result.tokens) for result in results}) == 9
    for result, reference in zip(results, [*(merged(lm, own) for own in adapted.values()), lm]):
        check(result, reference)
        assert result.tokens == solo(reference, PROMPT, seed=0, **OPTIONS).tokens
    assert results[0].logprobs == pytest.approx(solo(adapted["a0"], PROMPT, seed=0, **OPTIONS).logprobs, abs=1e-4)


def test_adapters_take_turns_in_the_slots_and_come_and_go_with_no_compile(lm, adapted):
    with Engine(lm, ROWS, method=METHOD, max_loras=2) as engine:
        engine.warm_up(context=2)
        with lowered() as programs:
            for name, own in adapted.items():
                engine.add_adapter(name, own)
            with paused(engine):
                requests = engine.submit_many([PROMPT] * 16, adapter=[*adapted] * 2, **OPTIONS)
                engine.remove_adapter("a7")
            results = [request.result() for request in requests]
            engine.sleep()
            engine.wake()
            results.append(engine.submit(PROMPT, adapter="a6", **OPTIONS).result())
        assert not programs and engine.adapters == [*adapted][:7]
        with pytest.raises(SettingError, match="no adapter 'a7'"):
            engine.submit(PROMPT, adapter="a7")
    for result, name in zip(results, [*adapted, *adapted, "a6"]):
        check(result, merged(lm, adapted[name]))


def test_the_prefix_cache_tells_adapters_and_their_versions_apart(lm, adapted):
    with Engine(lm, ROWS, method=METHOD, max_loras=2) as engine:

        def cached(name, reference):
            check(result := engine.submit(PROMPT, adapter=name, **OPTIONS).result(), reference)
            return result.stats.cached_tokens

        engine.add_adapter("x", adapted["a0"])
        assert [cached(*case) for case in [(None, lm), ("x", adapted["a0"])] * 2] == [0, 0, 39, 39]
        engine.add_adapter("x", adapted["a4"])
        assert cached("x", adapted["a4"]) == 0
        closing = {"constraint": pdecode.Regex("[a-z]{3,}!{4}"), "close_in_time": True, "logprobs": True}
        closed = engine.submit(PROMPT, adapter="x", max_new_tokens=8, **closing).result()
        assert closed.closing_text
        check(closed, adapted["a4"])


@pytest.mark.full
def test_room_is_made_for_the_first_adapter_and_a_higher_rank_while_requests_run(lm):
    long = {"max_new_tokens": 900, "seed": 0, **FREE}
    with Engine(lm, ROWS, method=METHOD) as engine:
        next((running := engine.submit(PROMPT, **long)).stream())
        for rank in (4, 24):
            engine.add_adapter("x", own := with_a_lora(lm, rank, rank))
            check(engine.submit(PROMPT, adapter="x", **OPTIONS).result(), merged(lm, own))
        assert running.result().tokens == solo(lm, PROMPT, **long).tokens


@pytest.mark.parametrize(
    "case",
    [
        ("llama", {"kernels": "xla"}),
        *slow(("llama", {"mesh": "data=2,model=2"}), ("llama", {"mesh": "tree=2"}), ("gpt2", {}), ("qwen3_5", {})),
    ],
    ids=str,
)
def test_other_families_back_ends_and_meshes(tmp_path, case):
    lm = pdecode.load(tiny.write(tmp_path, case[0]), **case[1])
    adapted = {f"a{seed}": with_a_lora(lm, seed, 2 + seed) for seed in range(3)}
    rows = [{"prompt": PROMPT[at:], "adapter": name} for at, name in enumerate([*adapted, None])]
    pdecode.run_batch(lm, rows, tmp_path / "out.jsonl", adapters=adapted, method=METHOD, ordered=True, **OPTIONS)
    for row, record in zip(rows, pdecode.read_records(tmp_path / "out.jsonl"), strict=True):
        result = pdecode.Result(
            **{x: record[x] for x in ("text", "tokens", "logprobs", "seed", "stats", "finish_reason")}
        )
        check(result, merged(lm, adapted[row["adapter"]]) if row["adapter"] else lm, row["prompt"])


def test_a_job_belongs_to_its_adapters_and_without_any_the_column_is_data(lm, adapted, tmp_path):
    pdecode.save(adapted["a1"], tmp_path / "peft", to="peft")
    rows, options = (
        [{"prompt": PROMPT, "adapter": x} for x in (7, "", "8", "typo")],
        {"method": METHOD, "ordered": True},
    )
    options |= {"max_new_tokens": 12, "batch_size": 1}
    adapters = {"7": tmp_path / "peft", "8": adapted["a0"]}
    pdecode.run_batch(lm, rows, tmp_path / "out.jsonl", adapters=adapters, limit=1, **options)
    with pytest.raises(pdecode.DataError, match="another set of adapters"):
        pdecode.run_batch(lm, rows, tmp_path / "out.jsonl", adapters=adapters | {"8": adapted["a2"]}, **options)
    assert pdecode.run_batch(lm, rows, tmp_path / "out.jsonl", adapters=adapters, **options).resumed == 1
    *records, failed = pdecode.read_records(tmp_path / "out.jsonl")
    expected = [solo(x, PROMPT, max_new_tokens=12).tokens for x in (merged(lm, adapted["a1"]), lm, adapted["a0"])]
    assert [record["tokens"] for record in records] == expected and "no adapter 'typo'" in failed["error"]
    assert not pdecode.run_batch(lm, rows, tmp_path / "plain.jsonl", **options).failed

    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    line = {"method": "POST", "url": "/v1/completions"}
    lines = [line | {"custom_id": name, "body": body | {"model": name}} for name in ("7", lm.name, "8", "typo")]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    pdecode.run_batch(lm, source, tmp_path / "openai.jsonl", adapters=adapters, file_format="openai", **options)
    *records, failed = pdecode.read_records(tmp_path / "openai.jsonl")
    assert [record["response"]["body"]["choices"][0]["token_ids"] for record in records] == expected
    assert "typo" in failed["error"]["message"]


def test_what_cannot_be_an_adapter_is_refused(lm, adapted, diffusion_lm):
    arrays, name = adapted["a2"].model.arrays("lora"), "layers.0.query.lora.up"
    with Engine(lm, ROWS, max_lora_rank=4) as engine:
        for source, cause in (
            ({}, "PEFT folder"),
            (lm, "PEFT folder"),
            (adapted["a0"], "rank 8"),
            (arrays | {name: np.ones((5, 4))}, "shapes"),
            (arrays | {name: np.full((64, 4), np.nan)}, "NaN"),
            (arrays | {name: "text"}, "arrays of numbers"),
            ({name: arrays[name]}, "needs both"),
            (adapted["a2"].model.arrays(), "no LoRA's array"),
            ("/no/such/folder", "does not exist"),
        ):
            with pytest.raises((SettingError, CheckpointError), match=cause):
                engine.add_adapter("x", source)
        for refused in (lambda: engine.remove_adapter("x"), lambda: pdecode.generate(lm, "a", adapter="x")):
            with pytest.raises(SettingError, match="no adapter 'x'"):
                refused()
        with pytest.raises(SettingError, match="LoRA of its own"):
            engine.update_weights(adapted["a0"].model)
    for model, cause in ((adapted["a0"], "LoRA of its own"), (diffusion_lm, "causal")):
        with pytest.raises(SettingError, match=cause):
            Engine(model, max_loras=1)


@pytest.mark.filterwarnings("ignore:The context")
@pytest.mark.parametrize(
    "family, targets, expected",
    [
        ("llama", ["q_proj", "mlp.down_proj", "key"], "down key query"),
        ("llama", "all-linear", "down gate key output query up value"),
        ("phi3", ["gate_up_proj"], "gate up"),
        ("gpt2", ["c_proj"], "down output"),
        ("qwen3_5", ["in_proj_qkv"], "key query value"),
    ],
)
def test_targets_may_be_hugging_faces_modules(tmp_path, family, targets, expected):
    model = pdecode.add_lora(pdecode.load(tiny.write(tmp_path, family, tokenizer=False)), 2, targets=targets)
    assert sorted(name.split(".")[2] for name in model.arrays("lora.up") if "layers.0." in name) == expected.split()


def test_alpha_scales_the_addition_has_no_gradient_and_is_stored(lm, tmp_path):
    own, text = with_a_lora(lm, 0, 4, alpha=12), ([PROMPT], [40])
    tripled = {name: 3 * x for name, x in own.model.arrays("lora.up").items()}
    expected = pdecode.score(merged(lm, with_a_lora(lm, 0, 4).with_weights(tripled)), *text)
    pdecode.save(own, tmp_path / "saved")
    for model in (own, pdecode.load(tmp_path / "saved")):
        np.testing.assert_allclose(pdecode.score(model, *text), expected, atol=2e-3)
    gradient = jax.grad(lambda x: pdecode.score(own.model.with_arrays(x), *text).sum())(own.model.arrays("0.up.lora"))
    assert {name.rpartition(".")[2]: bool(x.any()) for name, x in gradient.items()} == {
        "down": True,
        "up": True,
        "scaling": False,
    }
