"""Decides which of an input's columns are settings, and tells the user. All the others are data."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from pdecode.batch.row_settings import AS_DATA, HONOURED, REFUSED
from pdecode.errors import DataError, SettingError
from pdecode.files.header import column_key

# What other programs call our settings.
_OTHER_NAMES = {
    "system": "system_prompt system_message system_instruction system_instructions sys_prompt",
    "max_new_tokens": "max_length max_len max_new_length max_output_tokens max_gen_toks max_gen_len num_predict",
    "min_new_tokens": "min_length",
    "stop": "stops stop_sequence stop_sequences stop_string stop_strings stop_words",
    "stop_tokens": "eos_token_id",
    "n": "num_return_sequences num_samples n_samples",
    "temperature": "temp",
    "seed": "random_seed",
    "schema": "guided_json response_schema output_schema",
    "regex": "guided_regex",
    "thinking": "enable_thinking",
    "template_args": "chat_template_kwargs",
    "repetition_penalty": "repeat_penalty",
}
_MEANT = {name.replace("_", ""): name for name in HONOURED - {"adapter"}}  # Without adapters, that is data.
_MEANT |= {other.replace("_", ""): name for name, others in _OTHER_NAMES.items() for other in others.split()}
_SHORTEST_MISSPELT, _ALIKE = 6, 0.88  # a short name is close to many ordinary words, as `seed` is to `speed`
_MOST_LISTED = 20


def named_settings(settings: Any) -> frozenset[str] | None:
    """Returns the columns that a job's `settings` argument names, or None if it was left out."""
    if settings is None:
        return None
    names = [settings] if isinstance(settings, str) else settings
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise SettingError(f"settings must be a column's name or a list of them, not {settings!r:.80}.")
    keys = frozenset(map(column_key, names))
    if unknown := sorted(keys - HONOURED):
        raise SettingError(f"{unknown[0]!r:.80} is no setting of a row. Those are: {', '.join(sorted(HONOURED))}.")
    return keys


def default_settings(has_template: bool, data: Collection[str]) -> frozenset[str]:
    """Returns the names that are settings where the job names none. `data` are the columns that it uses otherwise.

    A template is filled from a table that was made for another purpose, so none of its columns is one.
    """
    return frozenset() if has_template else (HONOURED | REFUSED).difference(data)


def check_no_near_miss(unused: Iterable[str]) -> None:
    """Refuses a column that would be passed over, though its name suggests that it was meant as a setting."""
    long_names = [name for name in _MEANT if len(name) >= _SHORTEST_MISSPELT]
    for column in sorted(unused):
        letters = column.replace("_", "")[:40]
        if close := [letters] if letters in _MEANT else difflib.get_close_matches(letters, long_names, 1, _ALIKE):
            meant = _MEANT[close[0]]
            raise DataError(f"The column {column!r:.80} is not a setting, but {meant!r} is. Rename it. {AS_DATA}")


def describe_columns(settings: Collection[str], unused: Collection[str]) -> str:
    """Returns the line with which a job starts. It is empty if every column is a prompt's, an id or kept."""
    parts = [f"Columns that are settings: {_listed(settings)}."] if settings else []
    if unused:
        parts.append(f"Columns that are not used: {_listed(unused)}.")
    if possible := HONOURED.intersection(unused):
        parts.append(f"To make {min(possible)!r} a setting, name it with --settings (settings=).")
    return " ".join(parts)


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(f"{name!r:.80}" for name in sorted(names)[:_MOST_LISTED])
    return shown if len(names) <= _MOST_LISTED else f"{shown} and others"
