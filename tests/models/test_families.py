"""Every family against an independent implementation."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import passes
import pytest
import tiny
from marks import long, slow
from reference_logits import COLUMNS, FAMILIES, block_mask, family_logits, transformers_logits
from safetensors.numpy import load_file

import pdecode
from pdecode.models import ForwardBatch, bytes_per_device, named_arrays

pytestmark = pytest.mark.filterwarnings("ignore:The context of", "ignore:.* is multimodal")
DATA = tiny.ROOT / "tests" / "data"


def logits(lm, tokens=tiny.PROBE):
    config, size = lm.model.config, len(tokens)
    mask = block_mask(size, (config.block_size or 0) if config.causal else size)
    forward_batch = ForwardBatch(jnp.array([tokens]), jnp.arange(size)[None], mask[None])
    return np.asarray(jax.jit(lambda model: model.logits(model.forward(None, forward_batch)[0]))(lm.model))[0]


@pytest.mark.parametrize("family", [name for name in tiny.CONFIGS if name not in tiny.LISTED | tiny.OTHERS])
def test_logits_match_the_stored_references(tmp_path, family):
    """LLaDA's and Dream's come from their published modelling code; the others from transformers."""
    stored = np.load(DATA / ("transformers_logits.npz" if family in FAMILIES else "published_logits.npz"))[family]
    lm = pdecode.load(tiny.write(tmp_path, family, tokenizer=False))
    np.testing.assert_allclose(logits(lm)[:, COLUMNS], stored, atol=1e-3)


@pytest.mark.parametrize(
    "family, how",
    [
        *((family, {}) for family in ("granite", *tiny.EXPERT_FAMILIES, *tiny.LISTED)),
        *(
            pytest.param(name, {"kernels": "xla", "mesh": "model=2"}, marks=pytest.mark.full)
            for name in ("gpt_oss", "qwen3_5")
        ),
        *(pytest.param(name, {"mesh": "model=4"}, marks=pytest.mark.full) for name in ("qwen3_moe", "qwen3_5_moe")),
        pytest.param("gpt_oss", {"kernels": "tpu-interpret", "mesh": "model=2"}, marks=pytest.mark.full),
        pytest.param("gemma4_moe", {"kernels": "xla"}, marks=pytest.mark.full),
        *(pytest.param("gemma2", {"kernels": x}, marks=pytest.mark.full) for x in ("xla", "tpu-interpret")),
    ],
)
def test_transformers_logits_in_prefill_by_steps_and_through_a_tree(tmp_path, family, how):
    found = passes.in_prefill_by_steps_and_through_trees(
        pdecode.load(tiny.write(tmp_path, family, tokenizer=False), **how).model
    )
    np.testing.assert_allclose(found[:, COLUMNS], np.load(DATA / "transformers_logits.npz")[family][:27], atol=1e-3)


@pytest.mark.parametrize("family", [*tiny.EXPERT_FAMILIES, *tiny.LISTED, "diffusion_gemma"])
def test_saving_gives_the_checkpoint_back(tmp_path, family):
    lm = pdecode.load(tiny.write(tmp_path / "in", family, tokenizer=False))
    pdecode.save(lm, tmp_path / "out", to="hf")
    text = {name: x for name, x in tiny.weights(family).items() if "vision" not in name}
    np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), text)
    assert pdecode.load(tmp_path / "out").model.config == lm.model.config


@pytest.mark.parametrize(
    "family, wrapper, prefix, head, other",
    [
        ("gemma3", "gemma3", "language_model.model.", "", "vision_tower"),
        ("gemma4", "gemma4", "model.language_model.", "", "model.audio_tower"),
        ("gemma4_unified", "gemma4_unified", "model.language_model.", "", "model.vision_embedder"),
        ("ministral3", "mistral3", "language_model.model.", "language_model.", "multi_modal_projector"),
        ("qwen3_5_moe", "qwen3_5_moe", "model.language_model.", "", "model.visual"),
    ],
)
def test_a_multimodal_checkpoint_loads_as_its_text_model_with_a_note(tmp_path, family, wrapper, prefix, head, other):
    tensors = {
        n.replace("model.", prefix, 1).replace("lm_head", f"{head}lm_head"): x for n, x in tiny.weights(family).items()
    }
    tensors |= {f"{other}.patch.weight": np.ones(3)}
    if family == "gemma4":  # published ones keep the matrices that their sharing layers have no use for
        tensors |= {f"{prefix}layers.4.self_attn.k_proj.weight": np.ones(3)}
    tiny.write(tmp_path, family, tensors, tokenizer=False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": tiny.CONFIGS[family]}))
    with pytest.warns(UserWarning, match="only its text model"):
        lm = pdecode.load(tmp_path)
    alone = pdecode.load(tiny.write(tmp_path / "text", family, tokenizer=False))
    assert lm.model.config == alone.model.config and len(lm.notes) == 1 and not alone.notes
    np.testing.assert_equal(*(jax.device_get(named_arrays(x.model)) for x in (lm, alone)))


@pytest.mark.parametrize(
    "family, changes, cause",
    [
        ("olmo3", {"clip_qkv": 8.0}, "clip_qkv"),
        ("phi3", {"partial_rotary_factor": 0.5}, "4 numbers in each of short_factor"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1] * 6}}, "6 numbers"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"layer_types": ["mamba"] * 3}, "mamba"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "3 linear value heads"),
        ("lfm2", {"conv_L_cache": 1}, "one tap"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gpt_oss", {"sliding_window": 0}, "sliding_window"),
        ("gemma4_assistant", {}, "is a drafter"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_from_the_config_alone(tmp_path, family, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS[family] | changes))
    with pytest.raises(pdecode.CheckpointError, match=cause):
        pdecode.load(tmp_path)


@pytest.mark.full
def test_longrope_ends_where_its_positions_change_unless_they_are_long_from_the_start(tmp_path, folder):
    tokens, path = tiny.words(0, 80), tiny.write(tmp_path / "phi", "phi3", tokenizer=False)
    with pytest.warns(UserWarning, match="ends at 64 tokens"), pytest.raises(pdecode.PromptError, match="64"):
        pdecode.generate(pdecode.load(path), tokens)
    pdecode.save(pdecode.load(path, long_context=True), tmp_path / "saved")
    np.testing.assert_allclose(
        logits(pdecode.load(tmp_path / "saved"), tokens), transformers_logits(path, tokens), atol=1e-3
    )
    with pytest.raises(pdecode.SettingError, match="LongRoPE"):
        pdecode.load(folder, long_context=True)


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
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3", "gemma3", *tiny.LISTED])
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


_LICENCE = (tiny.ROOT / "LICENSE").read_text()
PROMPTS = [  # Two of them take several chunks of prefill, and invite copying.
    f"Summarise this in three sentences:\n{_LICENCE[:3000]}",
    "Write a short story about a lighthouse keeper who loses a glove.",
    "Translate into English: Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung.",
    "A baker sells 14 loaves a day at 3 euros each. How much does she take in a week of six days?",
    f"{_LICENCE[3000:5500]}\nWhat must someone who redistributes the work include?",
    "Who built the first practical steam engine?",
    "Write a Python function that returns the second largest number in a list.",
    "列出三种常见的水果。",
    "Give me a packing list for two nights in the mountains 🏔️",
]


@pytest.mark.parametrize("rows", [*slow(slice(4, 8)), *long(slice(4), slice(8, None))], ids=["four", "first", "last"])
def test_real_greedy_tokens_equal_transformers(smol, rows):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    texts = PROMPTS[rows]
    results = pdecode.generate_batch(smol, texts, method=pdecode.Recycling(2), max_new_tokens=96, batch_size=4)
    for text, tokens in zip(texts, (result.tokens for result in results)):
        chat = [{"role": "user", "content": text}]
        prompt = smol.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        # If each token is transformers' best after the ones before it, its greedy decoding gives exactly these.
        with torch.no_grad():
            theirs = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0].argmax(-1)
        assert tokens == theirs.tolist()


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.full if name == "gemma4" else pytest.mark.long) for name in tiny.LISTED],
)
def test_methods_heads_constraints_and_meshes_change_no_token(tmp_path, family):
    prompt, lm = tiny.words(1, 40), pdecode.load(tiny.write(tmp_path / "in", family))
    options = {"max_new_tokens": 20, "sampling": pdecode.Sampling(0.8), "stop_tokens": []}
    plain = pdecode.decode(lm, [prompt], [40], 3, method=pdecode.Autoregressive(), **options)
    scored = pdecode.score(lm, [prompt + plain.tokens[0].tolist()], [60])
    np.testing.assert_allclose(plain.logprobs, scored[:, 40:], atol=1e-3)
    pdecode.save(lm, tmp_path / "saved")
    sharded = pdecode.load(tmp_path / "saved", mesh="data=2,model=2", draft=tmp_path / "in")
    options |= {"head": pdecode.certified_head(sharded, measure=False), "method": pdecode.Speculative(4), "seed": 3}
    batch = pdecode.generate_batch(sharded, [prompt, [5], prompt[:30], [6, 7]], **options)
    assert batch[0].tokens == plain.tokens[0].tolist() and batch[0].stats.forward_passes < 12
    assert pdecode.generate(
        lm, "a", constraint=pdecode.Regex("(true,|10;){3}"), method=pdecode.Lookahead(3, 3, 2)
    ).valid


@pytest.mark.long
def test_the_real_smollm3_gives_transformers_greedy_tokens():
    pytest.importorskip("torch")
    lm = pdecode.load(name := "HuggingFaceTB/SmolLM3-3B", "float32")
    prompt = lm.tokenizer.encode("The tide rises twice a day because")
    tokens = pdecode.generate(lm, prompt, method=pdecode.Jacobi(3), max_new_tokens=24).tokens
    ours = logits(lm, prompt + tokens)
    del lm
    theirs = transformers_logits(name, prompt + tokens)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert tokens == theirs[len(prompt) - 1 : -1].argmax(1).tolist()
