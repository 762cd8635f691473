"""A job's input: from rows of files to prompts with their own options."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pdecode.errors import DataError, PromptError, SettingError
from pdecode.files import Row, expand, read_rows
from pdecode.files.rows import column_key
from pdecode.grammar import JsonSchema
from pdecode.sampling import Sampling
from pdecode.sampling.noise import row_seed
from pdecode.text.options import Options
from pdecode.text.prompts import Prompt
from pdecode.text.results import Result

_FIELD = re.compile(r"\{\{|\}\}|\{([\w -]+)\}")
_RESERVED = {"id", "row", "error", "file", "line", *(field.name for field in dataclasses.fields(Result))}
_SCHEMAS_KEPT = 32


class Inputs:
    def __init__(
        self, source: str | os.PathLike[str], file_format: str | None, template: str | None, keep: Sequence[str]
    ) -> None:
        self.files, self._format, self._template = expand(source), file_format, template
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        if taken := _RESERVED.intersection(self._keep) - {"id"}:
            raise SettingError(f"The column {min(taken)!r} cannot be kept: records have a field of that name.")
        self._columns = {column_key(name) for name in _FIELD.findall(template or "") if name}
        if template is not None and not self._columns:
            raise SettingError("The template names no column. Write one in braces, as in 'Summarise: {article}'.")
        self._schema = functools.lru_cache(_SCHEMAS_KEPT)(lambda text: JsonSchema(json.loads(text)))

    def _accepts(self, names: Collection[str]) -> bool:
        return self._columns <= set(names) if self._columns else "prompt" in names or "messages" in names

    def rows(self) -> Iterator[Row]:
        for file in self.files:
            yield from read_rows(file, self._accepts, self._wanted(), self._format)

    def _wanted(self) -> str:
        return f"the template's columns {sorted(self._columns)}" if self._columns else "a 'prompt' or 'messages' column"

    def survey(self) -> tuple[int, str]:
        """The number of rows, and a digest of them. A file in which no row could work is refused here."""
        digest, count, usable, first = hashlib.sha256(), 0, False, None
        unseen = {column_key(name): name for name in self._keep}
        for row in self.rows():
            digest.update(json.dumps(row.values, sort_keys=True, default=str).encode() + b"\n")
            count, first, usable = count + 1, first or row, usable or self._accepts(row.values)
            unseen = {key: name for key, name in unseen.items() if key not in row.values}
        if first is None:
            raise DataError(f"{self.files[0]} has no rows.")
        if not usable:
            found = first.problem or f"it has {', '.join(map(repr, first.values))}"
            raise DataError(f"No row has {self._wanted()}. At {first.place}: {found}.")
        if unseen:
            raise DataError(f"No row has the column {min(unseen.values())!r}, which was to be kept.")
        return count, digest.hexdigest()

    def heading(self, index: int, row: Row) -> dict[str, Any]:
        """The fields that a row's record takes from the input."""
        given = row.values.get("id")
        kept = {name: row.values.get(column_key(name)) for name in self._keep}
        return {**kept, "id": index if given in (None, "") else given, "row": index}

    def job(self, index: int, row: Row, shared: Options) -> tuple[Prompt, Options]:
        if row.problem:
            raise DataError(row.problem[0].upper() + row.problem[1:] + ".")
        values = {key: value for key, value in row.values.items() if value is not None and value != ""}
        assert shared.seed is not None
        changes: dict[str, Any] = {"seed": row_seed(shared.seed, index)}
        own = {key: value for key, value in values.items() if key not in self._columns}
        changes |= {name: _number(name, own[name]) for name in ("seed", "max_new_tokens") if name in own}
        if sampling := {name: _number(name, own[name]) for name in Sampling.traced if name in own}:
            changes["sampling"] = (
                dataclasses.replace(shared.sampling, **sampling) if shared.sampling else Sampling(**sampling)
            )
        if schema := [own[name] for name in ("schema", "json_schema") if name in own]:
            if not isinstance(parsed := _nested("schema", schema[0]), dict | bool):  # text would be taken for a path
                raise DataError("The row's schema must be a JSON object.")
            changes["constraint"] = self._schema(json.dumps(parsed))
        return self._prompt(row.values, values), shared.replace(**changes)

    def _prompt(self, cells: dict[str, Any], values: dict[str, Any]) -> Prompt:
        def cell(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            if (value := cells.get(column_key(match[1]))) is None:
                raise PromptError(f"The row has no value for the template's {match[0]}.")
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

        if self._template is not None:
            return _FIELD.sub(cell, self._template)
        if ("prompt" in values) == ("messages" in values):
            raise PromptError(
                "The row has both 'prompt' and 'messages'." if "prompt" in values else "The prompt is missing or empty."
            )
        return values["prompt"] if "prompt" in values else _nested("messages", values["messages"])


def _nested(name: str, value: Any) -> Any:
    """In a table, a list or an object is written as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise DataError(f"The row's {name} is not valid JSON.") from None


def _number(name: str, value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text) and name in ("seed", "max_new_tokens", "top_k"):
            raise DataError(f"The row's {name}, {value!r}, is ambiguous. Write it without separators.")
        try:
            value = int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))
        except ValueError:
            raise DataError(f"The row's {name}, {value!r}, is not a number.") from None
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value
