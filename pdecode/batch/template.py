"""Builds a prompt from a row's columns."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from pdecode.checks import plain
from pdecode.errors import PromptError, SettingError
from pdecode.files.header import column_key

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")
_NAME = re.compile(r"[\w -]+|[^\W\d][\w -]*(?:\.\w+|\[\w+\])+")
_STEP = re.compile(r"(?=[.\[])")
_FORMATTED = re.compile(r"(\w+)(?:![rsa]|:[<>^,.\d]\S*)")


def lookup(values: Mapping[str, Any], name: str) -> Any:
    """Returns a column, or a part of one such as `meta.title` or `turns[0]`. None if there is none."""
    if column_key(name) in values:
        return values[column_key(name)]
    root, *steps = _STEP.split(name)
    value = values.get(column_key(root))
    for step in (step.strip(".[]") for step in steps):
        if isinstance(value, str):  # in a table, a list or an object is written as JSON
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return None
        parts = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, Mapping) else {}
        value = {column_key(str(key)): part for key, part in parts.items()}.get(column_key(step))
    return value


def is_empty(value: Any) -> bool:
    """Returns whether a cell holds nothing, for which pandas writes NaN."""
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def keys_of(name: str) -> set[str]:
    """Returns the columns that could hold it."""
    return {column_key(name), column_key(_STEP.split(name)[0])}


class PromptTemplate:
    """A plain name in braces must be a column. Other braces, as in JSON, are text unless they name one."""

    braces = _BRACES

    def __init__(self, text: str) -> None:
        self.text = text
        fields = [field for field in self.braces.findall(text) if field]
        self.required = sorted({field for field in fields if _NAME.fullmatch(field)})
        self.columns = {key for field in fields for key in keys_of(field)}
        if not fields:
            raise SettingError("The template names no column. Write one in braces, as in 'Summarise: {article}'.")

    def fits(self, names: Collection[str]) -> bool:
        if not self.required:
            return not self.columns.isdisjoint(names)
        return all(not keys_of(name).isdisjoint(names) for name in self.required)

    def fill(self, values: Mapping[str, Any]) -> str:
        """Returns a row's prompt. It refuses a row that has nothing to put in, whose answer would be invented."""
        cells = []

        def cell(match: re.Match[str]) -> str:
            if (field := match[1]) is None:
                return match[0][0]
            if not _NAME.fullmatch(field) and column_key(field) not in values:
                if (formatted := _FORMATTED.fullmatch(field)) and column_key(formatted[1]) in values:
                    raise PromptError(f"The template's {match[0]} has a format, which is not supported.")
                return match[0]
            if (value := lookup(values, field)) is None:
                raise PromptError(f"The row has no value for the template's {match[0]}.")
            value = plain(value)
            cells.append(value := "" if is_empty(value) else value)
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

        prompt = self.braces.sub(cell, self.text)
        if all(not value.strip() if isinstance(value, str) else value in ([], {}) for value in cells):
            raise PromptError("Every cell that the template names is empty.")
        return prompt
