"""A request: one row's prompt and settings, checked and ready for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdecode.decoding.loop import Shape
from pdecode.decoding.state import Prompts
from pdecode.errors import SettingError
from pdecode.grammar import Thought
from pdecode.loading.language_model import LanguageModel
from pdecode.sampling import Logprobs, Sampler, Sampling
from pdecode.sampling.noise import resolve_seed, seed_words
from pdecode.text.chat import unused_arguments
from pdecode.text.options import Options
from pdecode.text.prompts import Prompt, as_messages, encode_infill, encode_prompt
from pdecode.text.thoughts import closing, find_thought

_STOP_SLOTS = 8  # stop tokens are padded to a multiple of this, so that their number decides no program


@dataclass(frozen=True)
class Request:
    tag: Any  # comes back with every event
    tokens: list[int]
    limit: int
    seed: int
    stop_tokens: tuple[int, ...]
    options: Options
    continues: bool  # the output goes on from the prompt's text, so a leading space belongs to it
    thought: Thought | None
    template: list[int] | None = None
    prefix_text: int = 0  # of the engine's shared prefix
    prefix_length: int = 0
    notes: tuple[str, ...] = ()


def make_request(lm: LanguageModel, prompt: Prompt, options: Options, tag: Any) -> Request:
    config = lm.model.config
    tokens, messages = encode_prompt(lm, prompt, options), as_messages(lm, prompt, options)
    if options.thinking is False and messages and messages[-1]["role"] != "assistant":
        tokens = encode_prompt(lm, tokens + closing(lm.tokenizer, tokens), Options())
    stop_tokens = tuple(config.end_tokens if options.stop_tokens is None else options.stop_tokens)
    if any(token >= config.vocab for token in stop_tokens):
        raise SettingError(f"stop_tokens must be ids below the vocabulary's size of {config.vocab}.")
    if lm.tokenizer is None and (options.stop or options.constraint is not None):
        raise SettingError("Stop strings and constraints need a tokenizer, and this checkpoint has none.")
    limit = min(options.max_new_tokens, config.context - len(tokens))
    template = None if options.infill is None else encode_infill(lm, options.infill)
    if template is not None and len(template) > limit:
        raise SettingError(f"infill is {len(template)} tokens long, but max_new_tokens and the context allow {limit}.")
    unused = unused_arguments(lm.tokenizer, options)
    return Request(
        tag=tag,
        tokens=tokens,
        limit=limit if template is None else len(template),
        seed=resolve_seed(options.seed),
        stop_tokens=stop_tokens,
        options=options,
        continues=messages is None or messages[-1]["role"] == "assistant",
        thought=find_thought(lm.tokenizer, tokens, options.thinking, chat=messages is not None),
        template=template,
        notes=(f"The chat template makes no use of {', '.join(unused)}, in template_args.",) if unused else (),
    )


def stop_slots(requests: Sequence[Request]) -> int:
    return (max(len(request.stop_tokens) for request in requests) // _STOP_SLOTS + 1) * _STOP_SLOTS


def to_arrays(requests: Sequence[Request], rows: int, shape: Shape, stops: int) -> Prompts:
    """The requests as the first of `rows` rows. The others are empty, and so never run."""

    def padded(lists: list[Any], width: int, fill: int, dtype: Any = np.int32) -> np.ndarray:
        array = np.full((rows, width), fill, dtype)
        for row, values in enumerate(lists):
            array[row, : len(values)] = values
        return array

    def column(values: list[Any], dtype: Any = np.int32, fill: Any = 0) -> np.ndarray:
        return np.array(values + [fill] * (rows - len(values)), dtype)

    greedy = Sampling()
    settings = {
        name: column([getattr(r.options.sampling or greedy, name) for r in requests], np.float32, getattr(greedy, name))
        for name in Sampling.traced
    }
    keys = padded([seed_words(request.seed) for request in requests], 2, 0, np.uint32)
    modes = column([Logprobs.parse(request.options.logprobs) for request in requests])
    infills = any(request.template is not None for request in requests)
    return Prompts(
        text=padded([request.tokens for request in requests], shape.text, 0),
        lengths=column([len(request.tokens) for request in requests]),
        limits=column([request.limit for request in requests]),
        stop_tokens=padded([request.stop_tokens for request in requests], stops, -1),
        sampler=Sampler(keys, modes, **settings),  # type: ignore[arg-type]
        template=padded([request.template for request in requests], shape.outputs, -1) if infills else None,
    )
