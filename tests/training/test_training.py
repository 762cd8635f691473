import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import pdecode
from pdecode import Training, train
from pdecode.models import Feed, forward
from pdecode.training.data import Example, read_examples
from pdecode.training.objective import Noiser, losses

EXAMPLE = Example([9, 8, 7], [40, 41, 42, 43, 44, 45, 46, 47, 48, tiny.END])
QUICK = {"steps": 6, "rank": 2, "learning_rate": 0.01, "save_every": 2}


@pytest.fixture(scope="module")
def gated(lm, made):
    rows = [{"prompt": row["prompt"]} for row in tiny.alphabet_rows()[:8]]
    return made("gated", lambda path: train(lm, rows, path, answer_tokens=12, **QUICK))


def noised(seed, **settings):
    settings = Training(block_size=4, block_sizes=(4, 4), **settings)
    return Noiser([EXAMPLE], settings, [tiny.END]).batch([EXAMPLE], np.random.default_rng(seed))


@jax.jit
def logits_of(model, feed):
    return model.logits(forward(model, None, feed)[0])[0]


@pytest.mark.parametrize("kind", ["full", "gated"])
def test_a_blocks_logits_are_the_same_in_training_and_in_decoding(block_lm, folder, gated, kind):
    model = block_lm.model if kind == "full" else pdecode.load(folder, adapter=gated).model
    text, checked = EXAMPLE.prompt + EXAMPLE.answer, 0
    for seed in range(4):
        batch = noised(seed)
        trained = logits_of(model, batch.feed())
        for at in (np.flatnonzero(batch.blocks[0] == number) for number in range(1, batch.blocks.max() + 1)):
            if len(at) == 4 and (start := batch.starts[0, at[0]]) > 3:
                # Decoding: the prompt is cached, the text after it is fed as the finished block, then the slots.
                cached = max(start - 4, 3)
                method = pdecode.SetBlock(4, verify=False)
                begun = pdecode.init(model, [text], [cached], method=method, max_new_tokens=16, stop_tokens=[])
                rows = begun.state.rows.replace(
                    text=jnp.pad(jnp.array([text]), [(0, 0), (0, 115)]), lengths=jnp.array([start])
                )
                block = begun.state.scratch._replace(tokens=batch.tokens[:, at], masked=batch.masked[:, at])
                state = begun.state.replace(rows=rows, scratch=block)
                for _ in range(2):  # a block's first pass, then a later one
                    state, decoded = jax.jit(type(begun.method).predict)(begun.method, model, state)
                    np.testing.assert_allclose(decoded[0], trained[at], atol=2e-4)
                checked += 1
    assert checked >= 4


def test_no_clean_token_leaks_into_its_block(block_lm):
    batch = noised(0, all_masked=1.0)
    before = logits_of(block_lm.model, batch.feed())
    for position in range(3, 13):
        tokens = batch.tokens.copy()
        tokens[0, position] += 1
        changed = np.abs(logits_of(block_lm.model, batch._replace(tokens=tokens).feed()) - before).max(1) > 0
        slots = batch.blocks[0] > 0
        assert (changed[slots] == (batch.starts[0, slots] > position)).all()


def test_labels_are_shifted_on_the_clean_half_only(block_lm):
    text = np.array(EXAMPLE.prompt + EXAMPLE.answer + [tiny.END] * 3)
    for seed in range(10):
        batch = jax.tree.map(lambda x: x[0], noised(seed))
        positions, (clean, masked) = batch.positions[batch.scored], (batch.weights > 0).T
        assert (
            positions[clean].tolist() == list(range(2, 12))
            and (batch.labels[clean] == text[positions[clean] + 1]).all()
        )
        assert (batch.labels[masked] == text[positions[masked]]).all() and masked.sum() == batch.masked.sum()
    nothing = noised(0)._replace(weights=noised(0).weights * [1, 0], masked=np.zeros_like(noised(0).masked))
    assert jax.jit(losses)(block_lm.model, nothing)[1] == 0


