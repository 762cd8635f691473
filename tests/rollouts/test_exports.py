"""What is trained here, in the forms that PEFT, vLLM and SGLang read."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import tiny
from loras import merged, with_a_lora
from safetensors import safe_open

import pdecode
from pdecode import CheckpointError
from pdecode.cli.convert import convert
from pdecode.loading.families import read_config
from pdecode.loading.families.ropes import rope, rope_keys
from pdecode.training import draft_objective

SAMPLES = tiny.ROOT / "tests" / "data" / "formats"
TEXT = [tiny.PROBE], [40]
_PROJECTIONS = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
LAYER = [*_PROJECTIONS, "input_layernorm", "post_attention_layernorm"]


def shapes_in(file):
    with safe_open(file, "numpy") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118


def guesses(model):
    batch = draft_objective.Batch(tiny.PROBE[None, :9], np.array([9]), np.array([[2]]), np.ones((1, 1, 3)))
    return np.asarray(jax.jit(draft_objective.guesses)(model, batch)[1])


def test_a_lora_leaves_by_itself_and_comes_back(lm, tmp_path):
    own = with_a_lora(lm, 0, 4, alpha=8, targets=["q_proj", "v_proj"])
    pdecode.save(own, tmp_path / "peft", to="peft")
    settings = json.loads((tmp_path / "peft" / "adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["target_modules"]) == (4, 8, ["q_proj", "v_proj"])
    shapes = shapes_in(tmp_path / "peft" / "adapter_model.safetensors")
    assert len(shapes) == 8 and shapes["base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"] == [4, 64]
    found = pdecode.score(pdecode.load(tmp_path / "peft"), *TEXT)
    np.testing.assert_allclose(found, pdecode.score(merged(lm, own), *TEXT), atol=1e-3)
    with pytest.warns(UserWarning, match="only the LoRA"):
        pdecode.save(own.with_weights(tiny.weights("llama", 1)), tmp_path / "changed", to="peft")
    for to, cause in (("peft", "no LoRA"), ("drafter", "needs a model whose draft")):
        with pytest.raises(CheckpointError, match=cause):
            pdecode.save(lm, tmp_path / "none", to=to)
    assert not (tmp_path / "none").exists()


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", {"alpha": 6}),
        ("gpt2", {"targets": ["query", "value", "output"], "alpha": 2}),
        ("phi3", {"targets": ["key", "gate", "up", "down"]}),
        ("qwen3_5", {}),
        ("qwen3_moe", {}),
    ],
)
def test_peft_gives_our_logits(tmp_path, family, settings):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    own = with_a_lora(pdecode.load(folder := tiny.write(tmp_path / "base", family, tokenizer=False)), 0, **settings)
    pdecode.save(own, tmp_path / "peft", to="peft")
    base = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        theirs = peft.PeftModel.from_pretrained(base, tmp_path / "peft")(torch.tensor(tiny.PROBE[None, :27])).logits
    batch = pdecode.models.ForwardBatch.chain(tiny.PROBE[None, :27], np.zeros(1, np.int32))
    ours = jax.jit(lambda model: model.logits(model.forward(None, batch).hidden))(own.model)
    np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-4, rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_trained_drafter_has_what_vllm_and_sglang_read(block_folder, trained_drafter, tmp_path, kind):
    """The names and keys are those of llama_eagle3.py in both, of vLLM's qwen3_dflash.py and of SGLang's dflash.py."""
    convert(str(trained_drafter(kind)), str(tmp_path / "out"), to="drafter")
    trained, exported = (pdecode.load(block_folder, draft=x).model for x in (trained_drafter(kind), tmp_path / "out"))
    config, shapes = (
        json.loads((tmp_path / "out" / "config.json").read_text()),
        shapes_in(tmp_path / "out" / "model.safetensors"),
    )
    layers, ids = list(trained.draft.target_layers), np.asarray(trained.draft.vocabulary)
    assert shapes["fc.weight"] == [64, 64 * len(layers)] and config["tie_word_embeddings"] is False
    if kind == "eagle3":
        modules = ["fc", "norm", "lm_head", *(f"midlayer.{x}" for x in (*LAYER, "hidden_norm"))]
        modules += [f"fc_norm.{at}" for at in range(len(layers))]
        assert shapes.keys() == {"d2t", "t2d", *(f"{module}.weight" for module in modules)}
        assert (shapes["lm_head.weight"], shapes["midlayer.self_attn.q_proj.weight"][1]) == ([64, 64], 128)
        assert (config["architectures"], config["model_type"]) == (["LlamaForCausalLMEagle3"], "llama")
        assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == layers
        assert config["eagle_aux_hidden_state_layer_ids"] == [at + 1 for at in layers]
        assert (config["draft_vocab_size"], config["norm_before_residual"]) == (64, False)
        assert (np.asarray(exported.draft.vocabulary) == ids).all()
    else:
        modules = [
            "fc",
            "norm",
            "hidden_norm",
            *(f"layers.0.{x}" for x in (*LAYER, "self_attn.q_norm", "self_attn.k_norm")),
        ]
        assert shapes.keys() == {f"{module}.weight" for module in modules}
        assert (config["architectures"], config["model_type"], config["block_size"]) == (
            ["DFlashDraftModel"],
            "qwen3",
            4,
        )
        assert config["dflash_config"] == {"target_layer_ids": layers, "mask_token_id": 319, "causal": False}
    found = guesses(exported)
    np.testing.assert_allclose(found if kind == "eagle3" else found[..., ids], guesses(trained), atol=0.15)


def test_the_releases_drafters_leave_as_far_as_another_engine_has_their_parts(tmp_path):
    eagle, dflash = (pdecode.load(SAMPLES / "model-1", draft=SAMPLES / f"drafter-{x}-2") for x in ("eagle3", "dflash"))
    with pytest.raises(CheckpointError, match="Train it again"):
        pdecode.save(dflash, tmp_path / "dflash", to="drafter")
    with pytest.warns(UserWarning, match="SGLang lacks"):
        pdecode.save(eagle, tmp_path / "eagle", to="drafter")
    batch = draft_objective.Batch(np.array([[5, 6, 7, 8, 9]]), np.array([5]), np.array([[2]]), np.ones((1, 1, 2)))
    models = eagle.model, pdecode.load(SAMPLES / "model-1", draft=tmp_path / "eagle").model
    np.testing.assert_allclose(*(jax.jit(draft_objective.guesses)(model, batch)[1] for model in models), atol=0.03)


def test_rotary_settings_are_written_as_they_are_read():
    ropes = {own for x in ("llama3", *tiny.LISTED, "gemma3") for own in read_config(tiny.CONFIGS[x], {}).ropes if own}
    usual = [own for own in ropes if own.scaling in ("linear", "llama3", "yarn") and not own.query_growth]
    assert len({own.scaling for own in usual}) == 3
    for own in usual:
        keys = rope_keys(own)
        assert dataclasses.astuple(
            rope(keys, keys["rope_scaling"], keys["rope_theta"], "partial")
        ) == dataclasses.astuple(own)
