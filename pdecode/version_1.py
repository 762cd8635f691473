"""How format version 1 read tables. A job or training run that was begun so goes on so, to keep its rows."""

import re
from collections.abc import Iterator
from typing import Any

from pdecode.files import Reader, Row
from pdecode.files.header import Header
from pdecode.files.text import REMEDY, read_lines

_UNDECODED = re.compile("[\udc80-\udcff]")


class Version1Reader(Reader):
    excel_mark = b""

    def lines(self, file: str) -> Iterator[str | None]:
        return (line and re.sub("\r\n?", "\n", line) for line in read_lines(file, self.encoding))

    def header(self, file: str) -> Header | None:
        header = super().header(file)
        return header and header._replace(doubt=None)

    def dialect(self, file: str, header: Header) -> dict[str, Any]:
        return {"delimiter": header.delimiter, "skipinitialspace": True}

    def cells(self, cells: list[str], header: Header) -> list[str] | None:
        return None if cells == header.names else cells

    def _csv_rows(self, file: str) -> Iterator[Row]:
        return map(_checked, super()._csv_rows(file))

    def _lines_rows(self, file: str) -> Iterator[Row]:
        return map(_checked, super()._lines_rows(file))


def _checked(row: Row) -> Row:
    bad = any(map(_UNDECODED.search, row.values.values()))
    return row._replace(values={}, problem=f"the row is not UTF-8. {REMEDY[:-1]}") if bad else row
