"""OpenAI Batch files as a job's input and output, with a request or its response on each line."""

import hashlib
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pdecode.batch import columns
from pdecode.batch.inputs import InputOptions, JobInputs, RowRequest, Source, Survey, Task
from pdecode.batch.sink import Record, openai_id
from pdecode.batch.terms import Terms
from pdecode.checks import check_choice
from pdecode.errors import DataError, SettingError
from pdecode.files import Reader, Row
from pdecode.loading.language_model import LanguageModel
from pdecode.openai import error_code, read_request, response_body
from pdecode.options import Options
from pdecode.text.results import Result

_FIELDS = "custom_id", "method", "url", "body"


class OpenAIInputs(JobInputs):
    def __init__(
        self, lm: LanguageModel, source: Source, given: InputOptions, terms: Terms, is_output: Callable[[str], bool]
    ) -> None:
        if lm.tokenizer is None:
            raise SettingError("OpenAI's format needs a tokenizer, and this checkpoint has none.")
        super().__init__(source, given, terms, is_output)
        self._lm, self._wanted = lm, "OpenAI's custom_id, method, url and body"
        self._adapters = given.adapters
        self._reader = Reader(self._accepts, self._wanted, "jsonl", given.encoding)
        self.setting_names, self._used, self._first = frozenset(), set(_FIELDS), np.zeros(0, bool)

    def _accepts(self, names: Collection[str]) -> bool:
        return any(name in names for name in ("custom_id", "body"))

    def survey(self) -> Survey:
        """Surveys the input, and finds the lines that repeat an earlier one's id.

        Any line may set a cut-off, or be a chat.
        """
        survey, names = super().survey(), (ascii(row.values.get("custom_id")).encode() for row in self.rows())
        digests = np.fromiter((hashlib.sha256(name).digest() for name in names), "S16")
        self._first = np.zeros(survey.size, bool)
        self._first[np.unique(digests, return_index=True)[1]] = True
        return survey._replace(settings={"raw", "top_p"})

    def describe_columns(self, survey: Survey) -> str:
        return columns.describe_columns((), survey.unused)

    def records(self, index: int, row: Row, tasks: Sequence[Task], results: Sequence[Result]) -> list[Record]:
        request = read_request(self._lm, row.values["url"], row.values["body"], tasks[0][1], self.n)
        body = response_body(self._lm, request, results, f"{index:012}")
        response = {"status_code": 200, "request_id": f"req_{index:012}", "body": body}
        return [{"id": openai_id(index), "custom_id": row.values["custom_id"], "response": response, "error": None}]

    def failure(self, index: int, row: Row, cause: Exception) -> Record:
        error = {"code": error_code(cause), "message": f"Line {row.line}: {cause}"}
        return {"id": openai_id(index), "custom_id": row.values.get("custom_id"), "response": None, "error": error}

    def _request(self, index: int, row: Row, shared: Options) -> RowRequest:
        name, method, url, body = map(row.values.get, _FIELDS)
        if not isinstance(name, str) or not name:
            raise DataError("The custom_id must be a string, and not empty.")
        if not self._first[index]:
            raise DataError(f"An earlier line has the custom_id {name!r:.80}.")
        check_choice("The method", method, ["POST"])
        request = read_request(self._lm, url, body, shared, self.n)
        if request.body.stream:
            raise SettingError("The body's 'stream' is not supported in a file.")
        options, model = request.options, request.body.model
        if self._adapters and model not in (None, ""):  # A misspelt name must not be answered by the base model.
            check_choice("The body's model", model, [*self._adapters, self._lm.name])
            options = options.replace(adapter=model if model in self._adapters else None)
        return RowRequest(request.prompts, options, request.n, request.body.seed is not None)
