"""Rows that come from Python: a list, a `datasets.Dataset`, or any iterable."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from pdecode.errors import DataError, failures_named
from pdecode.files import Row
from pdecode.files.rows import make_row

NAME = "The list"


class Listed:
    """An item is a dict of columns, or a prompt.

    A job reads its input more than once. What cannot be indexed may not give the same again, so it is copied to disk.
    """

    def __init__(self, source: Any) -> None:
        if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes) or hasattr(source, "columns"):
            hint = " For a data frame, pass df.to_dict('records')." if hasattr(source, "columns") else ""
            hint = " Pass one of its splits." if hasattr(source, "column_names") else hint
            raise DataError(
                f"The input must be a path, a glob, a URL or a list of rows, not {type(source).__name__}.{hint}"
            )
        self._items = source if isinstance(source, Sized) and hasattr(source, "__getitem__") else _Spool(source)
        first = next(iter(self._items), None)
        if isinstance(first, str | os.PathLike) and os.path.isfile(first):
            raise DataError(f"The list holds prompts, but {first} is a file. Name several files with a glob.")

    def rows(self) -> Iterator[Row]:
        for number, item in enumerate(self._items, 1):  # type: ignore[arg-type, var-annotated]
            yield make_row(NAME, number, item.items() if isinstance(item, Mapping) else [("prompt", item)])


class _Spool:
    def __init__(self, items: Iterable[Any]) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115 (it goes with this object)
        weakref.finalize(self, self._file.close)
        for item in items:
            self._count += 1
            with failures_named(DataError, f"Item {self._count} of the input cannot be copied to a temporary file"):
                pickle.dump(dict(item) if isinstance(item, Mapping) else item, self._file)

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))
