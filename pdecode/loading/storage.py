"""Where a folder is: on this machine, or at a URL, which is written and read through a local copy."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock
import jax
from jax.experimental import multihost_utils

from pdecode.disk_cache import cache_folder, private_folder
from pdecode.errors import CheckpointError, failures_named
from pdecode.filesystem import Bucket
from pdecode.loading.checkpoint.files import ADAPTER_FILES, MODEL_FILES, read_index

Location = str | os.PathLike[str]

MANIFEST = "pdecode.json"
_URL = re.compile(r"([a-z][a-z0-9+]+):/{1,2}(.*)", re.S)  # pathlib leaves one slash of the two
_DOWNLOADS = "downloads"
_UNFINISHED = ".unfinished"
_SMALL = re.compile(r"[^/]+\.(json|jinja|txt|model|py)|additional_chat_templates/[^/]+")
_ARRAYS = re.compile(r"arrays(/[^/.][^/]*)+")


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def names(self) -> list[str]:
        """Returns what it holds, which is nothing if it does not exist."""
        with failures_named(CheckpointError, f"{self} cannot be used as a folder"):
            return sorted(path.name for path in self._path.iterdir()) if self._path.exists() else []

    def check_free(self, overwrite: bool = False) -> None:
        if (self._path.is_file() or self.names()) and not (overwrite and (self._path / MANIFEST).exists()):
            raise CheckpointError(f"{self} already exists. Choose another folder, or remove it first.")

    def fetch(self, weights: bool = True) -> Path:
        return self._path

    def remove(self) -> None:
        if jax.process_index() == 0:
            shutil.rmtree(self._path, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self, overwrite: bool = False) -> Iterator[Path]:
        """Yields a staging folder that becomes this one if the body succeeds. Every host of a job must call this."""
        folder, leads = self._path, jax.process_index() == 0
        staging, old, lock = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old", "lock"))
        with failures_named(CheckpointError, f"{self} could not be written"), contextlib.ExitStack() as held:
            if leads:
                folder.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(NotImplementedError):  # some clusters' file systems have no locks
                    held.enter_context(filelock.FileLock(lock))
                held.callback(lock.unlink, missing_ok=True)
            self.check_free(overwrite)
            _meet()
            if leads:
                held.callback(shutil.rmtree, staging, ignore_errors=True)
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
            _meet()
            yield staging
            _meet()
            if leads:
                shutil.rmtree(old, ignore_errors=True)
                if folder.exists():
                    folder.rename(old)
                staging.rename(folder)
                shutil.rmtree(old, ignore_errors=True)
            _meet()


def _meet() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("pdecode folder")


class RemoteFolder:
    """A bucket has no renames, so a list of the files to come stands in the folder until they are all there."""

    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url.rstrip("/"), CheckpointError)
        self._copies = cache_folder() / _DOWNLOADS / _digest(str(self))

    def __str__(self) -> str:
        return self._bucket.location

    def names(self) -> list[str]:
        """Returns what it holds. Folders that were left unfinished do not count."""
        files = set(self._bucket.files())
        names = {name.partition("/")[0] for name in files}
        return [] if _UNFINISHED in files else sorted(name for name in names if f"{name}/{_UNFINISHED}" not in files)

    def _leftovers(self) -> list[str]:
        """Returns the files of an upload that broke off, and last the list of them."""
        listed = self._bucket.get(_UNFINISHED)
        return [] if listed is None else [*listed.decode().splitlines(), _UNFINISHED]

    def check_free(self, overwrite: bool = False) -> None:
        if jax.process_count() > 1:
            raise CheckpointError(f"Several hosts cannot store {self} together. Give a folder that they all mount.")
        if (files := self._bucket.files()) and set(files).difference(self._leftovers()):
            raise CheckpointError(f"{self} already exists, and cannot be replaced in one step. Choose another URL.")

    def fetch(self, weights: bool = True) -> Path:
        """Returns a copy in pdecode's cache, which is kept until the files at the URL change."""
        files = self._bucket.files()
        if not files or _UNFINISHED in files:
            raise CheckpointError(f"{self} does not exist, or was not written to the end.")
        copy = self._copies / _digest(repr([(name, *self._bucket.stamp(name)) for name in files]))

        def wanted() -> Iterator[str]:
            """The small files come first, since the index among them names the shards."""
            yield from filter(_SMALL.fullmatch, files)
            if weights:
                yield from filter(_ARRAYS.fullmatch, files)
                yield from _weight_files(copy, files)

        with failures_named(CheckpointError, f"{self} could not be downloaded"):
            private_folder(_DOWNLOADS)
            copy.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._copies.with_suffix(".lock")):
                for stale in set(self._copies.iterdir()) - {copy}:
                    shutil.rmtree(stale, ignore_errors=True)
                for partial in copy.rglob(".*.partial"):  # A download that was killed leaves one.
                    partial.unlink()
                for name in wanted():
                    if not (copy / name).exists():
                        self._bucket.download(name, copy / name)
        return copy

    def remove(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)
        for name in self._bucket.files():
            self._bucket.remove(name)

    @contextlib.contextmanager
    def writing(self, overwrite: bool = False) -> Iterator[Path]:
        self.check_free()
        with failures_named(CheckpointError, f"{self} could not be written"), tempfile.TemporaryDirectory() as scratch:
            for name in self._leftovers():
                self._bucket.remove(name)
            yield (staging := Path(scratch))
            names = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
            self._bucket.put(_UNFINISHED, "\n".join(names).encode())
            for name in names:
                self._bucket.upload(staging / name, name)
            self._bucket.remove(_UNFINISHED)


def _weight_files(copy: Path, files: Collection[str]) -> list[str]:
    """Returns those of a folder's files that hold a Hugging Face model's or adapter's weights, in its best format."""
    for single in (*MODEL_FILES, *ADAPTER_FILES):
        shards = sorted(set((read_index(copy, single) or {}).values()))
        for wanted in (shards, [single]):
            if wanted and all(file in files for file in wanted):
                return wanted
    return []


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


Folder = LocalFolder | RemoteFolder


def is_url(location: Location) -> bool:
    return bool(_URL.fullmatch(os.fspath(location)))


def folder_at(location: Location) -> Folder:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location).strip() or "\0" in os.fspath(location):
        raise CheckpointError(f"A folder is named by a path or a URL, not by {location!r:.80}.")
    if not (url := _URL.fullmatch(os.fspath(location))):
        return LocalFolder(Path(location).expanduser().resolve())
    if url[1] in ("http", "https"):
        raise CheckpointError(f"{location} is a web address. Give a hub name, a folder, or the URL of a bucket.")
    return LocalFolder(Path("/", url[2]).resolve()) if url[1] == "file" else RemoteFolder(f"{url[1]}://{url[2]}")
