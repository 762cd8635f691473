"""What a job needs of its output, and the form of a record's line."""

import json
import math
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, Protocol

from pdecode.errors import DataError

Record = dict[str, Any]

NOTES = "__pdecode__"  # An output folder has its notes in a folder of this name.
RESUMES = "Its records are safe; the same command resumes."
_OPENAI_ID = re.compile(r"batch_req_(\d+)")


class Sink(Protocol):
    def __enter__(self) -> Any:
        """Claims the output for this job, or refuses because another holds it."""

    def __exit__(self, *details: Any) -> Any:
        """Makes everything that was written durable, and lets go."""

    def owns(self, url: str) -> bool:
        """Returns whether a file, named with its protocol, is one that this output has or may get."""

    def read_note(self, name: str) -> Any: ...
    def write_note(self, name: str, content: Any) -> None:
        """Stores small JSON beside the records, whole or not at all. None removes it."""

    def records(self) -> Iterator[Record]: ...
    def begin(self, ordered: bool, table: Any) -> None:
        """Is called before any change to the records. Given a `tables.Table`, and not None, they are Parquet."""

    def drop(self, rows: Container[int]) -> None:
        """Removes the records of rows that failed, are incomplete or lack some samples."""

    def write(self, records: Sequence[Record]) -> None:
        """Writes the records of one row."""

    def finish(self) -> None:
        """Completes the output, after its last row."""


def openai_id(row: int) -> str:
    """A line in OpenAI's format has no field for its row but its id."""
    return f"batch_req_{row:012}"


def row_of(record: Record) -> Any:
    """Returns the row that a record answers, or None if it is no record."""
    if "finish_reason" in record:
        return record.get("row")
    named = "error" in record and _OPENAI_ID.fullmatch(str(record.get("id")))
    return int(named[1]) if named else None


def failed(record: Record) -> bool:
    return record["finish_reason"] == "error" if "finish_reason" in record else record["error"] is not None


def incomplete(record: Record) -> bool:
    """Returns whether its constraint or its tool call was not met: in OpenAI's format, by any of its choices."""
    if "finish_reason" in record:
        return record.get("valid") is False
    choices = record["response"]["body"]["choices"] if record.get("response") else ()
    return any(choice.get("valid") is False or choice["finish_reason"] == "content_filter" for choice in choices)


def encode(record: Record) -> bytes:
    """Returns one line of strict JSON. Characters that some readers take for line breaks are escaped, as are
    surrogates.
    """
    try:
        line = json.dumps(record, ensure_ascii=False, default=as_json, allow_nan=False)
    except ValueError:
        line = json.dumps(_finite(record), ensure_ascii=False, default=as_json)
    for char in "\x85\u2028\u2029":
        line = line.replace(char, f"\\u{ord(char):04x}")
    return line.encode(errors="backslashreplace") + b"\n"


def as_json(value: Any) -> Any:
    """Returns what stands in JSON for a value that it has no form for."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def decode(lines: Iterable[bytes], name: str) -> Iterator[Record]:
    """A last line without its end was torn, and is passed over."""
    for number, line in enumerate(lines, 1):
        if line.endswith(b"\n") and line.strip():
            record = parse(line, f"{name}, line {number},")
            if not isinstance(record, dict) or not isinstance(row_of(record), int):
                raise DataError(f"{name}, line {number}, is not one of this job's records.")
            yield record


def parse(content: bytes, name: str) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise DataError(f"{name} is damaged. Remove it, and the job will redo what it held.") from None