def test_a_gated_adapter_leaves_the_causal_model_untouched(lm, gated):
    adapted = pdecode.load(gated)
    assert adapted.model.gated and np.abs(np.float32(adapted.model.layers[0].up.lora.up)).max() > 0
    feed = Feed.chain(jnp.array([tiny.PROBE]), jnp.zeros(1, jnp.int32))
    flagged = feed._replace(slots=jnp.arange(40)[None] >= 30, masked=jnp.zeros((1, 40), bool))
    base = logits_of(lm.model, feed)
    np.testing.assert_array_equal(logits_of(adapted.model, feed), base)
    np.testing.assert_array_equal(logits_of(adapted.model, flagged)[:30], base[:30])
    assert np.abs(logits_of(adapted.model, flagged)[30:] - base[30:]).max() > 0.01
    assert (
        pdecode.generate(adapted, "a", max_new_tokens=20).tokens == pdecode.generate(lm, "a", max_new_tokens=20).tokens
    )
    with pytest.raises(pdecode.CheckpointError, match="cannot be merged"):
        pdecode.save(adapted, gated.parent / "merged", to="hf")


def test_an_adapter_is_refused_on_another_model(folder, gated, tmp_path):
    assert pdecode.load(folder, dtype="bfloat16", weights="int8", adapter=gated).model.gated
    with pytest.raises(pdecode.CheckpointError, match="was trained on"):
        pdecode.load(tiny.write(tmp_path, "llama", seed=1), adapter=gated)


def test_a_killed_run_resumes_to_the_same_result(lm, tmp_path):
    def die_at_step_4(entry):
        if entry["step"] == 4:
            raise KeyboardInterrupt

    rows = tiny.alphabet_rows()[:5]
    whole = train(lm, rows, tmp_path / "whole", **QUICK)
    with pytest.raises(KeyboardInterrupt):
        train(lm, rows, tmp_path / "killed", report=die_at_step_4, **QUICK)
    assert not (tmp_path / "killed").exists()
    with pytest.raises(pdecode.CheckpointError, match="another model, data or settings"):
        train(lm, rows[1:], tmp_path / "killed", **QUICK)
    seen = []
    resumed = train(lm, rows, tmp_path / "killed", report=seen.append, **QUICK)
    assert resumed.history == whole.history and seen == whole.history[2:] and seen[0]["validation"]["masked"] > 0
    jax.tree.map(np.testing.assert_array_equal, pdecode.load(tmp_path / "killed").model, whole.lm.model)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["killed", "whole"]


def test_accumulation_and_remat_change_nothing(lm, tmp_path):
    settings = QUICK | {"steps": 3, "save_every": 1, "validation": 0, "mask_token": 5}
    wide = train(lm, tiny.alphabet_rows(), tmp_path / "a", batch_size=4, **settings)
    deep = train(lm, tiny.alphabet_rows(), tmp_path / "b", batch_size=2, accumulate=2, remat=True, **settings)
    assert [entry["training"] for entry in deep.history] == [
        pytest.approx(e["training"], abs=1e-3) for e in wide.history
    ]
    np.testing.assert_allclose(wide.lm.model.mask_embedding, lm.model.embedding.weight[5], atol=0.05)


def test_the_three_kinds_of_row(lm):
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    pair, messages, text = read_examples(
        lm, [{"prompt": "Q", "completion": "A"}, {"messages": chat}, {"text": "QA"}], Training()
    )
    assert pair == messages
    assert [lm.tokenizer.decode(part) for part in (*pair, *text)] == [
        "<|im_start|>u\nQ<|im_end|><|im_start|>a\n",
        "A<|im_end|>",
        "<|endoftext|>",
        "QA<|im_end|>",
    ]


@pytest.mark.parametrize(
    "row",
    [
        "{oops",
        "[1]",
        '{"answer": "A"}',
        '{"text": 3}',
        '{"prompt": "Q", "completion": ""}',
        '{"messages": [{"role": "user"}]}',
        json.dumps({"text": "a" * 2000}),
    ],
    ids=lambda row: row[:20],
)
def test_a_bad_row_is_named_before_training_starts(lm, tmp_path, row):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "fine"}}\n\n{row}\n')
    with pytest.raises(pdecode.DataError, match=r"data\.jsonl, line 3"):
        train(lm, tmp_path / "data.jsonl", tmp_path / "out")
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.full
def test_the_demo_adapter():
    from people import examples

    folder = tiny.ROOT / "checkpoints" / "demo-adapter"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 10**7
    lm, rows = pdecode.load(tiny.SMOL, adapter=folder), examples(10, seed=5, held_out=True)
    plain, verified = (
        [pdecode.generate(lm, r["prompt"], method=m, max_new_tokens=64) for r in rows]
        for m in (pdecode.Autoregressive(), None)
    )
    assert [r.tokens for r in verified] == [r.tokens for r in plain]
    assert sum(r.text == row["completion"] for r, row in zip(plain, rows)) >= 8
    assert np.mean([r.stats.tokens_per_pass for r in verified]) >= 2.5
