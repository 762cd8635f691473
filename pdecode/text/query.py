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
from pdecode.text.detokeniser import special_spellings
from pdecode.text.prompts import Prompt, as_messages, encode_infill, encode_prompt
from pdecode.text.thoughts import closing, find_thought, usual_thought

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
    def banned_strings(self) -> tuple[str, ...]:
        return tuple(ban for ban in self.options.banned if isinstance(ban, str))


def prompt_tokens(lm: LanguageModel, prompt: Prompt, options: Options) -> list[int]:
    tokens, messages = encode_prompt(lm, prompt, options), as_messages(lm, prompt, options)
    in_channels = options.tools and (usual := usual_thought(lm.tokenizer)) and usual.pause  # a call precedes the last
    if options.thinking is False and messages and messages[-1]["role"] != "assistant" and not in_channels:
        return encode_prompt(lm, tokens + closing(lm.tokenizer, tokens), Options())
    return tokens


def make_query(lm: LanguageModel, prompt: Prompt, options: Options) -> Query:
    config = lm.model.config
    tokens, messages = prompt_tokens(lm, prompt, options), as_messages(lm, prompt, options)
    if options.prompt_logprobs:
        check_scorable(lm.model, "prompt_logprobs")
    stop_tokens = tuple(config.end_tokens if options.stop_tokens is None else options.stop_tokens)
    if any(token >= config.vocab for token in stop_tokens):
        raise SettingError(f"stop_tokens must be ids below the vocabulary's size of {config.vocab}.")
    if lm.tokenizer is None and (options.stop or options.constraint is not None or str in map(type, options.banned)):
        raise SettingError(
            "Stop strings, banned strings and constraints need a tokenizer, and this checkpoint has none."
        )
    limit = min(options.max_new_tokens, config.context - len(tokens))
    template = None if options.infill is None else encode_infill(lm, options.infill)
    if template is not None and len(template) > limit:
        raise SettingError(f"infill is {len(template)} tokens long, but max_new_tokens and the context allow {limit}.")
    unused = unused_arguments(lm.tokenizer, options)
    thought = find_thought(lm.tokenizer, tokens, options.thinking, chat=messages is not None)
    calls = calls_for(lm.tokenizer, options, thought) if options.tools else None
    notes = [f"The chat template makes no use of {', '.join(unused)}, in template_args."] * bool(unused)
    return Query(
        tokens=tokens,
        limit=limit if template is None else len(template),
        seed=resolve_seed(options.seed),
        stop_tokens=stop_tokens,
        options=options,
        continues=messages is None or messages[-1]["role"] == "assistant",
        thought=thought,
        template=template,
        notes=(*notes, *getattr(calls or options.constraint, "notes", ())),
        bias=_bias(lm, options),
        scored_from=1 if options.prompt_logprobs else None,
        calls=calls,
    )


def _bias(lm: LanguageModel, options: Options) -> dict[int, float]:
    """A special token is no part of the text, so a string that spells one bans its id."""
    sampling, vocab = options.sampling or Sampling(), lm.model.config.vocab
    sampling.check_ids(vocab)
    ids = [ban for ban in options.banned if isinstance(ban, int)]
    if ids and ids[-1] >= vocab:
        raise SettingError(f"banned names the id {ids[-1]}, which is outside the vocabulary of {vocab}.")
    if strings := set(options.banned) - set(ids):
        ids += [token for token, text in special_spellings(lm.tokenizer).items() if text in strings and token < vocab]
    return {**(sampling.logit_bias or {}), **dict.fromkeys(ids, -math.inf)}
