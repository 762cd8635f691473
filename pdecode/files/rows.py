"""Streams the rows of JSONL, CSV, Parquet and plain text files."""

import csv
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import fsspec

from pdecode.errors import DataError
from pdecode.files.text import MAX_ROW_CHARACTERS, open_bytes, read_lines, undecodable

FORMATS = ("jsonl", "csv", "parquet", "lines")
_SUFFIXES = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "csv": "csv", "tsv": "csv", "parquet": "parquet"}
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # how far down a header is looked for

Accepts = Callable[[Collection[str]], bool]  # whether these column names make a usable header


class Row(NamedTuple):
    file: str
    line: int  # from 1; in Parquet, the row's number
    values: dict[str, Any]  # under `column_key` names
    problem: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def column_key(name: str) -> str:
    """Letter case, and spaces or hyphens for underscores, do not tell columns apart."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def expand(source: str | os.PathLike[str]) -> list[str]:
    """The files that a path, a glob or a URL names, in order."""
    location = os.path.expanduser(os.fspath(source))
    try:
        filesystem, path = fsspec.url_to_fs(location)
        if filesystem.isfile(path):
            return [location]
        found = sorted(match for match in filesystem.glob(path) if filesystem.isfile(match))
        hint = " It is a folder: name its files, as in 'folder/*.jsonl'." if filesystem.isdir(path) else ""
    except (OSError, ImportError, ValueError) as error:
        raise DataError(f"{location} cannot be opened: {error}") from None
    if not found:
        raise DataError(f"No file matches {location}.{hint}")
    return [filesystem.unstrip_protocol(match) if "://" in location else match for match in found]


def read_rows(location: str, accepts: Accepts, wanted: str, file_format: str | None = None) -> Iterator[Row]:
    """A row that cannot be read comes with its `problem`. `wanted` describes, for errors, what `accepts` looks for."""
    if file_format not in (None, *FORMATS):
        raise DataError(f"The format must be one of {', '.join(FORMATS)}, not {file_format!r}.")
    file_format = file_format or _format_of(location, accepts)
    if file_format == "parquet":
        return _parquet_rows(location, accepts, wanted)
    if file_format == "csv":
        return _csv_rows(location, accepts, wanted)
    return _line_rows(location, _json_values if file_format == "jsonl" else lambda line: {"prompt": line.rstrip("\n")})


def _format_of(location: str, accepts: Accepts) -> str:
    suffix = location.lower().removesuffix(".gz").rpartition(".")[2]
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    with open_bytes(location) as file:
        start = file.read(4)
    if start == b"PAR1":
        return "parquet"
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{location} is a spreadsheet or an archive. Save it as CSV in UTF-8.")
    first = next((line for line in read_lines(location) if line and line.strip()), "")
    if re.match(r'\s*\{\s*"', first):
        return "jsonl"
    header = _find_header([first], accepts)
    return "csv" if header and len(header.names) > 1 else "lines"  # spreadsheets save tab-separated text as .txt


def _keyed(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if column_key(name) in values:
            raise ValueError(f"there are two columns named {column_key(name)!r}")
        values[column_key(name)] = value
    return values


def _json_values(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg} at column {error.colno}); each line must hold one object") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("each line must hold one JSON object")
    return _keyed(value.items())


def _line_rows(location: str, parse: Callable[[str], dict[str, Any]]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(location), 1):
        if line is not None and not line.strip(" \t\n\xa0\x1a"):
            continue
        try:
            if line is None or (problem := undecodable(line)):
                raise ValueError(_TOO_LONG if line is None else problem)
            row = Row(location, number, parse(line))
        except ValueError as error:
            row = Row(location, number, {}, str(error))
        yield row


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    names: list[str]


def _find_header(lines: list[str], accepts: Accepts) -> _Header | None:
    """The first line that names usable columns. A title that happens to be one such name gives way to a wider line."""
    found = []
    for number, line in enumerate(lines):
        splits = [next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS]
        usable = [
            _Header(number, d, names) for d, names in zip(_DELIMITERS, splits) if accepts([*map(column_key, names)])
        ]
        found += sorted(usable, key=lambda header: -len(header.names))[:1]
    return next((header for header in found if sum(map(bool, header.names)) > 1), found[0] if found else None)


def _csv_rows(location: str, accepts: Accepts, wanted: str) -> Iterator[Row]:
    def checked() -> Iterator[str]:
        for number, line in enumerate(read_lines(location), 1):
            if line is None:  # a quote may be open, so the rows after it cannot be trusted
                raise DataError(f"{location}, line {number}: {_TOO_LONG}.")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = checked()
    top = list(itertools.islice(lines, _TITLE_LINES))
    header = _find_header(top, accepts)
    if header is None:
        first = next((line.strip() for line in top if line.strip()), "")
        raise DataError(f"{location} has no header with {wanted}. Its first line is {first[:80]!r}.")
    names, offset = header.names, header.line + 1
    named = [at for at, name in enumerate(names) if name.strip()]
    reader = csv.reader(
        itertools.chain(top[offset:], lines), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    while True:
        number = offset + reader.line_num + 1
        try:
            _keyed((names[at], None) for at in named)
            cells = next(reader, None)
        except (csv.Error, ValueError) as error:
            if isinstance(error, DataError):
                raise
            hint = "; look for a quote that is not closed or not doubled" if isinstance(error, csv.Error) else ""
            raise DataError(f"{location}, line {number if hint else offset}: {error}{hint}.") from None
        if cells is None:
            return
        if not any(cell.strip(" \t\xa0\x1a") for cell in cells) or cells == names:
            continue
        problem = undecodable("".join(cells))
        if any(cell.strip() for cell in cells[len(names) :]):
            problem = f"{len(cells)} fields under {len(names)} columns; quote any field that holds {header.delimiter!r}"
        values = _keyed((names[at], cells[at] if at < len(cells) else "") for at in named)
        yield Row(location, number, {} if problem else values, problem)


def _parquet_rows(location: str, accepts: Accepts, wanted: str) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"Reading {location} needs pyarrow. Install it, or pdecode's 'parquet' extra.") from None
    with open_bytes(location) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            if not accepts([column_key(name) for name in table.schema_arrow.names]):
                raise ValueError(f"it has no {wanted}, only {', '.join(table.schema_arrow.names)}")
            records = (record for batch in table.iter_batches(256) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                too_long = sum(len(value) for value in record.values() if isinstance(value, str)) > MAX_ROW_CHARACTERS
                yield (
                    Row(location, number, {}, _TOO_LONG) if too_long else Row(location, number, _keyed(record.items()))
                )
        except (ValueError, pyarrow.ArrowException) as error:
            raise DataError(f"{location} cannot be used as Parquet: {error}.") from None
