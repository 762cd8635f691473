"""A job's input: from rows to prompts with their own options, and from their results to records."""

import dataclasses
import hashlib
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pdecode.batch import listed, row_settings
from pdecode.batch.sink import Record, plain
from pdecode.batch.template import Template, keys_of, lookup
from pdecode.checks import check_integer, check_type
from pdecode.errors import DataError, PromptError, SettingError
from pdecode.files import Reader, Row, expand
from pdecode.options import Options
from pdecode.sampling.noise import row_seed
from pdecode.text.prompts import Prompt
from pdecode.text.results import ON_REQUEST, Result
from pdecode.version_1 import Version1Reader

Source = str | os.PathLike[str] | Iterable[Any]

ROW_DIGEST_BYTES = 8
MOST_SAMPLES = 4096  # of one row
_RESERVED = {"row", "error", "file", "line", *(field.name for field in dataclasses.fields(Result))} - {*ON_REQUEST}

Task = tuple[Prompt, Options]


class Survey(NamedTuple):
    size: int  # in rows
    digest: str  # of all that was read
    rows: bytes  # a digest for each row, of the cells that the job uses
    settings: set[str]  # those that some row gives


class Inputs:
    reader_type, template_type = Reader, Template

    def __init__(
        self,
        source: Source,
        file_format: str | None,
        template: str | None,
        keep: Sequence[str],
        encoding: str | None = None,
        n: int = 1,
    ) -> None:
        check_integer("n", n, 1, MOST_SAMPLES)
        check_type("template", template, str, "'Summarise: {article}'")
        check_type("encoding", encoding, str, "'cp1252'")
        self._files = expand(source) if isinstance(source, str | os.PathLike) else []
        self._listed = None if self._files else listed.Listed(source)
        self.template = None if template is None else self.template_type(template)
        self.keep, self.n, self.extra_fields = _kept_names(keep), n, list[str]()
        self._wanted = "a 'prompt' or 'messages' column" if template is None else f"the columns of {template!r:.80}"
        self._reader = self.reader_type(self._accepts, self._wanted, file_format, encoding)
        self._row_settings = row_settings.RowSettings(row_settings.AS_DATA)
        data = {key for name in self.keep for key in keys_of(name)}
        data |= self.template.columns if self.template else {"prompt", "messages"}
        self.setting_names = (row_settings.HONOURED | row_settings.REFUSED) - data
        self._used = {"id", *data, *self.setting_names}

    def _accepts(self, names: Collection[str]) -> bool:
        return self.template.fits(names) if self.template else "prompt" in names or "messages" in names

    def rows(self) -> Iterator[Row]:
        yield from self._listed.rows() if self._listed else ()
        for file in self._files:
            yield from self._reader.rows(file)

    def survey(self) -> Survey:
        """Reads every row. An input in which no row could work, or that asks for the impossible, is refused here."""
        digest, each, usable, first = hashlib.sha256(), bytearray(), False, None
        unseen, settings = set(self.keep), set[str]()
        for row in self.rows():
            settings.update(own := _given(row, self.setting_names))
            if refusal := row_settings.refusal(own):
                raise DataError(f"{row.place}: {refusal}")
            digest.update(_serialised(row.values) + b"\n")
            each += hashlib.sha256(_serialised(_given(row, self._used))).digest()[:ROW_DIGEST_BYTES]
            first, usable = first or row, usable or self._accepts(row.values)
            unseen = {name for name in unseen if keys_of(name).isdisjoint(row.values)}
        if first is None:
            raise DataError(f"{self._files[0] if self._files else listed.NAME} has no rows.")
        if not usable:
            found = first.problem or f"it has {', '.join(map(repr, first.values))}"
            hint = " For an OpenAI Batch file, give --format openai (file_format=)." * ("custom_id" in first.values)
            raise DataError(f"No row has {self._wanted}. At {first.place}: {found}.{hint}")
        if unseen:
            raise DataError(f"No row has the column {min(unseen)!r}, which was to be kept.")
        return Survey(len(each) // ROW_DIGEST_BYTES, digest.hexdigest(), bytes(each), settings)

    def choose_fields(self, shared: Options, survey: Survey) -> None:
        """Those that the records have only on request. Kept columns make way for them."""
        top, prompt = (getattr(shared, name) or name in survey.settings for name in ON_REQUEST[:2])
        several = self.n > 1 or "n" in survey.settings
        tools = shared.tools or "tools" in survey.settings
        wanted = zip((*ON_REQUEST, "sample", "samples"), (top, prompt, top and prompt, tools, several, several))
        self.extra_fields = [name for name, there in wanted if there]
        self.keep = _kept_names(self.keep, self.extra_fields)

    def heading(self, index: int, row: Row) -> dict[str, Any]:
        """The fields that a row's record takes from the input."""
        kept = {field: lookup(row.values, name) for name, field in self.keep.items()}
        return {**kept, "id": _given(row, {"id"}).get("id", index), "row": index}

    def tasks(self, index: int, row: Row, shared: Options) -> list[Task]:
        """What is decoded for a row."""
        if row.problem:
            raise DataError(row.problem[0].upper() + row.problem[1:] + ".")
        prompts, settings, shared = self._request(index, row, shared)
        options, n = self._row_settings.apply(settings, shared, self.n)
        check_integer("n", n, 1, MOST_SAMPLES // len(prompts))

        def seed(sample: int) -> int:
            """As in `generate_batch`. Samples past the job's `n` count down, so that none is another row's."""
            assert options.seed is not None
            if "seed" in settings or sample < self.n:
                return row_seed(options.seed, sample + index * self.n * ("seed" not in settings))
            return row_seed(seed(0), -sample)

        repeated = (prompt for prompt in prompts for _ in range(n))
        return [(prompt, options.replace(seed=seed(sample))) for sample, prompt in enumerate(repeated)]

    def records(self, index: int, row: Row, tasks: Sequence[Task], results: Sequence[Result]) -> list[Record]:
        several, heading = "samples" in self.extra_fields, self.heading(index, row)
        numbers = ({"sample": sample, "samples": len(results)} if several else {} for sample in range(len(results)))
        return [{**heading, **number, **result.to_dict()} for number, result in zip(numbers, results)]

    def failure(self, index: int, row: Row, cause: Exception) -> Record:
        outcome: Record = {"text": "", "tokens": [], "finish_reason": "error", "stats": None}
        where = {"error": f"Line {row.line}: {cause}", "file": row.file, "line": row.line}
        return {**self.heading(index, row), **outcome, **where}

    def _request(self, index: int, row: Row, shared: Options) -> tuple[list[Prompt], dict[str, Any], Options]:
        """A row's prompts, its own settings, and the options that those change."""
        return [self._prompt(row)], _given(row, self.setting_names), shared

    def _prompt(self, row: Row) -> Prompt:
        if self.template:
            return self.template.fill(row.values)
        given = _given(row, {"prompt", "messages"})
        if len(given) != 1:
            raise PromptError(
                "The row has both 'prompt' and 'messages'." if given else "The prompt is missing or empty."
            )
        return given["prompt"] if "prompt" in given else row_settings.nested("messages", given["messages"])


_FIRST_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty"


class _Version1Template(Template):
    braces = re.compile(r"\{\{|\}\}|\{([\w -]+)\}")


class Version1Inputs(Inputs):
    """For a job that was begun in that format version. Its rows had fewer settings, and kept ones counted too."""

    reader_type, template_type = Version1Reader, _Version1Template

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        known = frozenset({"seed", "max_new_tokens", "schema", "json_schema", *_FIRST_SAMPLING})
        self.setting_names = known - (self.template.columns if self.template else set())


def _given(row: Row, names: Collection[str]) -> dict[str, Any]:
    """Those of the named cells that hold something. pandas writes NaN for nothing."""

    def empty(value: Any) -> bool:
        return (
            value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))
        )

    return {name: value for name, value in row.values.items() if name in names and not empty(value)}


def _serialised(values: dict[str, Any]) -> bytes:
    try:
        return json.dumps(values, sort_keys=True, default=plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"A row cannot be written as JSON: {error}.") from None


def _kept_names(keep: Any, taken: Collection[str] = ()) -> dict[str, str]:
    """Each column with its field in the records, which is `input_NAME` where records have a NAME of their own."""
    names = [keep] if isinstance(keep, str) else () if keep is None else keep
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise SettingError(f"keep must be a column's name or a list of them, not {keep!r:.80}.")
    fields = {}
    for name in names:
        field = name
        while field in _RESERVED or field in taken or (field != name and field in names):
            field = f"input_{field}"
        fields[name] = field
    return fields
