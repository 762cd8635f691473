"""A folder or bucket, used only in ways that buckets allow: whole objects, no renames, no locks."""

import contextlib
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from pdecode.batch.file_sink import replace
from pdecode.errors import DataError


class Store:
    def __init__(self, location: str) -> None:
        self.location = location
        try:
            self._filesystem, root = fsspec.url_to_fs(location)
        except (ImportError, ValueError) as error:
            raise DataError(f"{location} cannot be opened: {error}") from None
        self._root = root.rstrip("/")

    def names(self, folder: str = "") -> list[str]:
        self._filesystem.invalidate_cache()  # other hosts write here too
        try:
            paths = self._filesystem.ls(f"{self._root}/{folder}".rstrip("/"), detail=False)
        except FileNotFoundError:
            return []
        return sorted(name for path in paths if not (name := path.rstrip("/").rpartition("/")[2]).startswith("."))

    def get(self, name: str) -> bytes | None:
        try:
            return self._filesystem.cat_file(f"{self._root}/{name}")
        except FileNotFoundError:
            return None

    def put(self, name: str, content: bytes) -> None:
        if isinstance(self._filesystem, LocalFileSystem):
            path = Path(self._root, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            replace(path, [content])
        else:
            self._filesystem.pipe_file(f"{self._root}/{name}", content)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(f"{self._root}/{name}")
