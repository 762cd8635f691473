"""A folder or bucket, used only in ways that buckets allow: whole objects, no renames, no locks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from pdecode.batch.file_sink import replacing
from pdecode.batch.sink import RESUMES
from pdecode.errors import DataError, failures_named

NOTES = "__pdecode__"


class Store:
    def __init__(self, location: str) -> None:
        self.location = location
        with failures_named(DataError, f"{location} cannot be opened"):
            self._filesystem, root = fsspec.url_to_fs(location)
        self._root = root.rstrip("/")

    @contextlib.contextmanager
    def _using(self, *absent: type[Exception]) -> Iterator[None]:
        with failures_named(DataError, f"{self.location} cannot be used", RESUMES), contextlib.suppress(*absent):
            yield

    def name_of(self, url: str) -> str | None:
        """Returns the name that a file has in this store, or None if it lies elsewhere."""
        root = self._filesystem.unstrip_protocol(self._root)
        if root.startswith("file://") and url.startswith("file://"):
            root, url = (str(Path(x.removeprefix("file://")).resolve()) for x in (root, url))
        return url.removeprefix(f"{root}/") if url.startswith(f"{root}/") else None

    def names(self, folder: str = "") -> list[str]:
        """Without hidden files, and the empty objects by which consoles and mounts mark a folder."""
        own, paths = f"{self._root}/{folder}".rstrip("/"), []
        with self._using(FileNotFoundError):
            self._filesystem.invalidate_cache()  # other hosts write here too
            paths = [path.rstrip("/") for path in self._filesystem.ls(own, detail=False)]
        names = {path.rpartition("/")[2] for path in paths if path != own}
        return sorted(name for name in names if not name.startswith(".") and not name.endswith("$folder$"))

    def get(self, name: str) -> bytes | None:
        with self._using(FileNotFoundError):
            return self._filesystem.cat_file(f"{self._root}/{name}")
        return None

    def put(self, name: str, content: bytes) -> None:
        with self._using():
            if isinstance(self._filesystem, LocalFileSystem):
                path = Path(self._root, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as file:
                    file.write(content)
            else:
                self._filesystem.pipe_file(f"{self._root}/{name}", content)

    def remove(self, name: str) -> None:
        with self._using(FileNotFoundError):
            self._filesystem.rm_file(f"{self._root}/{name}")
