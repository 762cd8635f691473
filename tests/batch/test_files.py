"""Files as people save them."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from pdecode import DataError
from pdecode.batch.inputs import Inputs
from pdecode.files import text
from pdecode.text.options import Options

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
    "no-suffix": gzip.compress(JSONL.strip().encode()),
}


def read(path, template=None, **shared):
    inputs = Inputs(path, None, template, ())
    inputs.survey()
    jobs = [
        (inputs.heading(i, row)["id"], *inputs.job(i, row, Options(seed=0, **shared)))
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
        ("a.csv", "id,prompt\n1,fine\n2,Grüße\n".encode("cp1252"), "0xFC is not UTF-8"),
        ("a.csv", b"prompt;max_new_tokens\na;1.000\n", "ambiguous"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": "b"},\n]', "one object"),
        ("a.jsonl", b'{"question": "a"}', "it has 'question'"),
        ("a.jsonl", b"", "no rows"),
        # The bytes are in the test's id, on which parallel workers must agree.
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "cannot be read"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.parquet", b"PAR1 and no more", "Parquet"),
    ],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read(tmp_path / name)


def test_a_row_past_the_limit_is_skipped_unread(tmp_path):
    (tmp_path / "a.txt").write_text("a\n" + "b" * 3 * text.MAX_ROW_CHARACTERS + "\nc\n")
    rows = list(Inputs(tmp_path / "a.txt", None, None, ()).rows())
    assert [(row.line, row.values.get("prompt")) for row in rows] == [(1, "a"), (2, None), (3, "c")]
    assert "limit of 4,000,000" in rows[1].problem
