"""Reads and checks the examples before any training starts."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pdecode.api import generate_batch
from pdecode.errors import DataError, PdecodeError, PromptError
from pdecode.files import Reader, Row, expand
from pdecode.loading.families import read_config
from pdecode.loading.folders import FORMAT_VERSION
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.progress import track
from pdecode.text.controls import Controls
from pdecode.text.prompts import as_messages, encode_plain, encode_prompt, is_messages
from pdecode.tokenizer import frozen
from pdecode.training.settings import Training
from pdecode.version_1 import Version1Reader

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_KINDS = "'text', 'prompt' (with or without 'completion') or 'messages'"
_ANSWERED_AT_ONCE, _ROWS = 512, 64


class Example(NamedTuple):
    prompt: list[int]  # neither scored nor noised
    answer: list[int] | None  # None: the model's own is wanted


def read_examples(
    lm: LanguageModel, data: Data, settings: Training, encoding: str | None = None, version: int = FORMAT_VERSION
) -> list[Example]:
    """A run that was begun in an earlier format `version` must find the examples that it had."""
    examples, reader, controls = [], Reader(_accepts, _KINDS, encoding=encoding), None
    if version == 1:
        config = dataclasses.replace(lm.model.config, end_tokens=read_config(lm.config, lm.generation).end_tokens)
        lm, reader = lm.replace(model=lm.model.replace(config=config)), Version1Reader(_accepts, _KINDS)
        controls = None if lm.tokenizer is None else Controls(frozen(lm.tokenizer), only_special=True)
    longest = min(settings.max_length, lm.model.config.context)
    for row in _rows(data, reader):
        try:
            if row.problem:
                raise PromptError(row.problem + ".")
            values = row.values
            if version <= 2 and isinstance(values.get("prompt"), str) and getattr(lm.tokenizer, "chat_template", None):
                # Those versions took any string for a user's message, even one that had been through the template.
                values = values | {"prompt": [{"role": "user", "content": values["prompt"]}]}
            example = _example(lm, values, controls)
            length = len(example.prompt) + (1 if example.answer is None else len(example.answer))
            if length > longest:
                raise PromptError(f"It has {length} tokens, but max_length and the model's context allow {longest}.")
        except PdecodeError as error:
            raise DataError(f"{row.place}: {error}") from None
        examples.append(example)
    if not examples:
        raise DataError("The training data has no rows.")
    return examples


def _rows(data: Data, reader: Reader) -> Iterator[Row]:
    if isinstance(data, str | os.PathLike):
        return (row for file in expand(data) for row in reader.rows(file))
    if not isinstance(data, Iterable):
        raise DataError(f"The data must be a path, a glob, a URL or a list of dicts, not {type(data).__name__}.")
    return (
        Row("data", number, dict(values)) if isinstance(values, Mapping) else Row("data", number, {}, "not a dict")
        for number, values in enumerate(data, 1)
    )


def _accepts(names: Collection[str]) -> bool:
    return bool({"text", "prompt", "messages"} & set(names))


def _example(lm: LanguageModel, values: Mapping[str, Any], controls: Controls | None) -> Example:
    kinds = [kind for kind in ("text", "prompt", "messages") if values.get(kind) is not None]
    if len(kinds) != 1:
        raise PromptError(f"A row needs exactly one of {_KINDS}.")
    prompt, completion = values[kinds[0]], values.get("completion")
    if kinds == ["text"]:
        if not isinstance(prompt, str) or completion is not None:
            raise PromptError("'text' must be a string, and goes without a 'completion'.")
        tokens = encode_prompt(lm, prompt, Options(raw=True))
        return Example(tokens[:1], tokens[1:] + list(lm.model.config.end_tokens[:1]))
    if kinds == ["messages"]:
        if not is_messages(prompt):
            raise PromptError("'messages' must be a list of objects with a 'role' and a 'content'.")
        messages = as_messages(lm, prompt, Options())
        if messages and messages[-1]["role"] == "assistant":
            prompt, completion = messages[:-1], messages[-1]["content"]
    tokens = encode_prompt(lm, prompt, Options(), controls)
    if completion is None:
        return Example(tokens, None)
    if not completion or not isinstance(completion, str | list):
        raise PromptError(f"The completion must be text that is not empty, not {completion!r:.60}.")
    answer = encode_plain(lm, completion) if isinstance(completion, str) else encode_prompt(lm, completion, Options())
    return Example(tokens, answer + _end_of_turn(lm))


def _end_of_turn(lm: LanguageModel) -> list[int]:
    """Of several end tokens, the one that the chat template uses."""
    ends, template = lm.model.config.end_tokens, str(getattr(lm.tokenizer, "chat_template", None) or "")
    used = [end for end in ends if template and lm.tokenizer.convert_ids_to_tokens(end) in template]
    return list(used[-1:] or ends[:1])


def own_answers(lm: LanguageModel, examples: list[Example], settings: Training) -> list[list[int]]:
    """The greedy answers to the examples that have none."""
    prompts = [example.prompt for example in examples if example.answer is None]
    answers = []
    for start in track(range(0, len(prompts), _ANSWERED_AT_ONCE), "Answering the prompts"):
        part = prompts[start : start + _ANSWERED_AT_ONCE]
        limits = [min(settings.answer_tokens, settings.max_length - len(prompt)) for prompt in part]
        results = generate_batch(lm, part, max_new_tokens=limits, seed=0, batch_size=_ROWS)
        answers += [result.tokens for result in results]
    return answers
