"""OpenAI Batch files as a job's input: a request for a chat or a plain completion on each line."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pdecode.batch import columns, openai_responses
from pdecode.batch.inputs import InputOptions, Inputs, Source, Survey, Task
from pdecode.batch.row_settings import RowSettings
from pdecode.batch.sink import Record
from pdecode.batch.terms import Terms
from pdecode.checks import check_choice
from pdecode.errors import DataError, PromptError, SettingError
from pdecode.files import Reader, Row
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.sampling import Sampling
from pdecode.text.prompts import Prompt, is_messages
from pdecode.text.results import Result

_CHAT, _PLAIN = "/v1/chat/completions", "/v1/completions"
_FIELDS = "custom_id", "method", "url", "body"
# OpenAI's settings, and those that vLLM adds, under the names of a row's.
_SETTINGS = {name: name for name in (*Sampling.traced, "max_tokens", "max_completion_tokens", "n", "seed", "stop")}
_SETTINGS |= {"min_tokens": "min_tokens", "bad_words": "banned", "chat_template_kwargs": "template_args"}
_TOOLS = "tools", "tool_choice", "parallel_tool_calls"
_OWN = {_CHAT: {"messages", "logprobs", "top_logprobs", *_TOOLS}, _PLAIN: {"prompt", "logprobs", "echo", "best_of"}}
_WITHOUT_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention"}
_NEUTRAL = {"stream": False, "suffix": "", "tools": [], "tool_choice": "none", "modalities": ["text"]}


class OpenAIInputs(Inputs):
    def __init__(
        self, lm: LanguageModel, source: Source, given: InputOptions, terms: Terms, is_output: Callable[[str], bool]
    ) -> None:
        if lm.tokenizer is None:
            raise SettingError("OpenAI's format needs a tokenizer, and this checkpoint has none.")
        super().__init__(source, given, terms, is_output)
        self._lm, self._wanted, self._row_settings = lm, "OpenAI's custom_id, method, url and body", RowSettings()
        self._reader = Reader(self._accepts, self._wanted, "jsonl", given.encoding)
        self.setting_names, self._used, self._first = frozenset(), set(_FIELDS), np.zeros(0, bool)

    def _accepts(self, names: Collection[str]) -> bool:
        return any(name in names for name in ("custom_id", "body"))

    def survey(self) -> Survey:
        """Also finds the lines that repeat an earlier one's id. Any line may set a cut-off, or be a chat."""
        survey, names = super().survey(), (ascii(row.values.get("custom_id")).encode() for row in self.rows())
        digests = np.fromiter((hashlib.sha256(name).digest() for name in names), "S16")
        self._first = np.zeros(survey.size, bool)
        self._first[np.unique(digests, return_index=True)[1]] = True
        return survey._replace(settings={"raw", "top_p"})

    def describe_columns(self, survey: Survey) -> str:
        return columns.describe_columns((), survey.unused)

    def records(self, index: int, row: Row, tasks: Sequence[Task], results: Sequence[Result]) -> list[Record]:
        body = row.values["body"]
        answer = openai_responses.chat if row.values["url"] == _CHAT else openai_responses.completion
        return [openai_responses.line(index, row, answer(self._lm, index, body, tasks, results))]

    def failure(self, index: int, row: Row, cause: Exception) -> Record:
        return openai_responses.failed_line(index, row, cause)

    def _request(self, index: int, row: Row, shared: Options) -> tuple[list[Prompt], dict[str, Any], Options]:
        name, method, url, body = map(row.values.get, _FIELDS)
        if not isinstance(name, str) or not name:
            raise DataError("The custom_id must be a string, and not empty.")
        if not self._first[index]:
            raise DataError(f"An earlier line has the custom_id {name!r:.80}.")
        check_choice("The method", method, ["POST"])
        check_choice("The url", url, _OWN)
        if not isinstance(body, Mapping):
            raise DataError("The body must be an object.")
        body = {key: value for key, value in body.items() if value is not None}
        known = {*_SETTINGS, *_OWN[str(url)], *_WITHOUT_EFFECT, "response_format"}
        if unknown := [key for key, value in body.items() if key not in known and value != _NEUTRAL.get(key)]:
            raise SettingError(f"The body's {unknown[0]!r:.80} is not supported.")
        settings = _settings(body)
        shared = shared.replace(sampling=shared.sampling or Sampling(1.0), raw=url == _PLAIN)  # the format's default
        if url == _CHAT:
            return [_messages(body.get("messages"))], settings | _chat_settings(body), shared
        shared = shared.replace(system=None, thinking=None, template_args=None, tools=None, tool_choice="auto")
        return _prompts(body.get("prompt")), settings | _plain_settings(body, self.n), shared


def _settings(body: Mapping[str, Any]) -> dict[str, Any]:
    settings = {ours: body[theirs] for theirs, ours in _SETTINGS.items() if theirs in body}
    for name in ("stop", "banned"):
        if isinstance(settings.get(name), str):
            settings[name] = [settings[name]] if settings[name] else []
    if type(settings.get("seed")) is int and settings["seed"] < 0:
        settings["seed"] %= 2**64
    if settings.get("top_p") == 0:
        settings |= {"top_p": 1, "top_k": 1}
    form = body.get("response_format", {"type": "text"})
    kind = form.get("type") if isinstance(form, Mapping) else None
    check_choice("The response_format's type", kind, ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        if not isinstance(named := form.get("json_schema"), Mapping) or not isinstance(named.get("schema"), dict):
            raise DataError("The response_format needs a json_schema, with an object as its schema.")
        return settings | {"schema": named["schema"], "strict_schema": bool(named.get("strict"))}
    return settings | ({"schema": {"type": "object"}} if kind == "json_object" else {})


def _messages(given: Any) -> Prompt:
    if not is_messages(given):
        raise PromptError("The body needs messages, as a list of objects.")
    return [{**message, "role": "system"} if message.get("role") == "developer" else message for message in given]


def _chat_settings(body: Mapping[str, Any]) -> dict[str, Any]:
    check_choice("logprobs", body.get("logprobs", False), (True, False))
    return {name: body[name] for name in ("logprobs", "top_logprobs", *_TOOLS) if name in body}


def _prompts(given: Any) -> list[Prompt]:
    if given is None or is_messages(given):
        raise PromptError("The body needs a prompt: a string, a list of token ids, or a list of either.")
    several = isinstance(given, list) and given and all(isinstance(part, str | list) for part in given)
    return given if several else [given]


def _plain_settings(body: Mapping[str, Any], n: int) -> dict[str, Any]:
    """To score a prompt, a line asks for no tokens. One is decoded, and left out of the answer."""
    check_choice("echo", body.get("echo", False), (True, False))
    if body.get("best_of") not in (None, body.get("n", n)):
        raise SettingError("The body's best_of is supported only where it equals n.")
    settings = {"max_tokens": 1} if body.get("max_tokens") == 0 else {}
    scores = {"logprobs": True, "top_logprobs": body.get("logprobs"), "prompt_logprobs": bool(body.get("echo"))}
    return settings | (scores if body.get("logprobs", False) is not False else {})
