"""A job's input: from rows to prompts with their own options, and from their results to records."""

import dataclasses
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdecode.batch import columns, listed, row_settings
from pdecode.batch.sink import Record, as_json
from pdecode.batch.template import PromptTemplate, is_empty, keys_of, lookup
from pdecode.batch.terms import EARLY_SETTING_COLUMNS, Terms
from pdecode.checks import check_integer, check_type
from pdecode.errors import DataError, PromptError, SettingError
from pdecode.files import Reader, Row, expand
from pdecode.options import Options
from pdecode.sampling.noise import row_seed
from pdecode.text.prompts import Prompt
from pdecode.text.results import ON_REQUEST, UNRECORDED, Result
from pdecode.version_1 import Version1Reader

Source = str | os.PathLike[str] | Iterable[Any]

ROW_DIGEST_BYTES = 8
MOST_SAMPLES = 4096  # of one row
_MOST_COLUMNS = 10_000  # that a survey remembers; in JSON, every row could have its own
_RESERVED = {"row", "error", "file", "line", *(field.name for field in dataclasses.fields(Result))} - set(UNRECORDED)
_RESERVED -= set(ON_REQUEST)

Task = tuple[Prompt, Options]


class RowRequest(NamedTuple):
    prompts: list[Prompt]
    options: Options
    n: Any  # samples of each prompt, as the row gives it
    has_a_seed: bool


class Survey(NamedTuple):
    size: int  # in rows
    digest: str  # of all that was read
    rows: bytes  # a digest for each row, of the cells that the job uses
    settings: set[str]  # those that some row gives
    unused: set[str]  # the other columns that hold something, and that the job does not read


class InputOptions(NamedTuple):
    """The arguments of `run_batch` that say how to read its input."""

    file_format: str | None = None
    encoding: str | None = None
    template: str | None = None
    keep: Sequence[str] = ()
    settings: Sequence[str] | None = None
    n: int = 1
    adapters: Sequence[str] = ()  # their names


