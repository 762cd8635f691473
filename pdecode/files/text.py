"""Finds files by path, glob or URL, and opens them as text, compressed or not."""

import contextlib
import gzip
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import fsspec

from pdecode.errors import DataError, failures_named

MAX_ROW_CHARACTERS = 4_000_000
TOO_LONG = f"the text is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
REMEDY = "Save it as CSV or JSONL in UTF-8, or name its encoding with --encoding (encoding=), as in cp1252."
# No text holds a null, a line break in the wrong byte order, or a byte that "surrogateescape" kept undecoded.
_NOT_TEXT = re.compile("[\0\u0a00\udc80-\udcff]")


def expand(source: str | os.PathLike[str], leave_out: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Returns the file that a path or URL names, or those that a glob matches but for the ones to `leave_out`."""
    with failures_named(DataError, f"{source} cannot be opened"):
        filesystem, path = fsspec.url_to_fs(location := os.path.expanduser(source))
        if filesystem.isfile(path):
            return [location]
        found = sorted(x for x in filesystem.glob(path) if filesystem.isfile(x) and not x.endswith(("/", "$folder$")))
        found = [match for match in found if not leave_out(filesystem.unstrip_protocol(match))]
        if not found or filesystem.isdir(path):
            raise DataError(f"No file matches {location}. If it is a folder, name its files, as in 'folder/*.jsonl'.")
    return [filesystem.unstrip_protocol(match) if "://" in location else match for match in found]


@contextlib.contextmanager
def open_bytes(location: str, failure: str = "cannot be read") -> Iterator[Any]:
    with failures_named(DataError, f"{location} {failure}"), fsspec.open(location, expand=False) as file:
        zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        yield gzip.GzipFile(fileobj=file) if zipped else file


@contextlib.contextmanager
def open_text(location: str, encoding: str | None = None, given: IO[bytes] | None = None) -> Iterator[IO[str]]:
    """Opens text in UTF-8, UTF-16 or UTF-32, unless `encoding` says otherwise.

    A bad byte is left for `bad_byte` to find.
    """
    with given or open_bytes(location) as file:
        try:
            encoding = encoding or json.detect_encoding(file.read(4))
            file.seek(0)
            yield io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
        except (UnicodeError, LookupError) as error:
            raise DataError(f"{location} cannot be read: {error}. {REMEDY}") from None


def bad_byte(text: str) -> str | None:
    match = _NOT_TEXT.search(text)
    return match and f"the byte 0x{ord(match[0]) & 0xFF:02X} is not UTF-8 text"


def read_lines(location: str, encoding: str | None) -> Iterator[str | None]:
    """Yields each line with its ending. A line past the limit is skipped unread, and stands as None."""
    with open_text(location, encoding) as text:
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            whole = len(line) <= MAX_ROW_CHARACTERS or line.endswith(("\r", "\n"))
            yield line.removeprefix("\ufeff") if whole or bad_byte(line) else None  # joined files have a mark at a seam
            while line and not line.endswith(("\r", "\n")):
                line = text.readline(MAX_ROW_CHARACTERS)


def read_text(location: str, pipe: IO[bytes] | None = None) -> str:
    """Reads a whole small file, such as a schema, or a `pipe`, which `location` then names."""
    with open_text(location, given=pipe and io.BytesIO(pipe.read(4 * MAX_ROW_CHARACTERS + 8))) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if problem := TOO_LONG if len(text) > MAX_ROW_CHARACTERS else bad_byte(text):
        raise DataError(f"{location}: {problem}.")
    return re.sub("\r\n?", "\n", text)
