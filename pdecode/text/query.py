"""A query: one row's prompt and settings, checked and as tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pdecode.decoding.scoring import check_scorable
from pdecode.errors import SettingError
from pdecode.grammar import Constraint, Thought
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.sampling import Sampling
from pdecode.sampling.noise import resolve_seed
from pdecode.text.calls import calls_for
from pdecode.text.chat import unused_arguments
from pdecode.text.prompts import EncodedPrompt, Prompt, encode_infill, encode_prompt, read_prompt
from pdecode.text.thoughts import closing, find_thought, usual_thought
from pdecode.tokenizer import FrozenTokenizer, frozen

if TYPE_CHECKING:
    from pdecode.grammar.calls import Calls


@dataclass(frozen=True)
class Query:
    tokens: list[int]
    limit: int
    seed: int
    stop_tokens: tuple[int, ...]
    options: Options
    continues: bool  # the output goes on from the prompt's text, so a leading space belongs to it
    thought: Thought | None
    tokenizer: FrozenTokenizer | None  # None where the checkpoint has none, or no text is wanted
    template: list[int] | None = None
    notes: tuple[str, ...] = ()
    abreast: int = 1  # the queries, with this one, that should run side by side whatever the batch size
    bias: Mapping[int, float] = field(default_factory=dict)  # the `logit_bias`, and -inf for each banned token
    scored_from: int | None = None  # the first of the tokens whose log-probabilities are wanted
    calls: "Calls | None" = None

    @property
    def constraint(self) -> Constraint | None:
        return self.calls or self.options.constraint

    @property
    def closes_in_time(self) -> bool:
        """Whether the grammar may finish its text. A tool call is never closed, since it would be run."""
        return self.options.close_in_time and self.options.constraint is not None

    @property
    def banned_strings(self) -> tuple[str, ...]:
        return tuple(ban for ban in self.options.banned if isinstance(ban, str))


def prompt_tokens(lm: LanguageModel, prompt: Prompt, options: Options) -> list[int]:
    tokens = _read(lm, prompt, options).tokens
    unused_arguments(lm.tokenizer, options)  # which refuses to lose documents
    return tokens


def _read(lm: LanguageModel, prompt: Prompt, options: Options) -> EncodedPrompt:
    """With `thinking=False`, it also closes a thought that the template opens regardless."""
    read = read_prompt(lm, prompt, options)
    if options.thinking is not False or not read.messages or read.messages[-1]["role"] == "assistant":
        return read
    tokenizer = frozen(lm.tokenizer)
    if options.tools and (usual := usual_thought(tokenizer)) and usual.pause:  # a call precedes the final channel
        return read
    return read._replace(tokens=encode_prompt(lm, read.tokens + closing(tokenizer, read.tokens), Options()))


def make_query(lm: LanguageModel, prompt: Prompt, options: Options) -> Query:
    config = lm.model.config
    tokens, messages, spelled = _read(lm, prompt, options)
    tokenizer = None if lm.tokenizer is None else frozen(lm.tokenizer)
    if options.prompt_logprobs:
        check_scorable(lm.model, "prompt_logprobs")
    stop_tokens = tuple(config.end_tokens if options.stop_tokens is None else options.stop_tokens)
    if any(token >= config.vocab for token in stop_tokens):
        raise SettingError(f"stop_tokens must be ids below the vocabulary's size of {config.vocab}.")
    if tokenizer is None and (options.stop or options.constraint is not None or str in map(type, options.banned)):
        raise SettingError(
            "Stop strings, banned strings and constraints need a tokenizer, and this checkpoint has none."
        )
    limit = min(options.max_new_tokens, config.context - len(tokens))
    template = None if options.infill is None else encode_infill(lm, options.infill)
    if template is not None and len(template) > limit:
        raise SettingError(f"infill is {len(template)} tokens long, but max_new_tokens and the context allow {limit}.")
    thought = find_thought(tokenizer, tokens, options.thinking, chat=messages is not None) if tokenizer else None
    calls = calls_for(lm.tokenizer, options, thought) if options.tools else None
    notes = []
    if unused := unused_arguments(lm.tokenizer, options):
        notes.append(f"The chat template makes no use of {', '.join(unused)}, in template_args.")
    if spelled:
        notes.append(
            f"The prompt spells {', '.join(spelled):.200}, which was kept as text and not made a control token. "
            "So its ids differ from those of transformers."
        )
    return Query(
        tokens=tokens,
        limit=limit if template is None else len(template),
        seed=resolve_seed(options.seed),
        stop_tokens=stop_tokens,
        options=options,
        continues=messages is None or messages[-1]["role"] == "assistant",
        thought=thought,
        tokenizer=tokenizer,
        template=template,
        notes=(*notes, *getattr(calls or options.constraint, "notes", ())),
        bias=_bias(options, tokenizer, config.vocab),
        scored_from=1 if options.prompt_logprobs else None,
        calls=calls,
    )


def _bias(options: Options, tokenizer: FrozenTokenizer | None, vocab: int) -> dict[int, float]:
    """A special token is no part of the text, so a string that spells one bans its id."""
    sampling = options.sampling or Sampling()
    sampling.check_ids(vocab)
    ids = [ban for ban in options.banned if isinstance(ban, int)]
    if ids and ids[-1] >= vocab:
        raise SettingError(f"banned names the id {ids[-1]}, which is outside the vocabulary of {vocab}.")
    if tokenizer and (strings := set(options.banned) - set(ids)):
        ids += [token for token, text in tokenizer.special.items() if text in strings and token < vocab]
    return {**(sampling.logit_bias or {}), **dict.fromkeys(ids, -math.inf)}
