"""The errors that a user can cause. Each message names the cause and, where there is one, the remedy."""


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
