"""Several samples of a row, order, Parquet, and inputs that come from Python."""

import io
import json
import tracemalloc
import types

import jax
import pandas
import pyarrow.parquet
import pytest

import pdecode
from pdecode import DataError, Sampling, read_records, run_batch
from pdecode.batch import lease, parts_sink, tables, worker
from pdecode.batch.inputs import InputOptions, JobInputs
from pdecode.batch.listed import Listed
from pdecode.batch.terms import Terms

OPTIONS = {"method": pdecode.Jacobi(2), "sampling": Sampling(1.0), "max_new_tokens": 8, "batch_size": 2, "seed": 1}
LIMITS = [1 + 5 * row % 8 for row in range(9)]  # the longest run first, so rows end out of order
ROWS = [{"prompt": f"row {row}", "max_new_tokens": limit} for row, limit in enumerate(LIMITS)]
OUTPUTS = ["out.jsonl", "parts", "out.parquet", "parts.parquet/"]


@pytest.fixture(scope="module")
def expected(lm):
    results = pdecode.generate_batch(lm, [row["prompt"] for row in ROWS], n=3, **OPTIONS | {"max_new_tokens": LIMITS})
    return [(at // 3, at % 3, result.tokens) for at, result in enumerate(results)]


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)


def samples(records):
    return [(record["row"], record["sample"], list(record["tokens"])) for record in records]


def as_others_read_it(output):
    """Without pdecode. A folder's files are taken in the order of their names."""
    if ".parquet" in output.name:
        return pyarrow.parquet.read_table(output).to_pylist()
    files = sorted(output.glob("*.jsonl")) if output.is_dir() else [output]
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize("name", OUTPUTS)
def test_ordered_samples_after_a_death_a_failure_and_a_retry(lm, tmp_path, name, expected, monkeypatch):
    class Death(BaseException):
        pass

    def troubled(core, jobs):
        if any(job[1] == "row 2" for job in jobs):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        for count, event in enumerate(answer(core, jobs)):
            if count == 10 and not deaths:
                deaths.append(1)
                raise Death
            yield event

    def run(**more):
        return run_batch(lm, ROWS, f"{tmp_path}/{name}", n=3, ordered=True, **OPTIONS | more)

    answer, deaths = worker.answer, []
    with monkeypatch.context() as patch:
        patch.setattr(worker, "answer", troubled)
        with pytest.raises(Death):
            run()
        assert [record["row"] for record in read_records(f"{tmp_path}/{name}")][:7] == [0, 0, 0, 1, 1, 1, 2]
        assert run().failed == 1
    assert [record["row"] for record in as_others_read_it(tmp_path / name)][5:8] == [1, 2, 3]
    summary = run(retry_failed=True)
    assert (summary.written, summary.records, run().written) == (1, 3, 0)
    assert samples(read_records(f"{tmp_path}/{name}")) == samples(as_others_read_it(tmp_path / name)) == expected
    for change, cause in (({"n": 2}, "n"), ({"ordered": False}, "order"), ({"banned": ["a"]}, "banned")):
        with pytest.raises(DataError, match=f"another {cause}"):
            run_batch(lm, ROWS, f"{tmp_path}/{name}", **{"n": 3, "ordered": True, **OPTIONS, **change})


def test_a_kill_between_the_samples_of_a_row(lm, tmp_path, expected):
    output = tmp_path / "out.jsonl"
    run_batch(lm, ROWS, output, n=3, **OPTIONS)
    lines = output.read_bytes().splitlines(keepends=True)
    assert samples(read_records(output)) != expected
    for count, torn in ((1, b""), (4, lines[4][:9]), (5, b""), (6, b"")):
        output.write_bytes(b"".join(lines[:count]) + torn)
        assert len(list(read_records(output))) == count // 3 * 3
        assert run_batch(lm, ROWS, output, n=3, **OPTIONS).resumed == count // 3
        assert sorted(samples(as_others_read_it(output))) == expected


def test_a_rows_own_n(lm, tmp_path):
    rows = [{"prompt": "a", "n": 3, "sample": "kept"}, {"prompt": "a", "n": "2"}, {"prompt": "a"}]
    rows += [{"prompt": "a", "n": 2, "seed": 7}, {"prompt": "a", "n": 0}, {"prompt": "a", "n": 10**6}]
    assert run_batch(lm, rows, tmp_path / "out", ordered=True, keep=["sample"], **OPTIONS).failed == 2
    good = list(read_records(tmp_path / "out"))[:-2]
    assert [(r["sample"], r["samples"]) for r in good] == [(k, n) for n in (3, 2, 1, 2) for k in range(n)]
    assert len({record["seed"] for record in good}) == 8 and good[0]["input_sample"] == "kept"
    alone = pdecode.generate_batch(lm, ["a"], n=2, seeds=[7], **OPTIONS | {"seed": None})
    assert [record["tokens"] for record in good[-2:]] == [result.tokens for result in alone]


@pytest.mark.parametrize("name", ["parts", "parts.parquet/"])
def test_hosts_keep_the_order_and_resume_in_another_number(lm, tmp_path, name, expected, monkeypatch):
    monkeypatch.setattr(parts_sink, "_PART_RECORDS", 4)
    for host, hosts in ((1, 3), (1, 2), (0, 2)):
        run_batch(lm, ROWS, f"{tmp_path}/{name}", n=3, ordered=True, host=host, hosts=hosts, **OPTIONS)
    assert samples(as_others_read_it(tmp_path / name)) == expected


def test_order_holds_back_one_window_at_most(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_WINDOW_BATCHES", 2)
    answer, behind = worker.answer, []

    def watched(core, jobs):
        behind.append(jobs[0][0][0] - len(list(read_records(tmp_path / "out.jsonl"))))
        return answer(core, jobs)

    monkeypatch.setattr(worker, "answer", watched)
    run_batch(lm, ROWS, tmp_path / "out.jsonl", ordered=True, **OPTIONS)
    assert behind == [0, 0, 0]


def test_parquet_has_a_place_for_every_field_of_a_result():
    stats, point = pdecode.Stats(*range(1, 10), "plain"), pdecode.Point("Tea", "Tea: hot", [3], "stop", (1, 2))
    more = {"reasoning": "b", "valid": True, "logprobs": [-1.0], "points": [point], "notes": ["note"]}
    result = pdecode.Result(text="a", tokens=[1], finish_reason="stop", seed=7, stats=stats, **more)
    record, file = json.loads(json.dumps({"id": 0, "row": 0, **result.to_dict()})), io.BytesIO()
    sink = types.SimpleNamespace(read_note=lambda _: None, write_note=lambda *_: None)
    tables.Table(sink, JobInputs(["a"], InputOptions(), Terms.of(None))).write([record], file)
    assert list(tables.read(file, "")) == [record]


def test_parquet_holds_what_jsonl_holds(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("pdecode.batch.tables._AT_ONCE", 2)
    columns = {
        "id": ["a", "b", "c", "d"],
        "score": [1, 2, None, 2.5],
        "meta": [{"tags": []}, None, {"tags": ["x"]}, {"tags": None}],
        "mixed": [1, "one", [1], None],
        "huge": [2**62 + 1, 1, 0.5, 1],
        "hollow": [{}, {}, {}, {}],
        "broken": ["\ud800", "", "", ""],
    }
    rows = [dict(zip(columns, values), prompt="a") for values in zip(*columns.values())]
    rows[1] |= {"top_logprobs": 2, "prompt_logprobs": True, "seed": 2**64 - 1}
    rows[2] |= {"prompt": None}
    for name, limit in (("out.jsonl", None), ("out.parquet", 2), ("out.parquet", None)):
        run_batch(lm, rows, tmp_path / name, keep=list(columns)[1:], ordered=True, limit=limit, **OPTIONS)
    assert sorted(path.name for path in tmp_path.glob("out.parquet*") if "lock" not in path.name) == [
        f"out.parquet{end}" for end in ("", ".columns.json", ".manifest.json", ".rows.json")
    ]
    frame = pandas.read_parquet(tmp_path / "out.parquet")
    assert frame["mixed"].tolist()[:3] == ["1", "one", "[1]"] and frame["huge"][0] == str(2**62 + 1)
    assert frame["top_logprobs"][1][0][0].keys() == {"token", "logprob"} and frame["broken"][0] == "\\ud800"
    for plain, table in zip(*(read_records(tmp_path / name) for name in ("out.jsonl", "out.parquet")), strict=True):
        assert plain.keys() == table.keys() and (plain["stats"] or {}).keys() == (table["stats"] or {}).keys()
        differing = {key for key in plain if plain[key] != table[key]}
        assert differing <= {"mixed", "huge", "hollow", "broken", "stats", "logprobs", "top_logprobs"}

    (tmp_path / "out.parquet").write_bytes((tmp_path / "out.parquet").read_bytes()[:-9])
    with pytest.raises(DataError, match="damaged"):
        run_batch(lm, rows, tmp_path / "out.parquet", keep=list(columns)[1:], ordered=True, **OPTIONS)
    (tmp_path / "out.parquet").unlink()
    assert run_batch(lm, ["a new job"], tmp_path / "out.parquet", **OPTIONS).written == 1
    frame.to_parquet(tmp_path / "own.parquet")
    with pytest.raises(DataError, match="no manifest"):
        run_batch(lm, rows, tmp_path / "own.parquet", **OPTIONS)


def test_an_iterable_resumes_as_the_list_does(lm, tmp_path, expected):
    for source, limit in ((iter(ROWS), 2), (ROWS, 4), ((row for row in ROWS), None)):
        run_batch(lm, source, tmp_path / "out.jsonl", n=3, limit=limit, **OPTIONS)
    assert sorted(samples(read_records(tmp_path / "out.jsonl"))) == expected


def test_an_iterable_is_not_held_in_memory():
    tracemalloc.start()
    try:
        listed = Listed(f"{row:10000}" for row in range(2000))
        assert [sum(1 for _ in listed.rows()) for _ in range(2)] == [2000, 2000]
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.full
def test_hugging_faces_datasets_in_and_out(lm, tmp_path, expected):
    import datasets

    data = datasets.Dataset.from_list(ROWS)
    for source, limit in ((data, 2), (data.to_iterable_dataset(), None)):
        run_batch(lm, source, tmp_path / "out.parquet", n=3, ordered=True, limit=limit, **OPTIONS)
    run_batch(lm, data.with_format("numpy"), tmp_path / "numpy.jsonl", n=3, ordered=True, **OPTIONS)
    loaded = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=str(tmp_path / "cache"))
    assert samples(loaded) == samples(read_records(tmp_path / "numpy.jsonl")) == expected
    with pytest.raises(DataError, match="one of its splits"):
        run_batch(lm, datasets.DatasetDict(train=data), tmp_path / "other", **OPTIONS)
