"""Finds a model's folder, downloading only the files that pdecode reads."""

import contextlib
import functools
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdecode.checks import check_choice
from pdecode.errors import CheckpointError, SettingError, failures_named
from pdecode.loading.checkpoint.files import MODEL_FILES, Files, read_index, read_json
from pdecode.loading.storage import Location, folder_at, is_url

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
# Without one of these, if the repository has it, a model would load and behave otherwise.
_DECISIVE_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_DECISIVE_FILES += ["chat_template.jinja", "model.safetensors.index.json"]


class _NotCached(CheckpointError):
    """The hub cannot be reached, and the cache lacks a file."""


class HubName(str):
    """A repository's name, with what else finds a model in it. It is shown and stored as the bare name."""

    revision: str | None = None
    subfolder: str = ""
    token: str | None = None

    @functools.cached_property
    def commit(self) -> str | None:
        """The commit of the config as it is served. The hub is asked once, so that all the files belong together.

        A mirror's record of a repository may name a newer one than it holds.
        """
        from huggingface_hub import errors, hf_hub_download

        with contextlib.suppress(errors.EntryNotFoundError):  # an adapter has none
            return Path(hf_hub_download(self, "config.json", revision=self.revision, token=self.token)).parent.name
        return self.revision


def pinned(name: Location, revision: str | None, subfolder: str | None = None, token: str | None = None) -> Location:
    for option, value in (("revision", revision), ("subfolder", subfolder), ("token", token)):
        if value is not None and not (isinstance(value, str) and value):
            raise SettingError(f"{option} must be text that is not empty.")
    if not isinstance(name, str) or is_url(name) or os.path.isdir(os.path.expanduser(name)):
        if revision or token:
            raise SettingError(f"revision and token are for a model on the hub, and {name} is a folder.")
        return name if subfolder is None else f"{str(name).rstrip('/')}/{subfolder}"
    found = HubName(name)
    if isinstance(name, HubName) and (revision, subfolder, token) == (None, None, None):
        revision, subfolder, token = name.revision, name.subfolder, name.token
    found.revision, found.subfolder, found.token = revision, (subfolder or "").strip("/"), token
    return found


def shipped(name: str) -> Path:
    """Returns the folder of a checkpoint that comes with pdecode, for SmolLM2-135M-Instruct.

    Args:
        name: "demo-adapter", "demo-adapter-hedged" or "smollm2-135m-eagle3".

    Raises:
        SettingError: The name is another.
    """
    check_choice("name", name, ("demo-adapter", "demo-adapter-hedged", "smollm2-135m-eagle3"))
    package = Path(__file__).parents[2]
    installed = package / "checkpoints" / name
    return installed if installed.is_dir() else package.parent / "checkpoints" / name


def find_folder(name: str | os.PathLike[str], weights: bool = True, files: Files = MODEL_FILES) -> Path:
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise CheckpointError(f"A model is named by a hub name or a folder, not by {name!r:.80}.")
    if is_url(name):
        return folder_at(name).fetch(weights)
    with failures_named(CheckpointError, f"{name!r:.80} cannot be opened"):
        if (path := Path(name).expanduser()).is_dir():
            return path
    if path.exists():
        raise CheckpointError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"The folder {path} does not exist.")
    with _no_progress_bars():
        folder = _small_files(name)
    for single in files if weights else ():
        shards = sorted(set((read_index(folder, single) or {}).values()))
        for wanted in filter(None, (shards, [single])):  # an index may be left over from before a model was shrunk
            if not all((folder / file).exists() for file in wanted):
                folder = _download(name, list(map(glob.escape, wanted)), top_only=False)
            if all((folder / file).exists() for file in wanted):
                return folder
        if shards:
            break
    return folder


def _small_files(name: str) -> Path:
    """Offline, a cache that transformers filled has to do. It lacks the files for which transformers had no use."""
    try:
        return _download(name, _SMALL_FILES)
    except _NotCached:
        folder = _download(name, _DECISIVE_FILES)
    settings = read_json(folder / "tokenizer_config.json", required=False)
    has_a_template = settings.get("chat_template") or (folder / "chat_template.jinja").exists()
    return folder if has_a_template else _download(name, ["chat_template.json"])


def code_files(name: str) -> list[Path]:
    """Returns the Python that comes with a model, to be copied. It is never run."""
    on_hub = not is_url(name) and not Path(name).is_absolute()
    return sorted((_download(name, ["*.py"]) if on_hub else folder_at(name).fetch(weights=False)).glob("*.py"))


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    from huggingface_hub import utils

    # The environment variable outranks these switches, and they warn if it is set.
    switch = not utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if switch:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if switch:
            utils.enable_progress_bars()


def _download(name: str, patterns: list[str], top_only: bool = True) -> Path:
    from huggingface_hub import errors, snapshot_download

    name = name if isinstance(name, HubName) else HubName(name)
    inside = f"{name.subfolder}/" if name.subfolder else ""
    files: Any = {"allow_patterns": [inside + pattern for pattern in patterns]}
    files["ignore_patterns"] = [f"{inside}*/*"] if top_only else None
    try:
        return Path(snapshot_download(name, revision=name.commit, token=name.token, **files), name.subfolder)
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no revision {name.revision!r}.") from None
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{name!r} is neither a folder nor a model on the hub. Check the spelling; if it is private, log in."
        ) from None
    except Exception as error:  # the libraries for HTTP and for chunked files each raise errors of their own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.LocalEntryNotFoundError) or hasattr(error, "snapshot_path"):
            raise _NotCached(f"{name!r} is not a folder and could not be downloaded; check the name: {cause}") from None
        raise CheckpointError(
            f"{name!r} could not be downloaded. What has arrived is kept. The cause: {cause}"
        ) from error
