"""Files as people save them."""

import csv
import gzip
import json
import random

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from pdecode import DataError
from pdecode.batch.inputs import InputOptions, JobInputs
from pdecode.batch.terms import Terms
from pdecode.files import Reader, text
from pdecode.options import Options

ROWS = [
    {"id": "007", "prompt": 'Grüße; "du",\nda', "temperature": "0.5"},
    {"id": "8", "prompt": "b", "temperature": ""},
]
CSV = 'id,prompt,temperature\n007,"Grüße; ""du"",\nda",0.5\n8,b,\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "plain.csv": CSV.encode(),
    "bom-crlf.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CSV.replace("\n", "\r").encode(),
    "excel.txt": 'id\tprompt\ttemperature\n007\t"Grüße; ""du"",\nda"\t0.5\n8\tb\n'.encode("utf-16"),
    "german.csv": 'sep=;\nid;prompt;temperature\n007;"Grüße; ""du"",\nda";0,5\n;;\n8;b;\n'.encode(),
    "title.csv": ("Prompt\nExported in May,,\n\n" + CSV.replace("id,prompt", "ID , Prompt ") + "\n\n").encode(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "plain.jsonl": JSONL.encode(),
    "no-mark.jsonl": JSONL.replace("\n", "\r\n\r\n").replace('"prompt"', '"PROMPT"').encode("utf-16-be"),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "lines.json": JSONL.encode(),
    "lines.txt": JSONL.encode(),
    "commas.txt": CSV.encode(),
    "typed.csv": 'id, prompt, temperature\n007, "Grüße; ""du"",\nda", 0.5\n8, b\n'.encode(),
    "title.txt": 'Prompts, May\n\nid\tprompt\ttemperature\n007\t"Grüße; ""du"",\nda"\t0.5\n8\tb\n'.encode("utf-16"),
    "joined.csv": CSV.replace("8,b", "\ufeffid,prompt,temperature\n8,b").encode("utf-8-sig"),
    "no-suffix": gzip.compress(JSONL.strip().encode()),
}


def read(path, template=None, keep=(), encoding=None, **shared):
    inputs = JobInputs(path, InputOptions(encoding=encoding, template=template, keep=keep), Terms.of(None))
    inputs.survey()
    jobs = [
        (inputs.heading(i, row)["id"], *inputs.tasks(i, row, Options(seed=0, **shared))[0])
        for i, row in enumerate(inputs.rows())
    ]
    return [(name, prompt, options.sampling and options.sampling.temperature) for name, prompt, options in jobs]


@pytest.mark.parametrize("name", [*SAVED, "table.parquet"])
def test_however_it_was_saved(tmp_path, name):
    if name in SAVED:
        (tmp_path / name).write_bytes(SAVED[name])
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    assert read(tmp_path / name) == [("007", ROWS[0]["prompt"], 0.5), ("8", "b", None)]


