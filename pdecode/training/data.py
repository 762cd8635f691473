"""Reads and checks the examples before any training starts."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pdecode.api import generate_batch
from pdecode.errors import DataError, PdecodeError, PromptError, failures_named
from pdecode.files import Reader, Row, expand
from pdecode.loading.families import read_config
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.stored.folders import FORMAT_VERSION
from pdecode.options import Options
from pdecode.progress import track
from pdecode.text.chat.controls import Controls, controls_of
from pdecode.text.chat.messages import Message, is_messages
from pdecode.text.chat.rendering import render
from pdecode.text.prompts import as_messages, encode_plain, encode_prompt
from pdecode.tokenizer import frozen
from pdecode.training import earlier_chats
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
        config = lm.model.config.replace(end_tokens=read_config(lm.config, lm.generation).end_tokens)
        lm, reader = lm.replace(model=lm.model.replace(config=config)), Version1Reader(_accepts, _KINDS)
    if version <= 2 and getattr(lm.tokenizer, "chat_template", None):
        controls = Controls(frozen(lm.tokenizer), only_special=version == 1)
    longest = min(settings.max_length, lm.model.config.max_model_len)
    for row in _rows(data, reader):
        try:
            if row.problem:
                raise PromptError(row.problem + ".")
            example = _example(lm, row.values if controls is None else _as_it_was_read(lm, row.values, controls))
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


def _as_it_was_read(lm: LanguageModel, values: Mapping[str, Any], controls: Controls) -> Mapping[str, Any]:
    """Returns the row with its chat as the tokens that format versions 1 and 2 gave it."""
    chat: Any = values.get("prompt")
    completion = values.get("completion")
    if chat is None:
        chat = values.get("messages")
        if is_messages(chat) and chat[-1]["role"] == "assistant":
            chat, completion = chat[:-1], earlier_chats.text_of(chat[-1])
    chat = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    if not is_messages(chat):
        return values
    return {"prompt": earlier_chats.encode_chat(lm, chat, controls), "completion": completion}


def _example(lm: LanguageModel, values: Mapping[str, Any]) -> Example:
    kinds = [kind for kind in ("text", "prompt", "messages") if values.get(kind) is not None]
    if len(kinds) != 1:
        raise PromptError(f"A row needs exactly one of {_KINDS}.")
    prompt, completion, options = values[kinds[0]], values.get("completion"), Options()
    if kinds == ["text"]:
        if not isinstance(prompt, str) or completion is not None:
            raise PromptError("'text' must be a string, and goes without a 'completion'.")
        tokens = encode_prompt(lm, prompt, Options(raw=True))
        return Example(tokens[:1], tokens[1:] + list(lm.model.config.end_tokens[:1]))
    if kinds == ["messages"]:
        if not is_messages(prompt):
            raise PromptError("'messages' must be a list of objects with a 'role' and a 'content'.")
        with failures_named(PromptError, "'tools' is not JSON"):
            tools = values.get("tools") or None
            options = Options(tools=json.loads(tools) if isinstance(tools, str) else tools)
        messages = as_messages(lm, prompt, options)
        if messages and messages[-1].role == "assistant":
            prompt, completion = messages[:-1], messages[-1].text
            if messages[-1].calls or messages[-1].thought:
                return Example(encode_prompt(lm, prompt, options), _rendered_answer(lm, messages, options))
    tokens = encode_prompt(lm, prompt, options)
    if completion is None:
        return Example(tokens, None)
    if not completion or not isinstance(completion, str | list):
        raise PromptError(f"The completion must be text that is not empty, not {completion!r:.60}.")
    answer = encode_plain(lm, completion) if isinstance(completion, str) else encode_prompt(lm, completion, Options())
    return Example(tokens, answer + _end_of_turn(lm))


def _rendered_answer(lm: LanguageModel, messages: list[Message], options: Options) -> list[int]:
    """Returns the last message as the chat template writes it, with its thought and its calls, up to an end token."""
    controls = controls_of(frozen(lm.tokenizer))
    prompt, whole = (render(lm.tokenizer, own, options, controls) for own in (messages[:-1], messages))
    if not whole.startswith(prompt):
        raise PromptError("The chat template writes the last message's thought or calls otherwise than as an answer.")
    answer = controls.encode(whole.removeprefix(prompt))
    ends = [at for at, token in enumerate(answer) if token in lm.model.config.end_tokens]
    return answer[: ends[0] + 1] if ends else answer + _end_of_turn(lm)


def _end_of_turn(lm: LanguageModel) -> list[int]:
    """Returns the end token that the chat template uses, where there are several."""
    ends, template = lm.model.config.end_tokens, str(getattr(lm.tokenizer, "chat_template", None) or "")
    used = [end for end in ends if template and lm.tokenizer.convert_ids_to_tokens(end) in template]
    return list(used[-1:] or ends[:1])


def own_answers(lm: LanguageModel, examples: list[Example], settings: Training) -> list[list[int]]:
    """Returns the greedy answers to the examples that have none."""
    prompts = [example.prompt for example in examples if example.answer is None]
    answers = []
    for start in track(range(0, len(prompts), _ANSWERED_AT_ONCE), "Answering the prompts"):
        part = prompts[start : start + _ANSWERED_AT_ONCE]
        limits = [min(settings.answer_tokens, settings.max_length - len(prompt)) for prompt in part]
        results = generate_batch(lm, part, max_new_tokens=limits, seed=0, batch_size=_ROWS)
        answers += [result.tokens for result in results]
    return answers
