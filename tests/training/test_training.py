import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from marks import slow

import pdecode
from pdecode import Training, train
from pdecode.decoding.tree import Tree, run_tree
from pdecode.head import DenseHead
from pdecode.models import ForwardBatch, with_arrays
from pdecode.models.adapter import Adaptation, adapter_arrays
from pdecode.models.block_inputs import anchors
from pdecode.ops import Weights
from pdecode.ops.matmul import matmul
from pdecode.training.block_objective import Noiser, losses
from pdecode.training.blocks import split_model
from pdecode.training.data import Example, read_examples

EXAMPLE = Example([9, 8, 7], [40, 41, 42, 43, 44, 45, 46, 47, 48, tiny.END])
QUICK = {"steps": 6, "rank": 2, "learning_rate": 0.01, "save_every": 2}


@pytest.fixture(scope="module")
def gated(lm, made):
    rows = [{"prompt": row["prompt"]} for row in tiny.alphabet_rows()[:8]]
    return made("gated", lambda path: train(lm, rows, path, answer_tokens=12, anchored=True, **QUICK))


def noised(seed, **settings):
    settings = Training(block_size=4, block_sizes=(4, 4), **settings)
    return Noiser([EXAMPLE], settings, [tiny.END]).batch([EXAMPLE], np.random.default_rng(seed))


@jax.jit
def logits_of(model, forward_batch):
    return model.logits(model.forward(None, forward_batch)[0])[0]


@pytest.mark.parametrize("kind", [*slow("full"), "gated and anchored"])
def test_a_blocks_logits_are_the_same_in_training_and_in_decoding(block_lm, folder, gated, kind):
    model = block_lm.model if kind == "full" else pdecode.load(folder, adapter=gated).model
    text, checked = EXAMPLE.prompt + EXAMPLE.answer, 0
    for seed in range(4):
        batch = noised(seed)
        trained = logits_of(model, batch.forward_batch())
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


def test_a_drafted_blocks_logits_are_those_of_training(folder, gated):
    model, text = pdecode.load(folder, adapter=gated).model, EXAMPLE.prompt + EXAMPLE.answer
    batch = noised(0, all_masked=1.0)
    at = np.flatnonzero(batch.blocks[0] == 2)
    start = batch.starts[0, at[0]]
    state = pdecode.init(model, [text], [2], method=pdecode.Autoregressive(), max_new_tokens=16).state
    # The block hangs from the last but one node of a draft, and must not take the last one for its anchor.
    chain = Tree.chain(jnp.array([text[2 : start + 1] + [-1] * 4]))
    nodes = start - 1
    tree = Tree(chain.tokens, chain.parents.at[0, nodes].set(nodes - 2), jnp.array([[0] * nodes + [1] * 4]))
    drafted = jax.jit(run_tree)(model, DenseHead(), state, tree, ()).estimates[0, nodes:]
    np.testing.assert_allclose(drafted, logits_of(model, batch.forward_batch())[at], atol=2e-4)


def test_a_masks_anchor_is_the_nearest_known_token_on_its_left():
    text = EXAMPLE.prompt + EXAMPLE.answer + [tiny.END] * 3
    for seed in range(10):
        batch = noised(seed)
        tokens, gaps = map(np.asarray, anchors(batch.forward_batch()))
        for slot in np.flatnonzero(batch.masked[0]):
            holes = batch.positions[0, (batch.blocks[0] == batch.blocks[0, slot]) & batch.masked[0]]
            known = max(set(range(batch.positions[0, slot])) - set(holes))
            assert (tokens[0, slot], gaps[0, slot]) == (text[known], batch.positions[0, slot] - known - 1)


def test_an_untrained_anchored_mask_reads_as_its_anchor_in_the_anchors_place(lm):
    model = with_arrays(*split_model(lm.model, Training(anchored=True)))
    text = EXAMPLE.prompt + EXAMPLE.answer[:4]
    repeated = ForwardBatch.chain(jnp.array([[*text, text[-1]]]), jnp.array([0]))
    last = repeated.positions == len(text)
    masked = repeated._replace(tokens=jnp.array([[*text, 0]]), slots=last, masked=last)
    expected = logits_of(lm.model, repeated._replace(positions=jnp.array([[*range(len(text)), len(text) - 1]])))
    np.testing.assert_allclose(logits_of(model, masked), expected, atol=2e-4)
    assert np.abs(logits_of(lm.model, repeated) - expected).max() > 1e-2


