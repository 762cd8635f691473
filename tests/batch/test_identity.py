"""What a row may set, and what makes two runs one job."""

import dataclasses
import datetime
import json

import pandas
import pytest
import tiny

import pdecode
from pdecode import DataError, Sampling, generate, read_records, run_batch
from pdecode.batch import columns, manifest
from pdecode.batch.terms import Terms

METHOD = pdecode.Jacobi(2)
OPTIONS = {"method": METHOD, "max_new_tokens": 8, "batch_size": 2, "seed": 1}


def records(output):
    return sorted(read_records(output), key=lambda record: record["row"])


def templated(lm, template):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    return lm.replace(tokenizer=tokenizer)


def configured(lm, **changes):
    return lm.replace(model=lm.model.replace(config=lm.model.config.replace(**changes)))


@pytest.mark.parametrize("version, size, router", [(2, 4, "always"), (3, None, "auto")])
def test_a_job_keeps_the_blocks_and_the_router_that_were_the_default_when_it_began(block_lm, version, size, router):
    terms = Terms.of({"version": version, "settings": {"skeleton": {"router": "always"}}})
    options = pdecode.Options(method=pdecode.SetBlock(verify=False), skeleton=pdecode.Skeleton())
    options = manifest.with_first_methods(block_lm, options, terms)
    assert (options.method.block_size, options.skeleton.router) == (size, router)


def test_a_job_with_the_releases_skeleton_prompts_goes_on_with_todays():
    released = json.loads((tiny.ROOT / "tests" / "data" / "formats" / "skeleton-settings-1.json").read_text())
    stored, today = (
        {"settings": {"skeleton": released}, "seed": 0},
        json.loads(json.dumps(vars(pdecode.Skeleton("always")))),
    )
    assert released != today
    manifest.check_same_job(stored, {"skeleton": today}, {}, "out")
    with pytest.raises(pdecode.DataError, match="another skeleton"):
        manifest.check_same_job(stored, {"skeleton": today | {"point_prompt": [["user", "{question}"]]}}, {}, "out")


def test_a_rows_settings_are_honoured(lm, tmp_path):
    plain = generate(lm, "a", method=METHOD, max_new_tokens=8)
    stop = next(text for text in plain.spellings[2:] if text.strip("\ufffd"))
    cases = [
        ({"system": "Be brief."}, {"system": "Be brief."}),
        ({"stop": stop}, {"stop": stop}),
        ({"stop": json.dumps(["never", stop])}, {"stop": stop}),
        ({"max_tokens": "3", "n": 1, "method": "POST"}, {"max_new_tokens": 3}),
        ({"banned": stop}, {"banned": [stop]}),
        ({"bad_words": f"[{plain.tokens[0]}]"}, {"banned": plain.tokens[:1]}),
        ({"frequency_penalty": "-1e3"}, {"sampling": pdecode.Sampling(frequency_penalty=-1e3)}),
        (
            {"logit_bias": '{"2": 99}', "min_tokens": 3.0},
            {"sampling": pdecode.Sampling(logit_bias={2: 99}), "min_new_tokens": 3},
        ),
        ({"logit_bias": [(7, 99.0)]}, {"sampling": pdecode.Sampling(logit_bias={7: 99})}),
        ({"raw": "TRUE"}, {"raw": True}),
        ({"stop_tokens": plain.tokens[1:2]}, {"stop_tokens": plain.tokens[1:2]}),
    ]
    run_batch(lm, [{"prompt": "a", **row} for row, _ in cases], tmp_path / "out", **OPTIONS)
    for record, (_, options) in zip(records(tmp_path / "out"), cases, strict=True):
        alone = generate(lm, "a", **{"method": METHOD, "max_new_tokens": 8, **options})
        assert (record["tokens"], record["text"]) == (alone.tokens, alone.text) and alone.tokens != plain.tokens


@pytest.mark.parametrize(
    "setting", [{"best_of": 2}, {"grammar": "a"}, {"method": "lookahead"}, {"response_format": "a"}]
)
def test_other_settings_are_refused_unless_they_are_data(lm, tmp_path, setting):
    with pytest.raises(DataError, match=f"{min(setting)!r} cannot be set.*--keep"):
        run_batch(lm, [{"prompt": "a", **setting}], tmp_path / "out", **OPTIONS)
    run_batch(lm, [{"prompt": "a", **setting}], tmp_path / "out", keep=[*setting], **OPTIONS)
    assert records(tmp_path / "out")[0].items() >= setting.items()


