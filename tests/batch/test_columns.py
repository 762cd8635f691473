"""Data is data: which columns are settings, what a job says of them, and what its records take from a row."""

import json
import math

import pytest

import pdecode
from pdecode import DataError, Sampling, generate, read_records, run_batch

METHOD = pdecode.Jacobi(2)
OPTIONS = {"method": METHOD, "max_new_tokens": 8, "batch_size": 2, "seed": 1, "ordered": True}
CITIES = [{"city": city, "temperature": 1.5, "system": "metric", "stop": "e", "n": 3, "seed": 4} for city in "ab"]
TEMPLATE = {"template": "Describe {city}.", **OPTIONS}


def tokens_in(output):
    return [record["tokens"] for record in read_records(output)]


def described(lm, **options):
    return [generate(lm, f"Describe {city}.", method=METHOD, max_new_tokens=8, **options).tokens for city in "ab"]


def test_with_a_template_a_column_is_data(lm, tmp_path, capsys):
    run_batch(lm, [row | {"best_of": 9, "max_length": 2} for row in CITIES], tmp_path / "out.jsonl", **TEMPLATE)
    assert tokens_in(tmp_path / "out.jsonl") == described(lm)
    assert "not used: 'best_of', 'max_length', 'n', 'seed', 'stop', 'system', 'temperature'." in capsys.readouterr().err


def test_named_columns_are_settings_and_stay_so(lm, tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    run_batch(lm, CITIES, output, settings=["Temperature", "seed"], limit=1, **TEMPLATE)
    assert (
        "settings: 'seed', 'temperature'. Columns that are not used: 'n', 'stop', 'system'." in capsys.readouterr().err
    )
    for other in (["seed"], ["temperature", "seed", "n"], []):
        with pytest.raises(DataError, match="another choice of settings, namely seed, temperature"):
            run_batch(lm, CITIES, output, settings=other, **TEMPLATE)
    run_batch(lm, CITIES, output, **TEMPLATE)
    assert tokens_in(output) == described(lm, sampling=Sampling(1.5), seed=4) != described(lm)
    for wrong, cause in ((["city"], "'city' is no setting"), (["top_k"], "No row has the column 'top_k'")):
        with pytest.raises(pdecode.PdecodeError, match=cause):
            run_batch(lm, CITIES, tmp_path / "other.jsonl", settings=wrong, **TEMPLATE)


@pytest.mark.parametrize(
    "column, meant",
    [("system_prompt", "system"), ("Max Length", "max_new_tokens"), ("temprature", "temperature"), ("topP", "top_p")],
)
def test_a_near_miss_of_a_setting_is_refused_unless_it_is_data(lm, tmp_path, column, meant):
    rows = [{"prompt": "a", column: "1", "speed": 1, "topic": "b", "step": 2, "n_tokens": 3}]
    with pytest.raises(DataError, match=f"is not a setting, but '{meant}' is"):
        run_batch(lm, rows, tmp_path / "out.jsonl", **OPTIONS)
    for name, remedy in {"kept": {"keep": [column]}, "none": {"settings": []}}.items():
        assert run_batch(lm, rows, tmp_path / f"{name}.jsonl", **remedy, **OPTIONS).failed == 0


def test_a_row_with_nothing_for_its_template_fails(lm, tmp_path):
    rows = [{"a": a, "b": b} for a, b in [("", " \t"), (math.nan, []), ("x", math.nan), ("x", ""), (0, "")]]
    run_batch(lm, rows, tmp_path / "out.jsonl", template="{a} and {b}", **OPTIONS)
    records = list(read_records(tmp_path / "out.jsonl"))
    assert ["is empty" in record.get("error", "") for record in records] == [True, True, False, False, False]
    assert records[2]["tokens"] == records[3]["tokens"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_row_never_gets_another_rows_id(lm, tmp_path, name):
    def found(source, text):
        (tmp_path / source).write_text(text)
        run_batch(lm, tmp_path / source, tmp_path / f"{source}.{name}", keep=["tag"], **OPTIONS)
        return [(record["id"], record["tag"]) for record in read_records(tmp_path / f"{source}.{name}")]

    table = "id,prompt,tag\n2,a,x\n0043,Well, well,y\n3,c,z,surplus\n,d,v\n,e,w\n"
    assert [(own and str(own), tag) for own, tag in found("a.csv", table)] == [
        *zip(["2", "0043", "3", None, "4"], "xyzvw")
    ]
    assert found("b.csv", "prompt,id,tag\na,1,x\nb,c,2,y\n")[1][0] is None
    assert found("c.jsonl", json.dumps({"id": 1, "prompt": "a", "tag": "x"}) + "\n{torn\n") == [(1, "x"), (None, None)]


@pytest.mark.parametrize(
    "pattern, name", [("*.jsonl", "out.jsonl"), ("*", "out.jsonl"), ("*", "out.parquet"), ("**/*", "answers")]
)
def test_a_glob_leaves_out_the_jobs_own_output(lm, tmp_path, monkeypatch, pattern, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for file in ("a.jsonl", "out.jsonl.more.jsonl"):
        (tmp_path / "data" / file).write_text('{"prompt": "a"}\n')
    runs = [run_batch(lm, f"data/{pattern}", tmp_path / "data" / name, limit=n, **OPTIONS) for n in (1, None, None)]
    assert [(run.rows, run.written) for run in runs] == [(1, 1), (2, 1), (2, 0)]
