"""The errors that a user can cause. Each message names the cause and, where there is one, the remedy."""

import contextlib
from collections.abc import Iterator


class PdecodeError(Exception):
    """The base of every error below."""


class SettingError(PdecodeError, ValueError):
    """A setting is out of range, or cannot be combined with another."""


class PromptError(PdecodeError, ValueError):
    """A prompt is empty, malformed or too long for the model."""


class CheckpointError(PdecodeError):
    """A model, adapter or index cannot be found, read, written or used here."""


class ConstraintError(PdecodeError, ValueError):
    """A schema, grammar or pattern is broken, unsupported or cannot be met."""


class DataError(PdecodeError, ValueError):
    """An input or output file cannot be used."""


class DecodingError(PdecodeError):
    """Decoding started but could not go on."""


@contextlib.contextmanager
def failures_named(kind: type[PdecodeError], what: str, remedy: str = "") -> Iterator[None]:
    """Turns any error into a `kind`. Stores and readers each raise errors of their own, bare Exceptions among them."""
    try:
        yield
    except PdecodeError:
        raise
    except FileNotFoundError as error:
        raise kind(f"{what}: {error.filename or error} does not exist. {remedy}".rstrip()) from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
        raise kind(f"{what}: {cause}. {remedy}".rstrip()) from error
