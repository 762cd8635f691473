"""Files that are written whole or not at all, on this machine or in a bucket."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdecode.errors import PdecodeError, failures_named

_FOLDER_MARKS = "/", "$folder$"  # Consoles and mounts mark a folder by an empty object whose name ends so.


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields an empty file, which takes the place of `path` durably if the body succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.touch(mode)
        yield partial
        with partial.open("ab") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Bucket:
    """A folder at a path or URL, used only in ways that buckets allow: whole objects, with no renames or locks.

    Args:
        location: Whatever fsspec can open.
        error: The class that its failures are raised as.
        remedy: A sentence to add to their messages.
    """

    def __init__(self, location: str, error: type[PdecodeError], remedy: str = "") -> None:
        import fsspec

        self.location = location
        self._using = functools.partial(failures_named, error, f"{location} cannot be used", remedy)
        with failures_named(error, f"{location} cannot be opened"):
            self._filesystem, root = fsspec.url_to_fs(location)
        self._root = root.rstrip("/")

    def _call(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        """Calls the file system for one of the names. Reading or removing what is not there gives None."""
        self._filesystem.invalidate_cache()  # Other hosts write here too.
        with self._using(), contextlib.suppress(*[FileNotFoundError] * (method in ("ls", "cat_file", "rm_file"))):
            return getattr(self._filesystem, method)(f"{self._root}/{name}".rstrip("/"), *arguments, **options)
        return None

    def name_of(self, url: str) -> str | None:
        """Returns the name that a file has in this bucket, or None if it lies elsewhere."""
        root = self._filesystem.unstrip_protocol(self._root)
        if root.startswith("file://") and url.startswith("file://"):
            root, url = (str(Path(x.removeprefix("file://")).resolve()) for x in (root, url))
        return url.removeprefix(f"{root}/") if url.startswith(f"{root}/") else None

    def names(self, folder: str = "") -> list[str]:
        """Returns what stands directly in a folder, without hidden files."""
        own, paths = f"{self._root}/{folder}".rstrip("/"), self._call("ls", folder, detail=False) or ()
        names = {path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != own}
        return sorted(name for name in names if not name.startswith(".") and not name.endswith(_FOLDER_MARKS))

    def files(self) -> list[str]:
        """Returns the names of all its files, at any depth."""
        names = (path.removeprefix(f"{self._root}/") for path in self._call("find", ""))
        return sorted(name for name in names if name and not name.endswith(_FOLDER_MARKS))

    def stamp(self, name: str) -> tuple[int, str]:
        """Returns a file's size, and a key that changes when the file does."""
        return self._call("size", name), self._call("ukey", name)

    def get(self, name: str) -> bytes | None:
        return self._call("cat_file", name)

    def put(self, name: str, content: bytes) -> None:
        if "local" not in self._filesystem.protocol:
            return self._call("pipe_file", name, content)
        with self._using(), replacing(Path(self._root, name)) as partial:
            partial.write_bytes(content)

    def remove(self, name: str) -> None:
        self._call("rm_file", name)

    def download(self, name: str, path: Path) -> None:
        """Copies a file to this machine, where only its owner can read it."""
        with replacing(path, 0o600) as partial:
            self._call("get_file", name, str(partial))

    def upload(self, path: Path, name: str) -> None:
        self._filesystem.put_file(str(path), f"{self._root}/{name}")
