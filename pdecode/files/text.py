"""Opens a path or URL as lines of text: compressed or not, in UTF-8, UTF-16 or UTF-32, with any line ending."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import fsspec

from pdecode.errors import DataError

MAX_ROW_CHARACTERS = 4_000_000
_UNDECODED = re.compile("[\udc80-\udcff]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextlib.contextmanager
def _failures_named(location: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{location} does not exist.") from None
    except (OSError, EOFError, zlib.error, UnicodeError, ImportError) as error:
        raise DataError(f"{location} cannot be read: {error}.") from None


@contextlib.contextmanager
def open_bytes(location: str) -> Iterator[IO[bytes]]:
    """Any failure to read, within the body too, becomes an error that names the file."""
    with _failures_named(location):
        filesystem, path = fsspec.url_to_fs(location)
        with filesystem.open(path, "rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            stream: Any = gzip.GzipFile(fileobj=file) if zipped else file
            yield stream


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) // 4:  # UTF-16 without its mark: every other byte of Latin text is zero
        return "utf-16-le" if start[1::2].count(0) > start[0::2].count(0) else "utf-16-be"
    return "utf-8-sig"


def read_lines(location: str) -> Iterator[str | None]:
    """Each line, ending in "\\n" if it ends at all. A line past the limit is skipped unread, and stands as None."""
    with open_bytes(location) as file:
        yield from _lines(file)


def _lines(file: IO[bytes]) -> Iterator[str | None]:
    encoding = _encoding(file.read(512))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")  # type: ignore[type-var]
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS or line.endswith("\n"):
            yield line.removeprefix("\ufeff")  # files that were joined have a mark at each seam
            continue
        yield None
        while (line := text.readline(MAX_ROW_CHARACTERS)) and not line.endswith("\n"):
            pass


def undecodable(text: str) -> str | None:
    """Why text from `read_lines` cannot be used, if it cannot. Another encoding is never guessed."""
    match = _UNDECODED.search(text)
    return match and f"the byte 0x{ord(match[0]) - 0xDC00:02X} is not UTF-8; save the file as UTF-8"


def read_text(location: str) -> str:
    """A whole small file, such as a schema or a grammar."""
    return _joined(read_lines(location), location)


def read_piped(pipe: IO[bytes], name: str) -> str:
    """The same for a stream that cannot seek."""
    with _failures_named(name):
        return _joined(_lines(io.BytesIO(pipe.read(4 * (MAX_ROW_CHARACTERS + 2)))), name)


def _joined(source: Iterator[str | None], location: str) -> str:
    lines, size = [], 0
    for number, line in enumerate(source, 1):
        size += len(line or "")
        if line is None or size > MAX_ROW_CHARACTERS:
            raise DataError(f"{location} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
        if problem := undecodable(line):
            raise DataError(f"{location}, line {number}: {problem}.")
        lines.append(line)
    return "".join(lines)
