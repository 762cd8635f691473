"""Checkpoints in the forms in which they are published, and what is fetched of them."""

import json
import shutil

import fsspec
import huggingface_hub
import jax
import numpy as np
import pytest
import tiny
import tiny_quantised
from safetensors.numpy import load_file, save_file
from tiny_drafts import FORMATS

import pdecode
from pdecode import CheckpointError, load
from pdecode.models import named_arrays, named_linears
from pdecode.ops import gathered

pytestmark = pytest.mark.filterwarnings("ignore:Only the weights", "ignore:.* is multimodal")
UP = "model.layers.1.mlp.up_proj.weight"
COMMIT = "a" * 40


def assert_same_weights(first, second):
    def dense(model):
        return {name: np.asarray(gathered(matrix)) for name, matrix in named_linears(model).items()}

    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-6), dense(first.model), dense(second.model))


def sharded(folder, files=("layers-0.safetensors", "more/model_[mtp].safetensors")):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: files[at % len(files)] for at, name in enumerate(tensors)}
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def files_in(folder):
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub / NAME` as "someone/NAME". What has been fetched lies in `hub / "cache"`."""

    def snapshot(name, allow_patterns, ignore_patterns, **_):
        source, copy = (tmp_path / part / name.partition("/")[2] for part in ("", "cache"))
        filters = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in huggingface_hub.utils.filter_repo_objects(files_in(source), **filters):
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, copy / file)
        return copy

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, **_: f"{COMMIT}/{file}")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return tmp_path


def fetched_weights(hub):
    return sorted(file for file in files_in(hub / "cache") if file.endswith(".safetensors"))


@pytest.mark.parametrize(
    "files", [("layers-0.safetensors", "more/[mtp].safetensors"), ("model.safetensors", "b.safetensors")]
)
def test_the_index_decides_what_is_fetched(hub, lm, files, monkeypatch):
    folder = sharded(tiny.write(hub / "model", "llama", tokenizer=False), files)
    (folder / "model-unlisted.safetensors").write_text("large")
    assert_same_weights(load("someone/model"), lm)
    assert fetched_weights(hub) == sorted(f"model/{file}" for file in files)
    monkeypatch.setenv("XDG_CACHE_HOME", str(hub / "own"))
    for file in files_in(folder):
        fsspec.filesystem("memory").pipe_file(f"/{hub.name}/{file}", (folder / file).read_bytes())
    assert_same_weights(load(f"memory://{hub.name}"), lm)


def test_an_index_that_was_left_over_gives_way_to_the_single_file(hub, lm):
    folder = tiny.write(hub / "model", "llama", tokenizer=False)
    places = dict.fromkeys(tiny.weights("llama"), "gone.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_weights(load("someone/model"), lm)


@pytest.mark.parametrize(
    "tensors, files, options, cause",
    [
        ({UP: None}, {}, {}, f"lacks the tensor {UP}"),
        ({"lm_head.weight": None}, {}, {}, "lacks the tensor lm_head"),
        ({f"{UP}_scale": np.ones(1)}, {}, {}, "does not explain.*weight_scale"),
        ({}, {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}, {}, "ModelOpt to NVFP4"),
        ({}, {"quantize_config.json": {"bits": 3}}, {}, "'gptq' with 3 bits"),
        (
            {},
            {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}},
            {"weights": "int8"},
            "already quantised",
        ),
        ({}, {}, {"draft": "someone/drafter"}, "cannot serve.*reads the target's layer"),
    ],
    ids=range(7),
)
def test_a_refusal_comes_before_any_weights_are_fetched(hub, tensors, files, options, cause):
    tensors = {name: x for name, x in (tiny.weights("llama") | tensors).items() if x is not None}
    folder = sharded(tiny.write(hub / "model", "llama", tensors, tokenizer=False))
    FORMATS["SpecForge EAGLE-3"].write(hub / "drafter")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    with pytest.raises(pdecode.PdecodeError, match=cause):
        load("someone/model", **options)
    assert fetched_weights(hub) == []


def test_a_download_that_times_out_is_named(hub, monkeypatch):
    class ReadTimeout(Exception):
        pass

    def small_files_only(name, allow_patterns, **options):
        if "model.safetensors" in allow_patterns:
            raise ReadTimeout("The read operation timed out")
        return snapshot(name, allow_patterns, **options)

    snapshot, _ = huggingface_hub.snapshot_download, tiny.write(hub / "model", "llama", tokenizer=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", small_files_only)
    with pytest.raises(CheckpointError, match=r"could not be downloaded.*timed out"):
        load("someone/model")


@pytest.mark.parametrize(
    "unfetched", ["LICENSE.txt", "chat_template.json", "chat_template.jinja", "layers-0.safetensors"]
)
def test_offline_in_a_cache_that_transformers_filled(tmp_path, lm, monkeypatch, unfetched):
    """The hub's own client reads the cache, whose list of the repository's files names some that are not there."""
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    repository = tmp_path / "models--someone--model"
    folder = sharded(tiny.write(repository / "snapshots" / COMMIT, "llama"), ("layers-0.safetensors", "b.safetensors"))
    listed = {
        name: trees.TreeCacheEntry(size=1, blob_id=COMMIT) for name in (*files_in(folder), "merges.txt", unfetched)
    }
    trees.write_tree_cache(str(repository), COMMIT, listed)
    (folder / unfetched).unlink(missing_ok=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if unfetched in ("LICENSE.txt", "chat_template.json"):
        assert_same_weights(load("someone/model"), lm)
    else:
        with pytest.raises(CheckpointError, match="could not be downloaded"):
            load("someone/model")


@pytest.mark.parametrize("kind, stored", [("gptq", 7), ("gptq", 8), ("gptq_v2", 7), ("gptq_v2", 8)])
def test_symmetric_gptq_has_its_zero_in_the_middle(tmp_path, kind, stored):
    rng, tensors = np.random.default_rng(0), tiny.weights("llama")
    codes, scales = rng.integers(16, size=tensors.pop(UP).shape), np.float16(rng.uniform(0.1, 0.3, (1, 96)))
    parts = {"qweight": tiny_quantised.words(codes, 4).T.copy(), "scales": scales}
    parts["qzeros"] = tiny_quantised.words(np.full((1, 96), stored), 4)
    tensors |= {UP.replace("weight", name): x for name, x in parts.items()}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": kind, "sym": True}
    lm = load(tiny.write(tmp_path, "llama", tensors, tokenizer=False, quantization_config=settings))
    np.testing.assert_allclose(gathered(lm.model.layers[1].mlp.up), (codes - 8) * np.float32(scales.T), rtol=1e-6)


@pytest.mark.parametrize("by_row", [False, True])
def test_modelopts_fp8_is_known_by_its_own_file(tmp_path, by_row):
    tensors, scale = tiny.weights("llama"), np.float32(np.linspace(1, 2, 96) if by_row else 0.5)
    codes = tensors[UP].astype(jax.numpy.float8_e4m3fn)
    tensors |= {UP: codes, f"{UP}_scale": np.array(scale), UP.replace("weight", "input_scale"): np.ones(())}
    folder = tiny.write(tmp_path, "llama", tensors | {"model.layers.0.self_attn.k_proj.k_scale": np.ones(())})
    settings = {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN" if by_row else "FP8", "kv_cache_quant_algo": "FP8"}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    pdecode.save(load(folder), tmp_path / "saved")
    matrix = load(tmp_path / "saved").model.layers[1].mlp.up
    np.testing.assert_allclose(gathered(matrix), np.float32(codes) * np.reshape(scale, (-1, 1)), rtol=1e-6)
    assert matrix.weight.dtype.itemsize == 1


def one_tensor_each(tensors, containing):
    """Returns the tensors, with fused experts taken apart where their name has this part."""
    apart = {}
    for name, array in tensors.items():
        block, _, kind = name.rpartition(".")
        if not block.endswith("experts") or containing not in name:
            apart[name] = array
            continue
        for expert, own in enumerate(array):
            parts = zip(("gate_proj", "up_proj"), np.split(own, 2)) if kind == "gate_up_proj" else [(kind, own)]
            apart |= {f"{block}.{expert}.{part}.weight": x.copy() for part, x in parts}
    return apart


def fused(tensors, containing):
    together = {name: x for name, x in tensors.items() if ".experts." not in name or containing not in name}
    for block in {name.partition(".experts.")[0] for name in tensors.keys() - together.keys()}:
        gate, up, down = (
            np.stack(
                [
                    x
                    for name, x in sorted(tensors.items(), key=lambda item: (len(item[0]), item[0]))
                    if name.startswith(f"{block}.experts.") and kind in name
                ]
            )
            for kind in ("gate_proj", "up_proj", "down_proj")
        )
        together |= {f"{block}.experts.gate_up_proj": np.hstack([gate, up]), f"{block}.experts.down_proj": down}
    return together


def test_each_layer_may_store_its_experts_in_its_own_form(tmp_path):
    tensors = tiny.weights("gemma4_moe")
    usual = load(tiny.write(tmp_path / "usual", "gemma4_moe", tokenizer=False))
    mixed = tiny.write(tmp_path / "mixed", "gemma4_moe", one_tensor_each(tensors, "layers.1"), tokenizer=False)
    assert_same_weights(load(sharded(mixed)), usual)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_fused_experts_beside_a_head_with_a_tensor_for_each(tmp_path, family):
    tensors = tiny.weights(family) | tiny.head_weights(family)
    usual = load(tiny.write(tmp_path / "usual", family, tensors, tokenizer=False), draft="native")
    mixed = sharded(tiny.write(tmp_path / "mixed", family, fused(tensors, "model."), tokenizer=False))
    np.testing.assert_equal(*(jax.device_get(named_arrays(x.model)) for x in (load(mixed, draft="native"), usual)))


@pytest.mark.parametrize("symmetric", [True, False])
def test_fused_experts_in_packed_codes(tmp_path, symmetric):
    rng, plain, packed = np.random.default_rng(0), tiny.weights("gemma4_moe"), {}
    settings = tiny_quantised.compressed(
        "pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=symmetric
    )
    for name, array in plain.items():
        if ".experts." not in name:
            packed[name] = array
            continue
        parts, dense = zip(*(tiny_quantised.matrix(rng, settings, "weight", own.shape) for own in array))
        packed |= {name + part.removeprefix("weight"): np.stack([own[part] for own in parts]) for part in parts[0]}
        plain[name] = np.float32(dense)
    folder = sharded(
        tiny.write(tmp_path / "packed", "gemma4_moe", packed, tokenizer=False, quantization_config=settings)
    )
    assert_same_weights(load(folder), load(tiny.write(tmp_path / "plain", "gemma4_moe", plain, tokenizer=False)))


@pytest.mark.parametrize("family, inputs_first", [("qwen3", False), ("qwen3_moe", True), ("qwen3_moe", False)])
def test_qwen3_vl_is_qwen3_without_its_images(tmp_path, family, inputs_first):
    tensors = {
        name.replace("model.", "model.language_model."): x for name, x in fused(tiny.weights(family), "").items()
    }
    tensors = {name: x.mT.copy() if inputs_first and x.ndim == 3 else x for name, x in tensors.items()}
    folder = tiny.write(
        tmp_path / "in", family, tensors | {"model.visual.blocks.0.weight": np.ones(1)}, tokenizer=False
    )
    wrapper, text = family.replace("qwen3", "qwen3_vl"), dict(tiny.CONFIGS[family])
    text |= {"model_type": f"{wrapper}_text", "rope_theta": 1e4}
    text["rope_parameters"] = {"rope_type": "default", **text.get("rope_parameters", {}), "mrope_section": [4, 2, 2]}
    (folder / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text}))
    pdecode.save(load(sharded(folder)), tmp_path / "out", to="hf")
    lm, alone = (
        load(tmp_path / "out"),
        load(tiny.write(tmp_path / "text", family, tokenizer=False, norm_topk_prob=True)),
    )
    assert_same_weights(lm, alone)
    assert lm.config["model_type"] == family and lm.model.config.ropes == alone.model.config.ropes
    assert lm.model.config.moe.renormalize


def test_rope_settings_are_found_wherever_they_stand(tmp_path):
    def ropes(family, **changes):
        return load(tiny.write(tmp_path, family, tokenizer=False, **changes)).model.config.ropes

    yarn = tiny.CONFIGS["olmo3"]["rope_scaling"]
    by_kind = {"full_attention": yarn, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    sliding, full = ropes("olmo3", rope_scaling=None, rope_parameters=by_kind)
    assert (sliding.scaling, full.scaling) == ("default", "yarn")
    assert (
        ropes("olmo3", rope_scaling=None, rope_parameters=yarn)
        == ropes("olmo3", rope_scaling=by_kind)
        == (sliding, full)
    )
    assert ropes("llama", rope_parameters={"full_attention": yarn}) == (full, full)
    assert ropes("mistral", rope_scaling={"type": "linear", "factor": 2})[0].theta == 300
    with pytest.raises(CheckpointError, match="its own RoPE"):
        ropes("llama", rope_parameters=by_kind)


def test_a_tied_matrix_may_be_stored_as_the_head_alone(tmp_path):
    tensors = tiny.weights("llama3")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    lm = load(sharded(tiny.write(tmp_path / "head", "llama3", tensors, tokenizer=False)))
    assert_same_weights(lm, load(tiny.write(tmp_path / "usual", "llama3", tokenizer=False)))


def test_a_template_in_the_processors_file_is_used_but_not_by_a_job_that_began_without(tmp_path, lm):
    folder, options = tiny.write(tmp_path / "model", "llama"), {"method": pdecode.Jacobi(2), "max_new_tokens": 8}
    (folder / "chat_template.jinja").unlink()
    pdecode.run_batch(
        plain := load(folder), ["a", "b"], output := tmp_path / "out.jsonl", limit=1, batch_size=2, **options
    )
    manifest = json.loads((path := tmp_path / "out.jsonl.manifest.json").read_text())
    path.write_text(json.dumps(manifest | {"begun in version": 2}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    np.testing.assert_equal(pdecode.encode(own := load(folder), ["a"]), pdecode.encode(lm, ["a"]))
    with pytest.warns(UserWarning, match="goes on without it"):
        pdecode.run_batch(own, ["a", "b"], output, batch_size=2, **options)
    assert [x["stats"]["prompt_tokens"] for x in pdecode.read_records(output)] == [len(plain.tokenizer.encode("a"))] * 2


@pytest.mark.full
def test_mistrals_pattern_for_words_is_mended(tmp_path):
    """The oracle is mistral-common, from whose own file the published tokenizer was converted."""
    import importlib.resources

    from transformers import AutoTokenizer

    folder = tiny.write(tmp_path / "own", "mistral", tokenizer=False, vocab_size=131_072)
    shutil.copy(importlib.resources.files("mistral_common") / "data" / "tekken_240911.json", folder / "tekken.json")
    text = "'The' DON'T camelCase"
    expected = AutoTokenizer.from_pretrained(folder).encode(text)
    load(folder).tokenizer.save_pretrained(folder)
    (folder / "tekken.json").unlink()
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r"(?i:'t)|[^\p{L}]?\p{L}+|\s+|."}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    assert AutoTokenizer.from_pretrained(folder).encode(text) != expected
    pdecode.save(lm := load(folder), tmp_path / "saved")
    assert lm.tokenizer.encode(text) == load(tmp_path / "saved").tokenizer.encode(text) == expected
