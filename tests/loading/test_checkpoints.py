import json
import shutil
import sys

import jax
import numpy as np
import oracle
import pytest
import tiny
from reference_logits import transformers_logits
from safetensors.numpy import load_file, save_file

import pdecode
from pdecode import CheckpointError, load

UP = "model.layers.1.mlp.up_proj.weight"


def assert_same(first, second):
    assert jax.tree.structure(first.model) == jax.tree.structure(second.model)
    jax.tree.map(np.testing.assert_array_equal, first.model, second.model)


def test_shards_and_harmless_extras(tmp_path, lm):
    tensors = tiny.weights("llama") | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}
    (tiny.write(tmp_path, "llama", tokenizer=False) / "model.safetensors").unlink()
    files = {name: f"model-{at % 3}.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    assert_same(load(tmp_path), lm)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match="lacks the shard model-1"):
        load(tmp_path)


def test_a_tied_config_with_a_head_in_the_file(tmp_path, lm):
    tensors = tiny.weights("llama")
    assert_same(load(tiny.write(tmp_path, "llama", tensors, tokenizer=False, tie_word_embeddings=True)), lm)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    assert load(tiny.write(tmp_path, "llama", tensors, tokenizer=False, tie_word_embeddings=True)).model.head is None


def test_end_tokens(tmp_path):
    assert load(tiny.write(tmp_path, "llama", tokenizer=False, eos_token_id=None)).model.config.end_tokens == ()
    third = oracle.greedy([5, 6], 3)[2]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, third]}))
    assert len(pdecode.generate(load(tmp_path), [5, 6], method=pdecode.Autoregressive(), max_new_tokens=9).tokens) == 3


