"""Finds a table's header: the first line that names the columns that are needed."""

import csv
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

TITLE_LINES = 20
Accepts = Callable[[Collection[str]], bool]  # whether these column names are enough


class Header(NamedTuple):
    start: int  # the lines above it
    end: int
    delimiter: str
    newline: str
    names: list[str]
    spaced: bool  # a space follows each delimiter, so in this file it belongs to the delimiter
    below: list[int]  # the widths of the next rows
    doubt: str | None = None

    @property
    def evident(self) -> bool:
        """Whether it can only be a table's, and not a line of prose."""
        prose = self.start > 0 or (self.spaced and any(" " in name.strip() for name in self.names))
        return min([len(self.names), *self.below[:1]]) > 1 and (self.delimiter == "\t" or not prose)


def column_key(name: str) -> str:
    """Letter case, and spaces or hyphens for underscores, do not tell columns apart."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def find_header(top: list[str], accepts: Accepts) -> Header | None:
    found = []
    for delimiter in ",;\t|":
        reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
        records = [(reader.line_num, cells) for cells in reader]
        for start, (end, names) in zip([0, *(end for end, _ in records)], records):
            if start < TITLE_LINES and accepts([*map(column_key, names)]):
                newline = top[end - 1][len(top[end - 1].rstrip("\r\n")) :] or "\n"
                spaced = 0 < len(names) - 1 <= top[start].count(delimiter + " ")
                below = [len(cells) for at, cells in records if at > end and any(cells)]
                found.append(Header(start, end, delimiter, newline, names, spaced, below))
    first = min(found, key=lambda header: (header.start, -len(header.names)), default=None)
    if first and any(first.names[1:]):
        filled = re.findall(rf"[{first.delimiter}][^\s{first.delimiter}]", top[first.start - 1] if first.start else "")
        doubt = "the line above is as wide. Put an empty line below a title, and check the columns' names"
        return first._replace(doubt=doubt if len(filled) >= len(first.names) - 1 else None)
    for wide in (header for header in found if any(header.names[1:]) and min(header.below, default=0) > 1):
        if not top[wide.start - 1].strip(f" \r\n{wide.delimiter}"):
            return wide  # the lone name was a title
        if set(wide.below) == {len(wide.names)}:
            return wide._replace(doubt="a line above names the column too. Remove that title, or quote this row")
    return first
