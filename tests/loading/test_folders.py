"""A stored folder comes back as it was, or not at all."""

import dataclasses
import json
import random
import shutil
import uuid
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from fsspec.implementations.memory import MemoryFileSystem
from marks import slow

import pdecode
from pdecode import CheckpointError, load
from pdecode.models import with_linears
from pdecode.ops import Lora

TRAINING = {"steps": 2, "rank": 1, "save_every": 1, "validation": 0}


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def damaged(rng, content):
    """None stands for a file that is gone."""
    at = rng.randrange(len(content))
    digits = [n for n, byte in enumerate(content[:5000]) if chr(byte) in "12345678"] or [at]
    return rng.choice(
        [
            content[:at] + bytes(len(content[at : at + 512])) + content[at + 512 :],
            content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :],
            content[: (digit := rng.choice(digits))] + bytes([content[digit] ^ 3]) + content[digit + 1 :],
            content[:at],
            None,
        ]
    )


@pytest.mark.full
def test_of_200_random_damages_none_loads_with_other_values(lm, tmp_path):
    bare = lm.replace(tokenizer=None)
    pdecode.save(lm, tmp_path / "model")
    pdecode.save(bare, tmp_path / "base")
    pdecode.train(lm, tiny.alphabet_rows(), tmp_path / "adapter", **TRAINING)
    readers = {
        "model": lambda: load(tmp_path / "model").model,
        "adapter": lambda: load(tmp_path / "base", adapter=tmp_path / "adapter").model,
        "index": lambda: pdecode.certified_head(lm, index=tmp_path / "index", measure=False),
    }
    whole, rng, refused = {name: read() for name, read in readers.items()}, random.Random(0), 0
    for name in rng.choices([*readers], k=200):
        files = sorted(path for path in (tmp_path / name).rglob("*") if path.is_file() and path.stat().st_size)
        path = tmp_path / name / "pdecode.json" if rng.random() < 0.3 else rng.choice(files)
        content = path.read_bytes()
        path.unlink() if (bad := damaged(rng, content)) is None else path.write_bytes(bad)
        try:
            assert_same(readers[name](), whole[name])
            assert bad == content or json.loads(bad) == json.loads(content)
        except CheckpointError:
            refused += 1
        path.write_bytes(content)
    assert refused > 180


def test_a_folder_without_its_chat_template_is_refused(lm, tmp_path):
    pdecode.save(lm, tmp_path / "model")
    (tmp_path / "model" / "notes.md").write_text("A file that pdecode did not write does no harm.")
    load(tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").unlink()
    with pytest.raises(CheckpointError, match=r"incomplete: it lacks chat_template\.jinja"):
        load(tmp_path / "model")


def test_whatever_a_model_holds_is_saved_with_it(lm, tmp_path):
    model, rng = lm.model, np.random.default_rng(0)
    lora = Lora(jnp.asarray(rng.normal(size=(3, 64)), "float32"), jnp.asarray(rng.normal(size=(96, 3)), "bfloat16"))
    ropes = tuple(dataclasses.replace(rope, theta=50.0) for rope in model.config.ropes)
    changed = with_linears(
        tiny.configured(model, ropes=ropes, windows=(None, 9), end_tokens=(7,)),
        {
            "embedding": model.embedding.replace(weight=model.embedding.weight.astype("bfloat16")),
            "layers.1.up": model.layers[1].mlp.up.replace(lora=lora),
        },
    )
    pdecode.save(lm.replace(model=changed), tmp_path / "saved")
    assert_same(load(tmp_path / "saved").model, changed)
    with pytest.raises(CheckpointError, match="ropes is not what its config"):
        pdecode.save(lm.replace(model=changed), tmp_path / "hf", to="hf")
    biased = model.replace(head=model.head.replace(bias=jnp.ones(tiny.VOCAB)))
    with pytest.raises(CheckpointError, match=r"cannot be stored: its array head\.bias"):
        pdecode.save(lm.replace(model=biased), tmp_path / "biased")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


@pytest.fixture(params=["memory", *slow("s3")])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pdecode.loading.storage.cache_folder", lambda: tmp_path / "cache")
    yield f"memory://{uuid.uuid4().hex}" if request.param == "memory" else request.getfixturevalue("s3")
    assert [path.name for path in tmp_path.iterdir()] in ([], ["cache"])


def test_models_and_indexes_are_stored_at_a_url(lm, url):
    pdecode.save(lm, f"{url}/model")
    pdecode.save(lm, Path(f"{url}/hf"), to="hf")
    for name in ("model", "hf"):
        assert_same(load(f"{url}/{name}").model, lm.model)
    with pytest.raises(CheckpointError, match="already exists"):
        pdecode.save(lm, f"{url}/model", overwrite=True)
    assert_same(*(pdecode.certified_head(lm, index=f"{url}/index", measure=False) for _ in "12"))
    with fsspec.open(f"{url}/model/config.json", "w") as file:
        json.dump(tiny.CONFIGS["llama"] | {"rope_theta": 5.0}, file)
    with pytest.raises(CheckpointError, match=r"config\.json is not as it was written"):
        load(f"{url}/model")


def test_a_training_run_resumes_from_a_url(lm, url):
    def die(entry):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pdecode.train(lm, tiny.alphabet_rows(), f"{url}/adapter", report=die, **TRAINING)
    seen = []
    trained = pdecode.train(lm, tiny.alphabet_rows(), f"{url}/adapter", report=seen.append, **TRAINING)
    assert [entry["step"] for entry in seen] == [2]
    assert_same(load(f"{url}/adapter").model, trained.lm.model)
    assert not fsspec.url_to_fs(url)[0].find(f"{url}/adapter.resume")


def test_an_upload_that_breaks_off_leaves_no_model(lm, tmp_path, monkeypatch):
    url, put = f"memory://{uuid.uuid4().hex}", MemoryFileSystem.put_file
    monkeypatch.setattr("pdecode.loading.storage.cache_folder", lambda: tmp_path)

    def failing(filesystem, source, target):
        if target.endswith("tokenizer.json"):
            raise ConnectionError("reset")
        put(filesystem, source, target)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="could not be written: reset"):
        patch.setattr(MemoryFileSystem, "put_file", failing)
        pdecode.save(lm, url, to="hf")
    with pytest.raises(CheckpointError, match="not written to the end"):
        load(url)
    (memory := MemoryFileSystem()).pipe_file(f"{url}/mine.json", b"{}")
    with pytest.raises(CheckpointError, match="already exists"):
        pdecode.save(lm, url)
    memory.rm_file(f"{url}/mine.json")
    pdecode.save(lm, url)
    assert not memory.exists(f"{url}/model.safetensors")
    assert_same(load(url).model, lm.model)
    for other, cause in (("nowhere://bucket/x", "Protocol not known"), ("http://127.0.0.1/x", "web address")):
        with pytest.raises(CheckpointError, match=cause):
            pdecode.save(lm, other)


def test_a_folder_survives_being_moved(lm, tmp_path):
    pdecode.save(lm, tmp_path / "here")
    assert_same(load(shutil.move(tmp_path / "here", tmp_path / "there [1]")).model, lm.model)