def test_plain_lines_globs_and_templates(tmp_path):
    (tmp_path / "a.txt").write_text("one, two\u2028three\n\n")
    (tmp_path / "b.txt").write_text("four")
    assert read(tmp_path / "*.txt") == [(0, "one, two\u2028three", None), (1, "four", None)]
    (tmp_path / "c.csv").write_text("City Name,temperature\n{temperature},31\n")
    assert read(tmp_path / "c.csv", "{{{city name}}} at {Temperature}") == [(0, "{{temperature}} at 31", None)]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.csv", b"question\nhello\n", "no header with a 'prompt'"),
        ("a.csv", b'id,prompt\n1,"open\n2,b\n', "line 2.*quote"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", b"id,prompt\n1,fine\n2,hello, world\n", "3 fields under 2 columns"),
        ("a.csv", "id,prompt\n1,fine\n2,Grüße\n".encode("cp1252"), "line 3.*0xFC is not UTF-8.*--encoding"),
        ("a.txt", "你好\n世界\n".encode("utf-16-le"), "--encoding"),
        ("a.txt", "一个\n世界\n".encode("utf-16-le"), "--encoding"),
        ("a.arrow", b"ARROW1\0\0prompt\nhello\n", "0x00 is not UTF-8 text"),
        ("a.csv", b"id,text\n1,lost\n2,prompt\n3,kept\n", "line 3 may be the header or a row"),
        ("a.csv", b"prompt\nid;prompt\n1;a\n", "line 2 may be the header or a row"),
        ("a.tsv", b'id\tprompt\n1\t"two\nlines"\n2\t"cut sho', "line 4.*quote"),
        ("a.csv", b'prompt\n"a, b"\n"cut\nsho', "line 3.*quote"),
        ("a.json", b'{"prompt": {"0": "a", "1": "b"}}', "orient='records'"),
        ("a.json", b'[{"prompt": "a"}, {"prom', "line 1 column 20"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "a", "best_of": 2}', "line 2: 'best_of' cannot be set"),
        ("a.csv", b"prompt;max_new_tokens\na;1.000\n", "ambiguous"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": "b"},\n]', "one object"),
        ("a.jsonl", b'{"question": "a"}', "it has 'question'"),
        ("a.jsonl", b"", "no rows"),
        # The bytes are in the test's id, on which parallel workers must agree.
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "cannot be read"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x06\x00", "Save it as CSV"),
        ("a.parquet", b"PAR1 and no more", "Parquet"),
    ],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read(tmp_path / name)


def test_a_row_past_the_limit_is_skipped_unread(tmp_path):
    (tmp_path / "a.txt").write_text("a\n" + "b" * 3 * text.MAX_ROW_CHARACTERS + "\nc\n")
    rows = list(JobInputs(tmp_path / "a.txt", InputOptions(), Terms.of(None)).rows())
    assert [(row.line, row.values.get("prompt")) for row in rows] == [(1, "a"), (2, None), (3, "c")]
    assert "limit of 4,000,000" in rows[1].problem


@pytest.mark.parametrize(
    "name, content, template, prompts",
    [
        ("a.csv", "review\nGood\nI was asked to rate; review; and share\nBad\n", "{review}", None),
        ("a.csv", "review\nGood\n\nI was asked to rate, review, and share\nreview\n", "{review}", None),
        ("a.txt", "Write a polite, prompt, friendly reply\nName red, green, blue\n", None, None),
        ("a.txt", '{"a": 1}\nid,prompt\n1,x\n', None, None),
        ("a.txt", "x" * 131_073 + "\n", None, None),
        ("a.csv", "id,prompt\r\n1,    return 1 \r\n", None, ["    return 1 "]),
        ("a.csv", 'id,prompt\n1,"a\r\nb"\n', None, ["a\r\nb"]),
        ("a.tsv", 'id\tprompt\n1\t"Carpe diem" means what?\n2\t"Hi"\n', None, ['"Carpe diem" means what?', '"Hi"']),
        ("a.jsonl", '{"meta": {"T": "x", "all": [1, [2]]}}', '{meta.t} {meta.all[1]} {"a": 1}', ['x [2] {"a": 1}']),
        ("a.csv", 'meta.t,doc,Price ($)\nx,"{""t"": ""y""}",3\n', "{meta.t}{doc.t}{price ($)}", ["xy3"]),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_no_row_is_lost_and_no_cell_is_changed(tmp_path, name, content, template, prompts):
    (tmp_path / name).write_bytes(content.encode())
    prompts = prompts or [line for line in content.split("\n")[bool(template) :] if line]
    assert [prompt for _, prompt, _ in read(tmp_path / name, template)] == prompts


@pytest.mark.parametrize("encoding, prompt", [("cp1252", "café"), ("utf-16-le", "一个"), ("shift_jis", "潮")])
def test_a_named_encoding(tmp_path, encoding, prompt):
    (tmp_path / "a.txt").write_text(prompt + "\n", encoding)
    assert read(tmp_path / "a.txt", encoding=encoding) == [(0, prompt, None)]
    with pytest.raises(DataError, match="unknown encoding"):
        read(tmp_path / "a.txt", encoding="klingon")


def test_one_column_as_excel_saves_it_and_as_people_type_it(tmp_path):
    (tmp_path / "a.txt").write_text('\ufeffTitle\n\nPrompt\n"Say ""hi"""\nb, c\n', "utf-16-le")
    (tmp_path / "a.tsv").write_text('prompt\n"Say" hi\nb, c\n')
    assert [prompt for _, prompt, _ in read(tmp_path / "a.*")] == ['"Say" hi', "b, c", 'Say "hi"', "b, c"]


def test_a_long_json_array_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("pdecode.files.rows.MAX_ROW_CHARACTERS", 50)
    prompts = ["], {" * (n % 7) + str(n) for n in range(200)]
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    assert [prompt for _, prompt, _ in read(tmp_path / "a.json")] == prompts


AWKWARD = [*" ,;|\t\n\"'\\{}é😀\u2028\x85", "  ", '""', "prompt", "id", "word", "007", "NA", "; prompt; ", ",prompt,"]


def write_table(rng, rows, folder):
    """Returns the path, and the encoding if it has to be named."""
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"])
    delimiter, ending = rng.choice(",,;\t|"), rng.choice(["\n", "\r\n"])
    quoting, writer = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["csv", "pandas", "json", "records"])
    path = folder / {"json": "a.json", "records": "a.jsonl"}.get(writer, "a.tsv" if delimiter == "\t" else "a.csv")
    with path.open("w", encoding=encoding, newline="") as file:
        if writer == "csv":
            table = csv.DictWriter(file, rows[0], delimiter=delimiter, lineterminator=ending, quoting=quoting)
            table.writeheader()
            table.writerows(rows)
        elif writer == "pandas":
            pandas.DataFrame(rows).to_csv(
                file, sep=delimiter, lineterminator=ending, quoting=quoting, index=rng.random() < 0.5
            )
        elif writer == "json":
            json.dump(rows, file, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
        else:
            pandas.DataFrame(rows).to_json(file, orient="records", lines=True, force_ascii=rng.random() < 0.5)
    return str(path), encoding if encoding == "gb18030" else None


def test_random_tables_come_back_the_same_or_are_refused(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        names = rng.sample(["prompt", *rng.sample(["id", "note", "b"], count := rng.randrange(3))], count + 1)
        cells = iter(lambda: "".join(rng.choices(AWKWARD, k=rng.randrange(5))), None)
        rows = [dict(zip(names, cells)) for _ in range(rng.randrange(1, 8))]
        rows = [row for row in rows if "".join(row.values()).strip(" \t") and [*row.values()] != names]
        if not rows:
            continue
        path, encoding = write_table(rng, rows, tmp_path)
        try:
            found = [row.values for row in Reader(lambda names: "prompt" in names, "", None, encoding).rows(path)]
        except DataError as error:
            assert "may be the header or a row" in str(error)
            refused += 1
            continue
        assert found == rows
    assert refused < 10