@pytest.mark.parametrize(
    "tensors, config, cause",
    [
        ({UP: None}, {}, f"lacks the tensor {UP}"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones(2)}, {}, "does not explain: model.layers.2"),
        ({UP: np.ones((96, 63))}, {}, r"shape \(96, 63\)"),
        ({UP: np.ones((96, 64), np.int8)}, {}, "quantised"),
        ({}, {"quantization_config": {"bits": 4}}, "quantised"),
        ({}, {"model_type": "mamba"}, "'mamba' is not supported"),
        ({}, {"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({}, {"hidden_act": "relu2"}, "relu2"),
        ({}, {"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_bad_checkpoints_name_their_cause(tmp_path, tensors, config, cause):
    tensors = {name: x for name, x in (tiny.weights("llama") | tensors).items() if x is not None}
    with pytest.raises(CheckpointError, match=cause):
        load(tiny.write(tmp_path, "llama", tensors, tokenizer=False, **config))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_truncated_files(folder, tmp_path, file):
    path = shutil.copytree(folder, tmp_path / "copy") / file
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(CheckpointError, match=r"damaged|cannot be"):
        load(path.parent)


@pytest.mark.parametrize(
    "error, cause", [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "Check the spelling")]
)
def test_gated_and_misspelt_names(monkeypatch, error, cause):
    import huggingface_hub

    def refuse(*args, **kwargs):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(CheckpointError, match=cause):
        load("someone/model")
    with pytest.raises(CheckpointError, match="does not exist"):
        load("./no/such/folder")


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    tiny.write(tmp_path, "llada", auto_map={"AutoConfig": "trap.Config", "AutoModel": "trap.Model"})
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert load(tmp_path).tokenizer.encode("a") and not (tmp_path / "ran").exists()


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(tmp_path, lm):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"] | {"vocab_size": 10**12}))
    with pytest.raises(pdecode.SettingError, match="GB on each device"):
        load(tmp_path)
    with pytest.raises(pdecode.SettingError, match="cache for 1 rows"):
        pdecode.generate(tiny.on_device(lm, memory=lm.weight_bytes + 1000), "a")


def test_orbax_round_trip_on_any_mesh(lm, folder, tmp_path):
    pdecode.save(load(folder, mesh="data=2,model=2"), tmp_path / "saved")
    for mesh in (None, "model=8"):
        restored = load(tmp_path / "saved", mesh=mesh)
        assert_same(restored, lm)
    assert len(restored.model.layers[0].mlp.up.weight.addressable_shards[0].data) == 96 // 8
    assert restored.tokenizer.chat_template == tiny.TEMPLATE and restored.identity == lm.identity
    small = load(tmp_path / "saved", weights="int8")
    assert_same(small, load(folder, weights="int8"))
    pdecode.save(small, tmp_path / "saved", overwrite=True)
    assert_same(load(tmp_path / "saved"), small)
    assert small.identity == lm.identity


def test_folders_appear_whole_and_damage_is_named(lm, tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        patch.setattr(type(lm.tokenizer), "save_pretrained", full)
        pdecode.save(lm, tmp_path / "saved")
    assert not list(tmp_path.iterdir())
    pdecode.save(lm, tmp_path / "saved")
    for taken, overwrite in ((tmp_path / "saved", False), (tmp_path, True)):
        with pytest.raises(CheckpointError, match="already exists"):
            pdecode.save(lm, taken, overwrite=overwrite)
    largest = max((tmp_path / "saved" / "arrays").rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(CheckpointError, match="damaged"):
        load(tmp_path / "saved")
    (tmp_path / "saved" / "pdecode.json").write_text('{"format": "model", "version": 99}')
    with pytest.raises(CheckpointError, match="Upgrade pdecode"):
        load(tmp_path / "saved")


@pytest.mark.parametrize("family", ["llama3", "gpt2", "llada"])
def test_export_gives_back_the_tensors(tmp_path, family):
    lm = load(tiny.write(tmp_path / "in", family, tokenizer=False, auto_map={"AutoModel": "own.Model"}))
    if family == "llada":
        with pytest.raises(CheckpointError, match="needs the code"):
            pdecode.save(lm, tmp_path / "out", to="hf")
    (tmp_path / "in" / "own.py").write_text("raise SystemExit")
    pdecode.save(lm, tmp_path / "out", to="hf")
    assert (tmp_path / "out" / "own.py").exists() == (family == "llada")
    written = load_file(tmp_path / "out" / "model.safetensors")
    np.testing.assert_equal({name.removeprefix("transformer."): x for name, x in written.items()}, tiny.weights(family))


@pytest.mark.full
def test_transformers_loads_a_merged_lora(lm, tmp_path, monkeypatch):
    trained = pdecode.train(lm, tiny.alphabet_rows(), tmp_path / "adapter", steps=5, learning_rate=0.01).lm
    monkeypatch.setattr(sys.modules["pdecode.loading.save"], "_SHARD_BYTES", 200_000)
    pdecode.save(trained, tmp_path / "merged", to="hf")
    theirs = np.log(oracle.softmax(transformers_logits(tmp_path / "merged", tiny.PROBE)))[range(39), tiny.PROBE[1:]]
    np.testing.assert_allclose(pdecode.score(trained.model, [tiny.PROBE], [40])[0, 1:], theirs, atol=1e-3)
    assert np.abs(pdecode.score(lm.model, [tiny.PROBE], [40])[0, 1:] - theirs).max() > 0.1


@pytest.mark.full
def test_bin_files(tmp_path, lm):
    import torch

    (tiny.write(tmp_path, "llama", tokenizer=False) / "model.safetensors").unlink()
    torch.save({name: torch.tensor(x) for name, x in tiny.weights("llama").items()}, tmp_path / "pytorch_model.bin")
    assert_same(load(tmp_path), lm)


def test_bin_files_without_pytorch(tmp_path, monkeypatch):
    (tiny.write(tmp_path, "llama", tokenizer=False) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match="needs PyTorch"):
        load(tmp_path)


@pytest.mark.parametrize("has_config", [True, False])
def test_a_mirror_is_asked_for_the_commit_that_it_serves(folder, monkeypatch, has_config):
    import huggingface_hub

    def one_file(name, file, **_):
        if not has_config:
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return f"snapshots/served/{file}"

    asked = set()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", one_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, revision, **__: asked.add(revision) or folder)
    load("someone/model")
    assert asked == {"served" if has_config else None}


def test_a_revision_a_subfolder_and_a_token_reach_the_hub(folder, lm, monkeypatch):
    import huggingface_hub

    def no_config(name, file, **_):
        raise huggingface_hub.errors.EntryNotFoundError(file)

    def snapshot(name, revision, token, allow_patterns, ignore_patterns):
        files = ["config.json", f"{folder.name}/config.json", f"{folder.name}/onnx/config.json"]
        chosen = huggingface_hub.utils.filter_repo_objects(
            files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        )
        assert (revision, token, list(chosen)) == ("v2", "secret", files[1:2])
        return folder.parent

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", no_config)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    found = load("someone/model", revision="v2", subfolder=folder.name, token="secret")
    assert_same(found, lm)
    assert json.dumps(found.name) == '"someone/model"' and "secret" not in repr(found)
    assert_same(load(folder.parent, subfolder=folder.name), lm)
    with pytest.raises(pdecode.SettingError, match="is a folder"):
        load(folder, revision="v2")


@pytest.mark.parametrize("scaling", [{"type": "yarn", "original_max_position_embeddings": 32}, {"type": "linear"}])
def test_stretched_positions_lengthen_the_context(tmp_path, scaling):
    changes = {"max_position_embeddings": 32, "rope_scaling": scaling | {"factor": 4.0}}
    lm = load(tiny.write(tmp_path, "llama", tokenizer=False, **changes))
    assert lm.model.config.max_model_len == 128 and np.isfinite(pdecode.score(lm, [tiny.PROBE], [40])).all()
