"""LoRA folders of PEFT: against merged weights in NumPy, and against PEFT itself."""

import json

import numpy as np
import oracle
import passes
import pytest
import tiny
import tiny_quantised
from safetensors.numpy import save_file

import pdecode

UP = "base_model.model.model.layers.1.mlp.up_proj"


def write(folder, tensors=None, **settings):
    rng = np.random.default_rng(0)
    own = {f"{UP}.lora_A.weight": rng.normal(0, 0.1, (3, 64)), f"{UP}.lora_B.weight": rng.normal(0, 0.1, (96, 3))}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 12} | settings))
    save_file({n: x for n, x in (own | (tensors or {})).items() if x is not None}, folder / "adapter_model.safetensors")
    return own


def test_an_adapter_finds_its_base_and_stays_beside_its_matrix(folder, tmp_path):
    down, up = write(tmp_path, base_model_name_or_path=str(folder)).values()
    merged = tiny.weights("llama")
    merged["model.layers.1.mlp.up_proj.weight"] += 4 * up @ down
    lm = pdecode.load(tmp_path)
    expected = np.log(oracle.softmax(oracle.Weights(merged).logits(tiny.PROBE)))[range(39), tiny.PROBE[1:]]
    np.testing.assert_allclose(pdecode.score(lm, [tiny.PROBE], [40])[0, 1:], expected, atol=1e-3)
    assert pdecode.load(folder, adapter=tmp_path, weights="int8").model.layers[1].mlp.up.lora.up.shape == (96, 3)


def test_a_lora_on_one_expert_is_merged_unless_the_experts_came_quantised(tmp_path):
    name, (quantised, plain) = (
        "model.layers.0.mlp.experts.5.up_proj",
        tiny_quantised.write(tmp_path, "qwen3_moe", "awq"),
    )
    down, up = np.random.default_rng(1).normal(size=(2, 64, 2)).mT
    write(
        tmp_path / "adapter",
        {
            f"base_model.model.{name}.lora_A.weight": down.copy(),
            f"base_model.model.{name}.lora_B.weight": up.T[:32].copy(),
        },
    )
    base, lm = pdecode.load(plain), pdecode.load(plain, mesh="model=2", adapter=tmp_path / "adapter")
    change = np.asarray(lm.model.layers[0].mlp.experts.up.weight) - base.model.layers[0].mlp.experts.up.weight
    np.testing.assert_allclose(change, np.pad(6 * up.T[:32] @ down, [(5 * 32, 6 * 32), (0, 0)]), atol=1e-4)
    assert lm.identity != base.identity
    with pytest.raises(pdecode.CheckpointError, match="has quantised"):
        pdecode.load(quantised, adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    "tensors, settings, cause",
    [
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({}, {"lora_alpha": float("nan")}, "lora_alpha"),
        ({}, {"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({f"{UP}.lora_B.weight": None}, {}, "lacks the tensor"),
        ({f"{UP}.lora_B.weight": np.ones((95, 3))}, {}, r"does not fit.*\(95, 3\)"),
        ({UP.replace("1", "7") + ".lora_A.weight": np.ones((3, 64))}, {}, "layers.7"),
        ({"base_model.model.lm_head.weight": np.ones((321, 64))}, {}, "both the embedding and the head"),
    ],
)
def test_what_does_not_fit_is_refused(folder, tmp_path, tensors, settings, cause):
    write(tmp_path, tensors, **settings)
    with pytest.raises(pdecode.CheckpointError, match=cause):
        pdecode.load(folder, adapter=tmp_path)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen3_5", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.0.mlp.up_proj": 5}}),
        ("phi3", {"use_dora": True}),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "v_proj"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"], "grown": 330}),
        ("gpt2", {"target_modules": ["c_attn", "wte"], "fan_in_fan_out": True, "bias": "all"}),
        ("llama3", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama3", {"target_modules": ["v_proj", "lm_head"], "grown": 330}),
        ("llama3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_pefts_logits(family, settings, tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    folder, settings = (
        tiny.write(tmp_path / "base", family, tokenizer=False),
        {"target_modules": "all-linear"} | settings,
    )
    base = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if grown := settings.pop("grown", None):
        base.resize_token_embeddings(grown)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    with torch.no_grad():
        for weight in filter(lambda x: x.requires_grad, theirs.parameters()):
            weight += 0.1 * torch.randn_like(weight)
        expected = theirs(torch.tensor(tiny.PROBE[None, :27])).logits[0].numpy()
    theirs.save_pretrained(tmp_path / "adapter")
    pdecode.save(pdecode.load(folder, adapter=tmp_path / "adapter"), tmp_path / "saved")
    found = passes.in_prefill_by_steps_and_through_trees(pdecode.load(tmp_path / "saved").model)
    np.testing.assert_allclose(found, expected, atol=1e-3)
