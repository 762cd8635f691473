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
from pdecode.text.chat.template import source_of, unused_variables
from pdecode.text.conversation import Conversation
from pdecode.text.prompts import Prompt, encode_infill, read_prompt
from pdecode.text.thoughts import find_thought, usual_thought
from pdecode.tokenizer import FrozenTokenizer, frozen

if TYPE_CHECKING:
    from pdecode.grammar.calls.constraint import Calls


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
    def answer(self) -> Constraint | None:
        """The constraint on its text, unless it must call a tool."""
        return self.calls.answer if self.calls else self.options.constraint

    @property
    def closes_in_time(self) -> bool:
        """Whether the grammar may finish its text. A tool call is never closed, since it would be run."""
        return self.options.close_in_time and self.answer is not None

    @property
    def banned_strings(self) -> tuple[str, ...]:
        return tuple(ban for ban in self.options.banned if isinstance(ban, str))


def make_query(lm: LanguageModel, prompt: Prompt, options: Options) -> Query:
    config = lm.model.config
    if isinstance(prompt, Conversation):
        ids, is_continued, options = prompt.as_prompt(options)
        (tokens, _, spelled), kind = read_prompt(lm, ids, Options()), "continued" if is_continued else "question"
    else:
        tokens, messages, spelled = read_prompt(lm, prompt, options)
        kind = "raw" if messages is None else "continued" if messages[-1].role == "assistant" else "question"
    tokenizer = None if lm.tokenizer is None else frozen(lm.tokenizer)
    if options.prompt_logprobs:
        check_scorable(lm.model, "prompt_logprobs")
    stop_tokens = tuple(config.end_tokens if options.stop_tokens is None else options.stop_tokens)
    if any(token >= config.vocab_size for token in stop_tokens):
        raise SettingError(f"stop_tokens must be ids below the vocabulary's size of {config.vocab_size}.")
    if tokenizer is None and (options.stop or options.constraint is not None or str in map(type, options.banned)):
        raise SettingError(
            "Stop strings, banned strings and constraints need a tokenizer, and this checkpoint has none."
        )
    limit = min(options.max_new_tokens, config.max_model_len - len(tokens))
    template = None if options.infill is None else encode_infill(lm, options.infill)
    if template is not None and len(template) > limit:
        raise SettingError(f"infill is {len(template)} tokens long, but max_new_tokens and the context allow {limit}.")
    thought = _thought(lm, tokens, kind, options)
    calls = calls_for(lm.tokenizer, options, thought) if options.tools else None
    if calls and thought:
        thought = calls.ending_a_thought(thought)
    if calls and options.stop_tokens is None:
        stop_tokens = tuple(dict.fromkeys((*stop_tokens, *(x for x in calls.end_tokens if x < config.vocab_size))))
    notes = []
    if unused := unused_variables(lm.tokenizer, options):
        where = ", in template_args" if options.template_args and options.template_args.keys() >= set(unused) else ""
        notes.append(f"The chat template makes no use of {', '.join(unused)}{where}.")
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
        continues=kind != "question",
        thought=thought,
        tokenizer=tokenizer,
        template=template,
        notes=(*notes, *getattr(calls or options.constraint, "notes", ())),
        bias=_bias(options, tokenizer, config.vocab_size),
        scored_from=1 if options.prompt_logprobs else None,
        calls=calls,
    )


def usual_thought_of(lm: LanguageModel, options: Options) -> Thought | None:
    return None if lm.tokenizer is None else usual_thought(frozen(lm.tokenizer), source_of(lm.tokenizer, options))


def _thought(lm: LanguageModel, tokens: list[int], kind: str, options: Options) -> Thought | None:
    """With `thinking=False`, only a thought that the prompt leaves open counts as one."""
    usual = usual_thought_of(lm, options)
    thought = usual and find_thought(frozen(lm.tokenizer), usual, tokens, kind)
    return None if options.thinking is False and thought and not thought.opened else thought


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
