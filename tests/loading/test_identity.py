"""A model's identity covers every weight, and nothing about how they are held."""

import json
import shutil
import stat
import uuid

import numpy as np
import pytest
import tiny

import pdecode
from pdecode import CheckpointError, load
from pdecode.engine import primed

SAMPLES = tiny.ROOT / "tests" / "data" / "formats"
JOB = {"method": pdecode.Jacobi(2), "max_new_tokens": 8, "batch_size": 2}


@pytest.fixture(scope="module")
def twin(made):
    """The tiny Llama but for one weight, outside the rows that a sample hash reads."""
    tensors = tiny.weights("llama")
    tensors["lm_head.weight"][3, 5] += 1
    return made("twin", lambda path: tiny.write(path, "llama", tensors))


def test_one_weight_of_any_array_changes_it(lm):
    arrays = lm.model.arrays()
    changed = [
        lm.with_weights({name: np.asarray(x) + np.eye(1, x.size).reshape(x.shape)}) for name, x in arrays.items()
    ]
    assert len({model.identity for model in [lm, *changed]}) == len(arrays) + 1


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"weights": "int8"}, {"weights": "int4", "mesh": "data=2,model=2"}], ids=str
)
def test_it_is_the_same_however_the_model_is_held(lm, folder, twin, options):
    assert load(folder, **options).identity == lm.identity != load(twin, **options).identity


def test_a_quantised_model_that_was_changed_is_another(folder):
    small = load(folder, weights="int8")
    codes = small.model.arrays()["head.weight"]
    same, other = (
        small.replace(model=small.model.with_arrays({"head.weight": x})) for x in (codes + 0, codes.at[0].set(0))
    )
    assert same.identity == small.identity != other.identity


def test_a_job_does_not_resume_under_a_twin(lm, twin, tmp_path):
    pdecode.run_batch(lm, ["a", "b"], tmp_path / "out.jsonl", limit=1, **JOB)
    with pytest.raises(pdecode.DataError, match="another model"):
        pdecode.run_batch(load(twin), ["a", "b"], tmp_path / "out.jsonl", **JOB)


@pytest.mark.full
def test_neither_does_a_training_run_and_an_adapter_knows_its_base(lm, folder, twin, tmp_path):
    rows, settings = [{"prompt": "a", "completion": "b"}], {"steps": 2, "save_every": 1}
    with pytest.raises(ZeroDivisionError):
        pdecode.train(lm, rows, tmp_path / "adapter", report=lambda _: 1 / 0, **settings)
    with pytest.raises(CheckpointError, match="another model"):
        pdecode.train(load(twin), rows, tmp_path / "adapter", **settings)
    pdecode.train(lm, rows, tmp_path / "adapter", **settings)
    assert load(folder, weights="int8", adapter=tmp_path / "adapter").identity == lm.identity
    with pytest.raises(CheckpointError, match="was trained on"):
        load(twin, adapter=tmp_path / "adapter")


def test_a_model_that_was_stored_quantised_before_identities_takes_a_new_adapter(tmp_path):
    manifest = shutil.copytree(SAMPLES / "model-int8-3", tmp_path / "old") / "pdecode.json"
    facts = json.loads(manifest.read_text())
    del facts["checksum"]
    manifest.write_text(json.dumps(facts | {"version": 1, "identity": facts.pop("source")["sample_hash"]}))
    pdecode.save(load(tmp_path / "old"), tmp_path / "again")
    for name in (tmp_path / "old", tmp_path / "again"):
        assert load(name, adapter=SAMPLES / "adapter-3").model.config.block_size


def test_only_its_owner_can_read_what_the_cache_holds_of_a_model(lm, tmp_path, monkeypatch):
    monkeypatch.setenv("PDECODE_CACHE", str(tmp_path))
    monkeypatch.setattr(primed, "_build", lambda *_: primed.Successors.empty())
    (tmp_path / "downloads").mkdir(0o755)  # as an earlier version left it
    pdecode.save(lm, url := f"memory://{uuid.uuid4().hex}")
    pdecode.prime(load(url))
    made = [tmp_path / "downloads", *tmp_path.glob("downloads/*/*/config.json"), *tmp_path.glob("tables-*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in made] == [0o700, 0o600, 0o600]