@pytest.mark.full
def test_anchors_are_kept_or_dropped_by_further_training(lm, tmp_path):
    def trained(lm, name, **settings):
        train(lm, tiny.alphabet_rows()[:2], tmp_path / name, steps=1, rank=0, validation=0, **settings)
        return pdecode.load(tmp_path / name)

    first = trained(lm, "first", anchored=True)
    kept = trained(first, "kept", anchored=True, seed=1).model.mask_offsets
    np.testing.assert_allclose(kept, first.model.mask_offsets, atol=1e-4)
    assert np.std(kept) > 1e-3 and trained(first, "dropped").model.mask_offsets is None
    pdecode.save(first, tmp_path / "causal", to="hf")
    assert pdecode.load(tmp_path / "causal").model.mask_offsets is None


@pytest.mark.parametrize("kind", ["full", "gated and anchored"])
def test_no_clean_token_leaks_into_its_block(block_lm, folder, gated, kind):
    model = block_lm.model if kind == "full" else pdecode.load(folder, adapter=gated).model
    batch = noised(0, all_masked=1.0)
    before = logits_of(model, batch.forward_batch())
    for position in range(3, 13):
        tokens = batch.tokens.copy()
        tokens[0, position] += 1
        changed = np.abs(logits_of(model, batch._replace(tokens=tokens).forward_batch()) - before).max(1) > 0
        slots = batch.blocks[0] > 0
        assert (changed[slots] == (batch.starts[0, slots] > position)).all()


def test_narrow_gradients_are_those_of_float64_up_to_rounding(lm):
    x, weight, towards = (np.random.default_rng(0).normal(size=shape) for shape in ((2, 3, 16), (5, 16), (2, 3, 5)))

    def product(x, weight):
        return (matmul(x, [Weights(weight)], None, lm.model.replace(training=True).backend)[0] * towards).sum()

    of_x, of_weight = jax.grad(product, (0, 1))(jnp.bfloat16(x), jnp.bfloat16(weight))
    np.testing.assert_allclose(np.float64(of_x), towards @ weight, atol=0.06)
    np.testing.assert_allclose(np.float64(of_weight), np.einsum("bto,bti->oi", towards, x), atol=0.06)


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


@pytest.mark.full
def test_a_gated_adapter_leaves_the_causal_model_untouched(lm, gated):
    adapted = pdecode.load(gated)
    assert adapted.model.gated and np.abs(np.float32(adapted.model.layers[0].mlp.up.lora.up)).max() > 0
    forward_batch = ForwardBatch.chain(jnp.array([tiny.PROBE]), jnp.zeros(1, jnp.int32))
    flagged = forward_batch._replace(slots=jnp.arange(40)[None] >= 30, masked=jnp.zeros((1, 40), bool))
    base = logits_of(lm.model, forward_batch)
    np.testing.assert_array_equal(logits_of(adapted.model, forward_batch), base)
    np.testing.assert_array_equal(logits_of(adapted.model, flagged)[:30], base[:30])
    assert np.abs(logits_of(adapted.model, flagged)[30:] - base[30:]).max() > 0.01
    assert (
        pdecode.generate(adapted, "a", max_new_tokens=20).tokens == pdecode.generate(lm, "a", max_new_tokens=20).tokens
    )
    with pytest.raises(pdecode.CheckpointError, match="cannot be merged"):
        pdecode.save(adapted, gated.parent / "merged", to="hf")