class JobInputs:
    reader_type, template_type = Reader, PromptTemplate

    def __init__(
        self, source: Source, given: InputOptions, terms: Terms, is_output: Callable[[str], bool] = lambda _: False
    ) -> None:
        """A glob does not match a file that `is_output`, so a job can write among its inputs."""
        check_type("template", given.template, str, "'Summarise: {article}'")
        check_type("encoding", given.encoding, str, "'cp1252'")
        self.n, self.terms = check_integer("n", given.n, 1, MOST_SAMPLES), terms
        self._files = expand(source, is_output) if isinstance(source, str | os.PathLike) else []
        self._listed = None if self._files else listed.Listed(source)
        self.template = None if given.template is None else self.template_type(given.template)
        self.keep, self.extra_fields = _kept_names(given.keep), list[str]()
        self._wanted = f"the columns of {given.template!r:.80}" if self.template else "a 'prompt' or 'messages' column"
        self._reader = self.reader_type(self._accepts, self._wanted, given.file_format, given.encoding)
        self._row_settings = row_settings.RowSettings(row_settings.AS_DATA if given.settings is None else "")
        self._has_ids, self._taken_indices = False, np.zeros(0, bool)  # see `_id`

        data = {key for name in self.keep for key in keys_of(name)}
        data |= self.template.columns if self.template else {"prompt", "messages"}
        self._named_settings, self._is_new = columns.named_settings(given.settings), False
        if terms.version <= 2:
            self.setting_names = EARLY_SETTING_COLUMNS - data
        elif terms.setting_columns is not None:
            self.setting_names = frozenset(terms.setting_columns)
        else:
            named, default = self._named_settings, columns.default_settings(self.template is not None, data)
            default -= set() if given.adapters else {"adapter"}
            self.setting_names, self._is_new = default if named is None else named, True
            self.terms = terms._replace(setting_columns=sorted(self.setting_names))
        self._used = {"id", *data, *self.setting_names}

    def _accepts(self, names: Collection[str]) -> bool:
        return self.template.fits(names) if self.template else "prompt" in names or "messages" in names

    def rows(self) -> Iterator[Row]:
        yield from self._listed.rows() if self._listed else ()
        for file in self._files:
            yield from self._reader.rows(file)

    def survey(self) -> Survey:
        """Reads every row. An input in which no row could work, or that asks for the impossible, is refused here."""
        digest, each, usable, first, with_id = hashlib.sha256(), bytearray(), False, None, 0
        unseen, settings, unused = {*self.keep, *(self._named_settings or ())}, set[str](), set[str]()
        for row in self.rows():
            settings.update(own := _given(row.values, self.setting_names))
            if refusal := row_settings.refusal(own):
                raise DataError(f"{row.place}: {refusal}")
            if len(unused) < _MOST_COLUMNS:
                unused.update(_given(row.values, row.values.keys() - self._used - unused))
            digest.update(_serialised(row, row.values) + b"\n")
            each += hashlib.sha256(_serialised(row, _given(row.values, self._used))).digest()[:ROW_DIGEST_BYTES]
            first, usable = first or row, usable or self._accepts(row.values)
            unseen = {name for name in unseen if keys_of(name).isdisjoint(row.values)}
            with_id += bool(_given(row.values or row.salvaged, {"id"}))
        if first is None:
            raise DataError(f"{self._files[0] if self._files else listed.NAME} has no rows.")
        if not usable:
            found = first.problem or f"it has {', '.join(map(repr, first.values))}"
            hint = " For an OpenAI Batch file, give --format openai (file_format=)." * ("custom_id" in first.values)
            raise DataError(f"No row has {self._wanted}. At {first.place}: {found}.{hint}")
        if unseen:
            purpose = "be kept" if min(unseen) in self.keep else "be a setting"
            raise DataError(f"No row has the column {min(unseen)!r}, which was to {purpose}.")
        survey = Survey(len(each) // ROW_DIGEST_BYTES, digest.hexdigest(), bytes(each), settings, unused)
        self._check_columns(survey)
        self._has_ids = with_id > 0
        if 0 < with_id < survey.size:
            self._taken_indices = self._indices_that_are_ids(survey.size)
        return survey

    def _check_columns(self, survey: Survey) -> None:
        named = self._named_settings
        if self._is_new and named is None and self.template is None:
            columns.check_no_near_miss(survey.unused)
        if named is not None and (named - self.setting_names or (survey.settings & row_settings.HONOURED) - named):
            began = ", ".join(sorted(survey.settings)) or "none"
            raise DataError(
                f"The output belongs to a job with another choice of settings, namely {began}. "
                "Leave out --settings (settings=) to resume it, or choose another output."
            )

    def _indices_that_are_ids(self, size: int) -> np.ndarray:
        taken = np.zeros(size, bool)
        for row in self.rows():
            own = str((row.values or row.salvaged).get("id")).strip().removesuffix(".0")
            if own.isdecimal() and len(own) < 20 and int(own) < size:
                taken[int(own)] = True
        return taken

    def describe_columns(self, survey: Survey) -> str:
        return columns.describe_columns(survey.settings, survey.unused)

    def choose_fields(self, shared: Options, survey: Survey) -> None:
        """Chooses the fields that the records have only on request. Kept columns make way for them."""

        def asked(option: str) -> bool:
            return bool(getattr(shared, option)) or option in survey.settings

        several = self.n > 1 or "n" in survey.settings
        wanted = {
            "top_logprobs": asked("top_logprobs"),
            "prompt_logprobs": asked("prompt_logprobs"),
            "prompt_top_logprobs": asked("top_logprobs") and asked("prompt_logprobs"),
            "tool_calls": asked("tools"),
            "closing_text": asked("close_in_time") and self.terms.version > 2,  # all of a job's records are alike
            "sample": several,
            "samples": several,
        }
        self.extra_fields = [name for name, there in wanted.items() if there]
        self.keep = _kept_names(self.keep, self.extra_fields)

    def heading(self, index: int, row: Row) -> dict[str, Any]:
        """Returns the fields that a row's record takes from the input."""
        kept = {field: lookup(row.values or row.salvaged, name) for name, field in self.keep.items()}
        return {**kept, "id": self._id(index, row), "row": index}

    def _id(self, index: int, row: Row) -> Any:
        """Returns the row's own id, or else its index. It is None where either could be taken for another row's."""
        if not self._has_ids:
            return index
        if row.problem:  # only its first cell is sure to stand under the right column
            return _given(dict(itertools.islice(row.salvaged.items(), 1)), {"id"}).get("id")
        own = _given(row.values, {"id"})
        return own["id"] if own else None if self._taken_indices[index] else index

    def tasks(self, index: int, row: Row, shared: Options) -> list[Task]:
        """Returns what is decoded for a row."""
        if row.problem:
            raise DataError(row.problem[0].upper() + row.problem[1:] + ".")
        prompts, options, n, has_a_seed = self._request(index, row, shared)
        check_integer("n", n, 1, MOST_SAMPLES // len(prompts))

        def seed(sample: int) -> int:
            """Returns a sample's seed, as `generate_batch` would choose it.

            Samples past the job's `n` count down, so that none is another row's.
            """
            assert options.seed is not None
            if has_a_seed or sample < self.n:
                return row_seed(options.seed, sample + index * self.n * (not has_a_seed))
            return row_seed(seed(0), -sample)

        repeated = (prompt for prompt in prompts for _ in range(n))
        return [(prompt, options.with_seed(seed(sample))) for sample, prompt in enumerate(repeated)]

    def records(self, index: int, row: Row, tasks: Sequence[Task], results: Sequence[Result]) -> list[Record]:
        several, heading = "samples" in self.extra_fields, self.heading(index, row)
        numbers = ({"sample": sample, "samples": len(results)} if several else {} for sample in range(len(results)))
        unasked = set(ON_REQUEST).difference(self.extra_fields)
        fields = ({name: x for name, x in result.to_dict().items() if name not in unasked} for result in results)
        return [{**heading, **number, **own} for number, own in zip(numbers, fields)]

    def failure(self, index: int, row: Row, cause: Exception) -> Record:
        outcome: Record = {"text": "", "tokens": [], "finish_reason": "error", "stats": None}
        where = {"error": f"Line {row.line}: {cause}", "file": row.file, "line": row.line}
        return {**self.heading(index, row), **outcome, **where}

    def _request(self, index: int, row: Row, shared: Options) -> RowRequest:
        prompt, settings = self._prompt(row), _given(row.values, self.setting_names)
        return RowRequest([prompt], *self._row_settings.apply(settings, shared, self.n), "seed" in settings)

    def _prompt(self, row: Row) -> Prompt:
        if self.template:
            return self.template.fill(row.values)
        given = _given(row.values, {"prompt", "messages"})
        if len(given) != 1:
            fault = "The row has both 'prompt' and 'messages'." if given else "The prompt is missing or empty."
            raise PromptError(fault)
        return given["prompt"] if "prompt" in given else row_settings.nested("messages", given["messages"])


_FIRST_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty"


class _Version1Template(PromptTemplate):
    braces = re.compile(r"\{\{|\}\}|\{([\w -]+)\}")


class Version1Inputs(JobInputs):
    """For a job that was begun in that format version. Its rows had fewer settings, and kept ones counted too."""

    reader_type, template_type = Version1Reader, _Version1Template

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        known = frozenset({"seed", "max_new_tokens", "schema", "json_schema", *_FIRST_SAMPLING})
        self.setting_names = known - (self.template.columns if self.template else set())


def _given(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Returns those of the named cells that hold something."""
    return {name: value for name, value in values.items() if name in names and not is_empty(value)}


def _serialised(row: Row, values: dict[str, Any]) -> bytes:
    try:
        return json.dumps(values, sort_keys=True, default=as_json).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{row.place}: the row cannot be written as JSON: {error}.") from None


def _kept_names(keep: Any, taken: Collection[str] = ()) -> dict[str, str]:
    """Returns each column's field in the records, which is `input_NAME` where records have a NAME of their own."""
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
