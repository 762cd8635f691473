"""A query: one row's prompt and settings, checked and as tokens."""

from dataclasses import dataclass

from pdecode.decoding.method import Drafter
from pdecode.errors import SettingError
from pdecode.grammar import Thought
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.sampling.noise import resolve_seed
from pdecode.text.chat import unused_arguments
from pdecode.text.prompts import Prompt, as_messages, encode_infill, encode_prompt
from pdecode.text.thoughts import closing, find_thought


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
    drafter: Drafter | None = None  # faster than plain decoding for this query alone, and with no guesses


def make_query(lm: LanguageModel, prompt: Prompt, options: Options) -> Query:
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
    return Query(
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
