"""Records whose constraint was not met are counted, and can be run again under a higher limit."""

import json
import re

import pytest

import pdecode
from pdecode import DataError, read_records, run_batch
from pdecode.batch import lease

OPTIONS = {"method": pdecode.Jacobi(2), "sampling": pdecode.Sampling(1.0), "batch_size": 2, "seed": 1}
ROWS = [{"prompt": "a", "regex": pattern} for pattern in ("[ab]{2}", "[ab]{7}", None, "[ab]{12}", "[ab]{3}")]


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)


@pytest.mark.parametrize("name, ordered", [("o.jsonl", True), ("o.parquet", True), ("o", True), ("o.parquet/", False)])
def test_they_are_counted_and_retried(lm, tmp_path, name, ordered):
    def run(limit, **options):
        summary = run_batch(lm, ROWS, output, max_new_tokens=limit, n=2, ordered=ordered, **OPTIONS, **options)
        return summary.written, summary.failed, summary.incomplete

    output = f"{tmp_path}/{name}"
    assert [run(5), run(5)] == [(5, 0, 4), (0, 0, 4)]
    whole = [record for record in read_records(output) if record["valid"] is not False]
    assert {record["row"] for record in whole} == {0, 2, 4}
    for limit, options in ((9, {}), (4, {"retry_failed": True}), (9, {"retry_failed": True, "system": "a"})):
        with pytest.raises(DataError, match=r"another.*max_new_tokens"):
            run(limit, **options)
    assert [run(9, retry_failed=True), run(9), run(14, retry_failed=True)] == [(2, 0, 2), (0, 0, 2), (1, 0, 0)]
    records = list(read_records(output))
    rows = [record["row"] for record in records]
    assert (rows if ordered else sorted(rows)) == sorted([*range(5)] * 2) and all(x in records for x in whole)
    assert all(re.fullmatch(ROWS[x["row"]]["regex"], x["text"]) for x in records if x["row"] != 2)


def test_a_text_that_fails_its_last_check_is_incomplete_too(lm, tmp_path):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    constraint = pdecode.JsonSchema(twins, strict=False)
    summary = run_batch(lm, ["a"], tmp_path / "out.jsonl", constraint=constraint, max_new_tokens=110, **OPTIONS)
    assert summary.incomplete == 1 and next(read_records(tmp_path / "out.jsonl"))["finish_reason"] == "invalid"


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_closed_records_say_what_the_grammar_wrote(lm, tmp_path, name):
    options = {"constraint": pdecode.Regex("[ab]+!{3}"), "max_new_tokens": 8, "close_in_time": True}
    eager = pdecode.Sampling(logit_bias={lm.tokenizer.vocab["a"]: 99.0})
    assert run_batch(lm, ["a"], tmp_path / name, **OPTIONS | options | {"sampling": eager}).incomplete == 0
    [record] = read_records(tmp_path / name)
    assert (record["text"], record["closing_text"], record["valid"]) == ("aaaaa!!!", "!!!", True)


def test_in_openai_batch_files(lm, tmp_path):
    def run(**options):
        summary = run_batch(lm, lines, tmp_path / "out.jsonl", file_format="openai", **OPTIONS, **options)
        return summary.written, summary.failed, summary.incomplete

    form = {"type": "json_schema", "json_schema": {"schema": {"const": "abcdefgh"}}}
    bodies = [{"prompt": "a", **own} for own in ({"response_format": form}, {}, {"temperature": [0.5]})]
    lines = [{"custom_id": f"{n}", "method": "POST", "url": "/v1/completions", "body": x} for n, x in enumerate(bodies)]
    assert [run(max_new_tokens=4), run(max_new_tokens=4)] == [(3, 1, 1), (0, 1, 1)]
    assert run(max_new_tokens=14, retry_failed=True) == (2, 1, 0)
    [line] = (line for line in read_records(tmp_path / "out.jsonl") if line["custom_id"] == "0")
    assert json.loads(line["response"]["body"]["choices"][0]["text"]) == "abcdefgh"
