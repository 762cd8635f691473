"""Records as Parquet. The columns' types are settled before the first row, so that all of a job's files agree."""

import base64
import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from pdecode.batch.inputs import JobInputs
from pdecode.batch.sink import Record, Sink, encode, failed
from pdecode.errors import DataError, failures_named

with failures_named(DataError, "Parquet needs pdecode's 'parquet' extra"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_AT_ONCE = 1024  # records
_MISFITS = pa.ArrowException, OverflowError, UnicodeError, RecursionError
_TEXT, _WHOLE, _NUMBER, _TOKENS = pa.string(), pa.int64(), pa.float64(), pa.list_(pa.int32())
_TOPS = pa.list_(pa.list_(pa.struct({"token": pa.int32(), "logprob": _NUMBER})))
_CALLS = pa.list_(pa.struct({"name": _TEXT, "arguments": pa.large_string(), "id": _TEXT}))  # the arguments are JSON
_STATS = {
    **dict.fromkeys(("forward_passes", "new_tokens", "prompt_tokens", "cached_tokens"), _WHOLE),
    **dict.fromkeys(("prefill_seconds", "decode_seconds", "compile_seconds"), _NUMBER),
    **dict.fromkeys(("head_rows_share", "head_fallback_rate"), _NUMBER),
    "method": _TEXT,
}
_POINT = {"title": _TEXT, "text": _TEXT, "tokens": _TOKENS, "finish_reason": _TEXT, "after": pa.list_(_WHOLE)}
_RESULT = {
    "text": _TEXT,
    "tokens": _TOKENS,
    "finish_reason": _TEXT,
    "stats": pa.struct(_STATS),
    "seed": pa.uint64(),
    "reasoning": _TEXT,
    "valid": pa.bool_(),
    "logprobs": pa.list_(_NUMBER),
    "points": pa.list_(pa.struct(_POINT)),
    "notes": pa.list_(_TEXT),
}
_EXTRA = {
    "top_logprobs": _TOPS,
    "prompt_logprobs": pa.list_(_NUMBER),
    "prompt_top_logprobs": _TOPS,
    "tool_calls": _CALLS,
    "closing_text": _TEXT,
    "sample": _WHOLE,
    "samples": _WHOLE,
}
_FAILURE = {"error": _TEXT, "file": _TEXT, "line": _WHOLE}


class Table:
    def __init__(self, sink: Sink, inputs: JobInputs) -> None:
        """A job keeps the types that it began with."""
        types = _input_types(inputs)
        if (note := sink.read_note("columns")) is not None:
            with failures_named(DataError, "The job's note of its columns is damaged"):
                stored = {field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(note)))}
            if changed := [name for name, kind in stored.items() if _joined(kind, types[name]) != kind]:
                kind = stored[changed[0]]
                raise DataError(f"A mended row's {changed[0]} does not fit the output's column, whose type is {kind}.")
            types = stored
        else:
            sink.write_note("columns", base64.b64encode(pa.schema(types).serialize()).decode())
        extra = {name: _EXTRA[name] for name in inputs.extra_fields}
        self._schema = pa.schema(types | _RESULT | extra | _FAILURE, {"extra": json.dumps(list(extra))})

    def write(self, records: Iterable[Record], file: BinaryIO) -> None:
        with pq.ParquetWriter(file, self._schema) as writer:
            for batch in _in_batches(records):
                columns = [_column([record.get(field.name) for record in batch], field.type) for field in self._schema]
                writer.write_table(pa.Table.from_arrays(columns, schema=self._schema))


def read(source: Any, name: str) -> Iterator[Record]:
    """Yields a table's records, with the fields that JSONL would have."""
    with failures_named(DataError, f"{name} is damaged", "Remove it, and the job will redo what it held."):
        file = pq.ParquetFile(source)
        extra = json.loads(file.schema_arrow.metadata[b"extra"])
        for record in (record for batch in file.iter_batches(_AT_ONCE) for record in batch.to_pylist()):
            absent = [*extra, *(list(_RESULT)[4:] if failed(record) else _FAILURE)]
            record = {key: value for key, value in record.items() if value is not None or key not in absent}
            for key in (key for key in extra if _EXTRA[key] is _TOPS and key in record):
                record[key] = [[list(pair.values()) for pair in top] for top in record[key]]
            for call in record.get("tool_calls", ()) if "tool_calls" in extra else ():
                call["arguments"] = json.loads(call["arguments"])
            yield record


def _input_types(inputs: JobInputs) -> dict[str, Any]:
    """Returns the types of the id and the kept columns.

    One whose values have no type in common holds text, and JSON for the rest.
    """

    def columns() -> Iterator[tuple[str, list[Any]]]:
        headings = (json.loads(encode(inputs.heading(*pair))) for pair in enumerate(inputs.rows()))
        return ((name, [own[name] for own in batch]) for batch in _in_batches(headings) for name in batch[0])

    types, widened = dict[str, Any](), set[str]()
    for name, values in columns():
        own = _TEXT
        with contextlib.suppress(*_MISFITS):
            own = pa.array(values).type
        widened |= {name} if types.setdefault(name, own) != own else set()
        types[name] = _joined(types[name], own)
    for name, values in columns() if widened else ():  # a large integer does not fit a column of floats
        try:
            _column(values, types[name])
        except _MISFITS:
            types[name] = _TEXT
    return {name: kind if kind != pa.null() and _storable(kind) else _TEXT for name, kind in types.items()}


def _joined(one: Any, other: Any) -> Any:
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in (one, other)], promote_options="permissive")[0].type
    except _MISFITS:
        return _TEXT


def _storable(kind: Any) -> bool:
    """Parquet has no form for an object without fields."""
    try:
        pq.write_table(pa.schema({"": kind}).empty_table(), pa.BufferOutputStream())
    except _MISFITS:
        return False
    return True


def _column(values: list[Any], kind: Any) -> Any:
    if kind == _CALLS:  # which no kept column is, since those have no large strings
        values = [own and [call | {"arguments": json.dumps(call["arguments"])} for call in own] for own in values]
    elif kind == _TOPS:  # whose ids are narrower than any that a kept column gets
        values = [tops and [list(map(tuple, top)) for top in tops] for tops in values]
    elif kind == _TEXT:
        texts = (x if x is None or isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values)
        values = [text and text.encode(errors="backslashreplace").decode() for text in texts]
    return pa.array(values, kind)


def _in_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(records)
    return iter(lambda: list(itertools.islice(remaining, _AT_ONCE)), [])
