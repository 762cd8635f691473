"""Streams the rows of JSON, CSV, Parquet and plain text files."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pdecode.errors import DataError, failures_named
from pdecode.files.header import TITLE_LINES, Accepts, Header, column_key, find_header
from pdecode.files.text import MAX_ROW_CHARACTERS, REMEDY, TOO_LONG, bad_byte, open_bytes, open_text, read_lines

FORMATS = ("jsonl", "json", "csv", "parquet", "lines")
_SUFFIXES = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "json", "csv": "csv", "tsv": "csv", "parquet": "parquet"}
_SPACES = " \t\xa0\x1a"
_BLANK = _SPACES + "\r\n"
_LONGEST_SALVAGED = 100_000  # characters of a cell


class Row(NamedTuple):
    file: str
    line: int  # from 1; in Parquet, a JSON array or a list, the row's number
    values: dict[str, Any]  # under `column_key` names
    problem: str | None = None
    salvaged: Mapping[str, Any] = {}  # of a row with a problem: its cells as far as they can be told, to find it by

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def make_row(file: str, line: int, pairs: Iterable[tuple[str, Any]]) -> Row:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if (key := column_key(str(name))) in values:
            return Row(file, line, {}, f"there are two columns named {key!r}", values)
        values[key] = value
    if sum(len(value) for value in values.values() if isinstance(value, str)) <= MAX_ROW_CHARACTERS:
        return Row(file, line, values)
    short = {key: x for key, x in values.items() if not isinstance(x, str) or len(x) <= _LONGEST_SALVAGED}
    return Row(file, line, {}, TOO_LONG, short)


@dataclass(frozen=True)
class Reader:
    accepts: Accepts
    wanted: str  # what `accepts` looks for, in words
    file_format: str | None = None
    encoding: str | None = None
    excel_mark: ClassVar[bytes] = b"\xff\xfe"  # with which its "Unicode Text" starts, be it of one column

    def rows(self, file: str) -> Iterator[Row]:
        """Yields a file's rows. A row that cannot be read comes with its `problem`."""
        if self.file_format not in (None, *FORMATS):
            raise DataError(f"The format must be one of {', '.join(FORMATS)} or openai, not {self.file_format!r}.")
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        suffix = file.lower().removesuffix(".gz").rpartition(".")[2]
        return getattr(self, f"_{self.file_format or _SUFFIXES.get(suffix) or self._guess(file, suffix)}_rows")(file)

    def lines(self, file: str) -> Iterator[str | None]:
        for number, line in enumerate(read_lines(file, self.encoding), 1):
            if problem := line and bad_byte(line):
                raise DataError(f"{file}, line {number}: {problem}. {REMEDY}")
            yield line

    def header(self, file: str) -> Header | None:
        top = itertools.islice(self.lines(file), 2 * TITLE_LINES)
        return find_header([(line or "")[:100_000] for line in top], self.accepts)

    def dialect(self, file: str, header: Header) -> dict[str, Any]:
        """Tab-separated text is often written with no quoting at all. Quotes are then text."""
        quoted = {"delimiter": header.delimiter if header.names[1:] else "\0", "skipinitialspace": header.spaced}
        if header.delimiter == "\t" or (not header.names[1:] and ".tsv" in file.lower()):
            try:
                sum(1 for _ in self._records(file, header, quoted))
            except DataError:
                plain = quoted | {"quoting": csv.QUOTE_NONE}
                if all(len(cells) == len(header.names) for _, cells in self._records(file, header, plain)):
                    return plain
        return quoted

    def cells(self, cells: list[str], header: Header) -> list[str] | None:
        """Returns a row's cells, or None for a header that comes again, as in files that were joined."""
        return None if header.names[1:] and cells == header.names else [x.replace(header.newline, "\n") for x in cells]

    def _guess(self, file: str, suffix: str) -> str:
        with open_bytes(file) as stream:
            if (start := stream.read(4)) == b"PAR1" and suffix != "txt":
                return "parquet"
        first = next((line for line in read_lines(file, self.encoding) if line and line.strip()), "")
        if self.accepts(_parse(file, 1, first).values) or (suffix != "txt" and re.match(r'[\s\[]*(\{\s*"|\[$)', first)):
            return "json"
        header, excel, expected = self.header(file), start[:2] == self.excel_mark, not self.accepts(["prompt"])
        return "csv" if header and (header.evident or expected or (excel and not header.names[1:])) else "lines"

    def _lines_rows(self, file: str) -> Iterator[Row]:
        for number, line in enumerate(self.lines(file), 1):
            if line is None or line.strip(_BLANK):
                yield Row(file, number, {"prompt": line.rstrip("\r\n")}) if line else Row(file, number, {}, TOO_LONG)

    def _jsonl_rows(self, file: str) -> Iterator[Row]:
        lines = enumerate(read_lines(file, self.encoding), 1)
        return (_parse(file, number, line) for number, line in lines if line is None or line.strip(_BLANK))

    def _json_rows(self, file: str) -> Iterator[Row]:
        with open_text(file, self.encoding) as text:
            if not (start := text.read(MAX_ROW_CHARACTERS).lstrip("\ufeff" + _BLANK)).startswith("["):
                return self._jsonl_rows(file)
            with failures_named(DataError, f"{file} is neither one JSON array nor one object on each line"):
                items = enumerate(json.loads(start + text.read()), 1)
        return (_parse(file, number, json.dumps(item, ensure_ascii=False)) for number, item in items)

    def _records(self, file: str, header: Header, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(itertools.islice(self.lines(file), header.end, None), strict=True, **dialect)  # type: ignore[arg-type]
        number = header.end + 1
        try:
            for cells in reader:
                if any(cell.strip(_SPACES) for cell in cells):
                    yield number, cells
                number = header.end + reader.line_num + 1
        except csv.Error:  # the rows after it cannot be trusted
            raise DataError(f"{file}, line {number}: a quote is not closed or not doubled, or {TOO_LONG}.") from None

    def _csv_rows(self, file: str) -> Iterator[Row]:
        if (header := self.header(file)) is None:
            first = next((line.strip() for line in self.lines(file) if line and line.strip()), "")
            raise DataError(f"{file} has no header with {self.wanted}. Its first line is {first[:80]!r}.")
        if header.doubt:
            raise DataError(f"{file}: line {header.end} may be the header or a row, since {header.doubt}.")
        for number, found in self._records(file, header, self.dialect(file, header)):
            if any(cell.strip() for cell in found[len(header.names) :]):
                problem = f"{len(found)} fields under {len(header.names)} columns; quote any field that holds"
                yield Row(file, number, {}, f"{problem} {header.delimiter!r}", _salvaged(found, header))
            elif cells := self.cells(found, header):
                pairs = itertools.zip_longest(header.names, cells, fillvalue="")
                yield make_row(file, number, (pair for pair in pairs if pair[0].strip()))

    def _parquet_rows(self, file: str) -> Iterator[Row]:
        with open_bytes(file, "cannot be read as Parquet, which needs pdecode's 'parquet' extra") as stream:
            import pyarrow.parquet

            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(256)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield make_row(file, number, record.items())


def _salvaged(cells: list[str], header: Header) -> dict[str, str]:
    """Returns the likeliest columns of a row with surplus cells. In prose, a space follows the comma that split one."""
    joined = cells[:1]
    for cell in cells[1:]:
        if cell.startswith(" "):
            joined[-1] += header.delimiter + cell
        else:
            joined.append(cell)
    return dict(zip(map(column_key, header.names), joined if len(joined) == len(header.names) else cells))


def _parse(file: str, number: int, text: str | None) -> Row:
    if text is None or (problem := bad_byte(text)):
        return Row(file, number, {}, TOO_LONG if text is None else f"{problem}. {REMEDY[:-1]}")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return Row(file, number, {}, f"not JSON ({error}); each line must hold one object")
    if not isinstance(value, dict) or (value and all(isinstance(x, dict) and "0" in x for x in value.values())):
        return Row(file, number, {}, "each row must be one object, as pandas writes with orient='records'")
    return make_row(file, number, value.items())