@pytest.mark.full
def test_an_adapter_is_trained_on_from_where_it_stands(folder, gated, tmp_path):
    def die(_):
        raise KeyboardInterrupt

    first, rows = pdecode.load(folder, adapter=gated), tiny.alphabet_rows()[:2]
    settings = {"steps": 1, "rank": 2, "anchored": True, "learning_rate": 1e-5, "validation": 0, "hedged": True}
    with pytest.raises(KeyboardInterrupt):
        train(first, rows, tmp_path / "on", report=die, **settings)
    other = first.replace(model=first.model.replace(mask_embedding=first.model.mask_embedding + 1))
    with pytest.raises(pdecode.CheckpointError, match="another model, data or settings"):
        train(other, rows, tmp_path / "on", **settings)
    train(first, rows, tmp_path / "on", **settings)
    further = pdecode.load(folder, adapter=tmp_path / "on").model
    assert further.gated and not np.array_equal(further.mask_offsets, first.model.mask_offsets)
    for name, before in adapter_arrays(first.model).items():
        np.testing.assert_allclose(np.float32(further.arrays()[name]), np.float32(before), atol=2e-5, rtol=2**-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 0}, r"set rank=2\."),
        ({"gated": False}, r"set gated=True\."),
        ({"rank": 4, "anchored": False}, r"set rank=2 and anchored=True\."),
        ({"mask_token": 5}, "already has a mask"),
    ],
)
def test_an_adapter_is_trained_on_only_as_it_was_built(lm, tmp_path, change, message):
    adapted = lm.replace(model=Adaptation(8, 2, gated=True, anchored=True).attach(lm.model))
    with pytest.raises(pdecode.SettingError, match=message):
        train(adapted, tiny.alphabet_rows(), tmp_path / "out", **{"rank": 2, "anchored": True} | change)


def test_a_lora_with_no_masks_is_not_trained_on(lm, tmp_path):
    with pytest.raises(pdecode.SettingError, match="not trained for set blocks"):
        train(lm.replace(model=pdecode.add_lora(lm.model)), tiny.alphabet_rows(), tmp_path / "out")


def test_an_adapter_is_refused_on_another_model(folder, gated, tmp_path):
    assert pdecode.load(folder, dtype="bfloat16", weights="int8", adapter=gated).model.gated
    with pytest.raises(pdecode.CheckpointError, match="was trained on"):
        pdecode.load(tiny.write(tmp_path, "llama", seed=1), adapter=gated)


@pytest.mark.full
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


@pytest.mark.full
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


def test_the_demo_adapter_is_judged_on_names_that_it_was_not_trained_on():
    from people import held_out_examples, training_examples

    def names(rows):
        records = [json.loads(row["completion"]) for row in rows]
        return {word for r in records for word in [*re.split("[ -]", r["name"]), r["city"], r["company"].split()[0]]}

    unseen = names(held_out_examples(500, seed=1))
    assert len(unseen) > 80 and not unseen & names(
        training_examples(500, 0, dict.fromkeys(unseen | {"Orion", "Vega"}, 2))
    )


@pytest.mark.full
def test_the_demo_adapter():
    from people import held_out_examples

    folder = tiny.ROOT / "checkpoints" / "demo-adapter"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 10**7
    lm, rows = pdecode.load(tiny.SMOL, adapter=folder), held_out_examples(10, seed=5)
    plain, verified, unverified = (
        pdecode.generate_batch(lm, [r["prompt"] for r in rows], method=m, max_new_tokens=64, batch_size=10)
        for m in (pdecode.Autoregressive(), None, pdecode.SetBlock(gamma=0.3, verify=False, in_order=True))
    )
    assert [r.tokens for r in verified] == [r.tokens for r in plain]
    assert sum(r.text == row["completion"] for r, row in zip(plain, rows)) >= 8
    assert np.mean([r.stats.tokens_per_pass for r in verified]) >= 2.5
    assert sum(ours.text == theirs.text for ours, theirs in zip(unverified, plain)) >= 8
    assert np.mean([r.stats.tokens_per_pass for r in unverified]) >= 3


def test_a_quantised_draft_does_not_keep_full_weights_from_training(folder, tmp_path):
    rows, settings = tiny.alphabet_rows(), {"rank": 0, "steps": 1, "block_size": 3, "batch_size": 2}
    lm = pdecode.load(folder, draft=folder, draft_weights="int8")
    trained = pdecode.train(lm, rows, tmp_path / "out", **settings).lm
    assert not np.array_equal(trained.model.layers[0].mlp.up.weight, lm.model.layers[0].mlp.up.weight)
    with pytest.raises(pdecode.SettingError, match="Quantised weights"):
        pdecode.train(pdecode.load(folder, weights="int8"), rows, tmp_path / "refused", **settings)
