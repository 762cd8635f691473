"""The errors that a user can cause. Each message names the cause and, where there is one, the remedy."""

import contextlib
from collections.abc import Iterator


class PdecodeError(Exception):
    """The base of every error below."""


class SettingError(PdecodeError, ValueError):
    """A setting is out of range, or cannot be combined with another."""


class PromptError(PdecodeError, ValueError):
    """A prompt is empty, malformed or too long for the model."""


class ContextLengthError(PromptError):
    """A prompt leaves no room in the model's context."""


class CheckpointError(PdecodeError):
    """A model, adapter or index cannot be found, read, written or used here."""


class ConstraintError(PdecodeError, ValueError):
    """A schema, grammar or pattern is broken, unsupported or cannot be met."""


class DataError(PdecodeError, ValueError):
    """An input or output file cannot be used."""


class DecodingError(PdecodeError):
    """Decoding started but could not go on."""


class AllBannedError(DecodingError, ValueError):
    """A request's own bans leave no token that may come next."""


class QueueFullError(PdecodeError):
    """An engine has as many requests waiting as its `max_waiting` allows. Try again later."""


def named(kind: type[PdecodeError], what: str, error: Exception, remedy: str = "") -> PdecodeError:
    """Returns an error of pdecode's as it is, and any other as the cause of a `kind`."""
    if isinstance(error, PdecodeError):
        return error
    cause = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
    if isinstance(error, FileNotFoundError):
        cause = f"{error.filename or error} does not exist"
    own = kind(f"{what}: {cause}. {remedy}".rstrip())
    own.__cause__ = error
    return own


@contextlib.contextmanager
def failures_named(kind: type[PdecodeError], what: str, remedy: str = "") -> Iterator[None]:
    """Turns any error into a `kind`. Stores and readers each raise errors of their own, bare Exceptions among them."""
    try:
        yield
    except PdecodeError:
        raise
    except Exception as error:
        raise named(kind, what, error, remedy) from error


@contextlib.contextmanager
def prefixed(place: str, kind: type[PdecodeError] = PdecodeError) -> Iterator[None]:
    """Begins the message of an error of this kind with the place where it arose, such as "Row 3:"."""
    try:
        yield
    except kind as error:
        raise type(error)(f"{place} {error}") from None