def test_a_kept_column_is_data_whatever_its_name(lm, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,temperature,text,input_text,seed\nCairo,35,hot,dry,sesame\n")
    run_batch(lm, tmp_path / "in.csv", tmp_path / "out", keep=["temperature", "text", "input_text", "seed"], **OPTIONS)
    [record], greedy = records(tmp_path / "out"), generate(lm, "Cairo", method=METHOD, max_new_tokens=8)
    kept = {"temperature": "35", "input_input_text": "hot", "input_text": "dry", "input_seed": "sesame"}
    assert record.items() >= (kept | {"text": greedy.text, "seed": 1}).items()


@pytest.mark.parametrize("given, temperature", [({}, 1.0), ({"temperature": 0}, 0.0)])
def test_a_rows_cut_off_samples_unless_the_job_says_greedy(lm, tmp_path, given, temperature):
    sampling = Sampling(repetition_penalty=1.1, **given)
    run_batch(lm, [{"prompt": "a", "top_p": 0.95}], tmp_path / "out", sampling=sampling, **OPTIONS)
    meant = Sampling(temperature, top_p=0.95, repetition_penalty=1.1)
    assert (
        records(tmp_path / "out")[0]["tokens"]
        == generate(lm, "a", sampling=meant, method=METHOD, max_new_tokens=8, seed=1).tokens
    )


def test_a_list_of_prompts_or_rows(lm, tmp_path):
    frame = pandas.DataFrame([{"prompt": "b", "top_k": 1}, {"prompt": "c"}])
    run_batch(lm, iter(["a", [5, 6], *frame.to_dict("records")]), tmp_path / "out", **OPTIONS)
    expected = pdecode.generate_batch(lm, ["a", [5, 6], "b", "c"], **OPTIONS)
    assert [record["tokens"] for record in records(tmp_path / "out")] == [result.tokens for result in expected]
    for source, cause in ((frame, "to_dict"), ([__file__], "glob"), (None, "NoneType"), ([], "no rows")):
        with pytest.raises(DataError, match=cause):
            run_batch(lm, source, tmp_path / "other", **OPTIONS)


@pytest.mark.parametrize("name", ["out.jsonl", "parts"])
def test_a_mended_row_is_retried_and_the_rest_stay(lm, tmp_path, name):
    output, rows = tmp_path / name, [{"prompt": "a"}, {"prompt": "b", "top_p": 7}, {"prompt": "c"}]
    assert run_batch(lm, rows, output, **OPTIONS).failed == 1
    first, _, last = records(output)
    mended = [rows[0], {"prompt": "d", "unused": 1}, rows[2] | {"unused": 2}]
    for other, cause in (([{"prompt": "x"}, *mended[1:]], "row 0 has changed"), (mended[:2], "of 3 rows and not 2")):
        with pytest.raises(DataError, match=cause):
            run_batch(lm, other, output, retry_failed=True, **OPTIONS)
    summary = run_batch(lm, mended, output, retry_failed=True, **OPTIONS)
    assert (summary.rows, summary.resumed, summary.failed, summary.written) == (3, 2, 0, 1)
    assert records(output)[::2] == [first, last]
    assert records(output)[1]["tokens"] == generate(lm, "d", method=METHOD, max_new_tokens=8).tokens
    assert run_batch(lm, mended, output, **OPTIONS).written == 0
    with pytest.raises(DataError, match="row 1 has changed"):
        run_batch(lm, rows, output, **OPTIONS)


def test_all_that_shapes_the_output_belongs_to_the_job(lm, tmp_path):
    run_batch(lm, ["a", "b"], tmp_path / "out.jsonl", limit=1, **OPTIONS)
    ropes = tuple(dataclasses.replace(rope, theta=5.0) for rope in lm.model.config.ropes)
    for other, cause in (
        (templated(lm, tiny.TEMPLATE + " "), "chat template"),
        (configured(lm, ropes=ropes), "model's ropes"),
        (configured(lm, end_tokens=(2, 9)), "set of end tokens"),
        (lm.replace(tokenizer=tiny.make_piece_tokenizer("unigram")), "tokenizer"),
    ):
        with pytest.raises(DataError, match=f"another {cause}"):
            run_batch(other, ["a", "b"], tmp_path / "out.jsonl", **OPTIONS)
    pdecode.save(lm, tmp_path / "moved")
    assert run_batch(pdecode.load(tmp_path / "moved"), ["a", "b"], tmp_path / "out.jsonl", **OPTIONS).written == 1
    run_batch(lm, ["a", "b"], tmp_path / "raw.jsonl", limit=1, raw=True, **OPTIONS)
    assert run_batch(templated(lm, "unused"), ["a", "b"], tmp_path / "raw.jsonl", raw=True, **OPTIONS).written == 1


def test_a_job_keeps_its_first_date(lm, tmp_path, monkeypatch):
    dated, first = templated(lm, tiny.TEMPLATE + "{{ strftime_now('%d %b %Y') }}"), datetime.datetime(2001, 2, 3)

    class Earlier(datetime.datetime):
        now = staticmethod(lambda: first)

    with monkeypatch.context() as patch:
        patch.setattr(manifest, "datetime", Earlier)
        run_batch(dated, ["a", "a"], tmp_path / "out", limit=1, **OPTIONS)
    run_batch(dated, ["a", "a"], tmp_path / "out", **OPTIONS)
    then, now = (
        generate(x, "a", method=METHOD, max_new_tokens=8) for x in (templated(lm, tiny.TEMPLATE + "03 Feb 2001"), dated)
    )
    assert [record["tokens"] for record in records(tmp_path / "out")] == [then.tokens] * 2 != [now.tokens] * 2


def test_a_job_keeps_the_defaults_and_the_setting_columns_that_it_began_with(lm, tmp_path, monkeypatch):
    """A later release might raise the default limit, and no longer take `top_k` for a setting."""
    rows, options = [{"prompt": "a", "top_k": 5, "seed": 2}] * 2, {"method": METHOD, "batch_size": 2}
    with monkeypatch.context() as patch:
        patch.setattr(pdecode.Options.__dataclass_fields__["max_new_tokens"], "default", 3)
        run_batch(lm, rows, tmp_path / "out.jsonl", limit=1, **options)
    monkeypatch.setattr(columns, "default_settings", lambda *_: frozenset())
    run_batch(lm, rows, tmp_path / "out.jsonl", **options)
    alone = generate(lm, "a", method=METHOD, max_new_tokens=3, sampling=Sampling(top_k=5), seed=2)
    assert [record["tokens"] for record in records(tmp_path / "out.jsonl")] == [alone.tokens] * 2
