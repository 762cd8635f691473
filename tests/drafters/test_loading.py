"""A draft that does not fit its target is refused by name."""

import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from tiny_drafts import FORMATS

import pdecode
from pdecode import CheckpointError, SettingError

LAYER = FORMATS["speculators EAGLE-3"].own


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("SafeAILab EAGLE-3", {"vocab_size": 400}, "vocabulary size is 400, and this one's is 320"),
        ("SafeAILab EAGLE-3", {"hidden_size": 128}, "width is 128, and this one's is 64"),
        ("SafeAILab EAGLE-3", {"without": ["d2t"]}, "lacks the tensor d2t"),
        ("SafeAILab EAGLE-3", {"without": ["lm_head.weight"]}, "lacks the tensor lm_head.weight"),
        ("SafeAILab EAGLE-3", {"without": ["midlayer.hidden_norm.weight"]}, "lacks the tensor midlayer.hidden_norm"),
        ("SafeAILab EAGLE-3", {"draft_vocab_size": 95}, r"lm_head.weight has shape \(96, 64\)"),
        ("SpecForge EAGLE-3", {"fc_norm": False}, "does not explain: fc_norm.0.weight"),
        ("SpecForge EAGLE-3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 8]}}, "layer 8, and the"),
        ("SpecForge EAGLE-3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2]}}, "fc.weight has shape"),
        ("speculators EAGLE-3", {"speculators_model_type": "mlp"}, "not 'mlp'"),
        ("speculators EAGLE-3", {"speculators_model_type": None}, "speculators_model_type must be"),
        ("speculators EAGLE-3", {"transformer_layer_config": LAYER | {"rope_theta": np.nan}}, "nan for the.* theta"),
        ("z-lab DFlash", {"rms_norm_eps": np.inf}, "inf for the model's norm_eps"),
        ("speculators EAGLE-3", {"transformer_layer_config": LAYER | {"model_type": "gemma4"}}, "not 'gemma4'"),
        ("speculators EAGLE-3", {"eagle_aux_hidden_state_layer_ids": [1, "2", 5]}, "layer '2'"),
        ("DeepSpec EAGLE-3", {"num_hidden_layers": 2}, "of 2 layers"),
        ("z-lab DFlash", {"num_target_layers": 36}, "number of layers is 36, and this one's is 7"),
        ("z-lab DFlash", {"dflash_config": {"target_layer_ids": [1, 4]}}, "lacks 'mask_token_id'"),
        ("z-lab DFlash", {"dflash_config": {"projector_type": "domino"}}, "projector 'domino'"),
        ("z-lab DFlash", {"dflash_config": 3}, "wrong kind"),
        ("z-lab DFlash", {"block_size": 1}, "no slot for a draft"),
        ("DeepSpec DSpark", {"mask_token_id": 320}, "mask_token_id, 320"),
        ("DeepSpec DSpark", {"markov_head_type": "rnn"}, "markov_head_type to 'rnn'"),
        ("DeepSpec DSpark", {"without": ["markov_head.markov_w2.weight"]}, "lacks the tensor markov_head.markov_w2"),
        ("small model", {"vocab_size": 200}, "has 200 tokens, and the target's tokenizer has 276"),
        ("small model", {"tokenizer": False}, "has 328 tokens, and the target's has 320"),
        ("PARD", {"pard_token": 999}, "pard_token, 999"),
        ("PARD", {"spd_type": "pard2"}, "spd_type, 'pard2'"),
    ],
)
def test_a_misfit(target_folder, tmp_path, name, changes, message):
    with pytest.raises(CheckpointError, match=f"The draft .* cannot serve .*{message}"):
        pdecode.load(target_folder, draft=FORMATS[name].write(tmp_path, **changes))


def test_tokens_outside_the_target(target_folder, tmp_path):
    tensors = load_file(FORMATS["SafeAILab EAGLE-3"].write(tmp_path) / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + 100}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="d2t names tokens"):
        pdecode.load(target_folder, draft=tmp_path)


def test_another_tokenizer_of_the_same_size(folder, tmp_path):
    path = tiny.write(tmp_path, "llama") / "tokenizer.json"
    stored = json.loads(path.read_text())
    vocab = stored["model"]["vocab"]
    vocab["A"], vocab["B"] = vocab["B"], vocab["A"]
    path.write_text(json.dumps(stored))
    with pytest.raises(CheckpointError, match="vocabulary is another: only one has 'A'"):
        pdecode.load(folder, draft=tmp_path)


def test_what_cannot_be_a_draft_or_take_one(folder, diffusion_folder, tmp_path):
    with pytest.raises(CheckpointError, match="a draft must be causal"):
        pdecode.load(folder, draft=diffusion_folder)
    with pytest.raises(SettingError, match="cannot take a draft"):
        pdecode.load(diffusion_folder, draft=folder)
    with pytest.raises(CheckpointError, match="is a drafter, not a model"):
        pdecode.load(FORMATS["z-lab DFlash"].write(tmp_path))
    with pytest.raises(CheckpointError, match="does not exist"):
        pdecode.load(folder, draft=tmp_path / "nothing")
    with pytest.raises(SettingError, match="draft_weights needs a draft"):
        pdecode.load(folder, draft_weights="int8")


@pytest.mark.parametrize("name", ["small model", "speculators DSpark"])
def test_a_draft_has_its_own_weight_type(drafted, name):
    for weights, draft_weights in (("int8", "auto"), ("auto", "int8")):
        model = drafted(name, weights=weights, draft_weights=draft_weights).model
        layers = model.layers, model.draft.weights_read(model)[0]
        assert [own[0].mlp.up.weight.dtype == np.int8 for own in layers] == [weights == "int8", draft_weights == "int8"]
