"""Every family against an independent implementation."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
from reference_logits import COLUMNS, FAMILIES, block_mask, family_logits, transformers_logits

import pdecode
from pdecode.models import Feed
from pdecode.models.blueprint import bytes_per_device

DATA = tiny.ROOT / "tests" / "data"


def logits(lm, tokens=tiny.PROBE):
    config, size = lm.model.config, len(tokens)
    mask = block_mask(size, (config.block_size or 0) if config.causal else size)
    feed = Feed(jnp.array([tokens]), jnp.arange(size)[None], mask[None])
    return np.asarray(jax.jit(lambda model: model.logits(model.forward(None, feed)[0]))(lm.model))[0]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_logits_match_the_stored_references(tmp_path, family):
    """LLaDA's and Dream's come from their published modelling code; the others from transformers."""
    stored = np.load(DATA / ("transformers_logits.npz" if family in FAMILIES else "published_logits.npz"))[family]
    lm = pdecode.load(tiny.write(tmp_path, family, tokenizer=False))
    np.testing.assert_allclose(logits(lm)[:, COLUMNS], stored, atol=1e-3)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_gemma(tmp_path, prefix):
    tensors = {prefix + name.removeprefix("model."): x for name, x in tiny.weights("gemma3").items()}
    tiny.write(tmp_path, "gemma3", tensors | {"vision_tower.patch.weight": np.ones(3)}, tokenizer=False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": tiny.CONFIGS["gemma3"]}))
    stored = np.load(DATA / "transformers_logits.npz")["gemma3"]
    np.testing.assert_allclose(logits(pdecode.load(tmp_path))[:, COLUMNS], stored, atol=1e-3)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_int8_weights_are_small_and_close(folder, lm, kernels):
    small = pdecode.load(folder, weights="int8", kernels=kernels)
    truth, ours = oracle.softmax(oracle.logits(tiny.PROBE)), oracle.softmax(logits(small))
    assert 0 < (truth * np.log(truth / ours)).sum(1).mean() < 5e-3
    assert bytes_per_device(small.model) < 0.29 * bytes_per_device(lm.model)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    lm = pdecode.load(tiny.write(tmp_path / "ours", family, tokenizer=False))
    np.testing.assert_allclose(logits(lm), family_logits(family, tmp_path / "theirs"), atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3", "gemma3"])
def test_configs_as_transformers_writes_them(tmp_path, family):
    from transformers import AutoModelForCausalLM

    old = tiny.write(tmp_path / "old", family, tokenizer=False)
    AutoModelForCausalLM.from_pretrained(old).save_pretrained(tmp_path / "new", max_shard_size="100KB")
    np.testing.assert_allclose(logits(pdecode.load(tmp_path / "new")), transformers_logits(old, tiny.PROBE), atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", [tiny.SMOL, "openai-community/gpt2"])
def test_real_logits_match_transformers(name):
    lm = pdecode.load(name, dtype="float32")
    # Ordinary prose. On one sentence repeated, float32 rounding moves GPT-2's logits by 1e-3 in transformers too.
    tokens = lm.tokenizer.encode(
        "The tide rises twice a day because the Moon pulls on the oceans. Sailors learned its timing long before "
        "anyone could explain it, and harbours still print tables for the year ahead."
    )
    np.testing.assert_allclose(logits(lm, tokens), transformers_logits(name, tokens), atol=1e-3)


@pytest.mark.full
def test_real_greedy_tokens_equal_transformers(smol):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    texts = [row["prompt"] for row in tiny.shared_data("spec_bench_24.jsonl")]
    results = pdecode.generate_batch(smol, texts, method=pdecode.Recycling(2), max_new_tokens=96, batch_size=4)
    for text, tokens in zip(texts, (result.tokens for result in results)):
        chat = [{"role": "user", "content": text}]
        prompt = smol.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        # If each token is transformers' best after the ones before it, its greedy decoding gives exactly these.
        with torch.no_grad():
            theirs = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0].argmax(-1)
        assert tokens == theirs.tolist()
