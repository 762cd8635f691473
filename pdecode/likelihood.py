"""`pdecode.loglikelihood`: how likely the model finds given continuations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pdecode.api import answer, results_of
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.scoring import check_scorable
from pdecode.engine.core import Core
from pdecode.engine.samples import listed_prompts
from pdecode.errors import PromptError, SettingError, prefixed
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.models.cache.layout import common_length
from pdecode.options import Options
from pdecode.text.chat.messages import is_messages
from pdecode.text.prompts import Prompt, encode_prompt, encode_raw, token_ids
from pdecode.text.query import Query

_WINDOW = 4096  # pairs whose results are held at one time


class Likelihood(NamedTuple):
    """What `loglikelihood` returns for one pair.

    Attributes:
        logprob: The summed log-probability of the continuation.
        is_greedy: Whether greedy decoding would write just its tokens.
    """

    logprob: float
    is_greedy: bool


def loglikelihood(
    lm: LanguageModel, contexts: Sequence[Prompt] | str, continuations: Sequence[Any], *, batch_size: int = 32
) -> list[Likelihood]:
    """Scores continuations. What the pairs have in common is computed once.

    Two texts are cut into tokens together. Spaces at the end of the context, and a token that spans both, count with
    the continuation.

    Args:
        lm: What `load` returns.
        contexts: A list, or one for all the continuations. Each is text, taken as it is, or token ids, or chat
            messages, which go through the template. An empty one is the tokenizer's start token, or else its end token.
        continuations: A list of texts or of token ids.
        batch_size: The most pairs that are prefilled at a time.

    Returns:
        One result for each continuation.

    Raises:
        PromptError: A pair cannot be read, or is more than one token longer than the model's context.
        SettingError: The lists differ in length, or the model is a diffusion model.
    """
    check_loaded(lm)
    check_scorable(lm.model, "loglikelihood")
    continuations = listed_prompts(continuations, "continuations must be a list, also where there is only one.")
    if isinstance(contexts, str) or is_messages(contexts):
        contexts = [contexts] * len(continuations)
    contexts = listed_prompts(contexts, "contexts must be a list, or one string or conversation.")
    if len(contexts) != len(continuations):
        raise SettingError(f"There are {len(contexts)} contexts for {len(continuations)} continuations.")
    options = Options(method=Autoregressive(), top_logprobs=1, seed=0)
    queries = {}
    for index, pair in enumerate(zip(contexts, continuations)):
        with prefixed(f"Pair {index}:"):
            tokens, start = _tokens(lm, *pair)
        if start < len(tokens):
            queries[index] = Query(tokens, 0, 0, (), options, True, None, None, scored_from=start)

    core, found = Core(lm, options, batch_size), [Likelihood(0.0, True)] * len(contexts)
    order = sorted(queries, key=lambda index: queries[index].tokens)  # so that those which share pages are neighbours
    for window in (order[at : at + _WINDOW] for at in range(0, len(order), _WINDOW)):
        results = results_of(answer(core, [(index, queries[index], options) for index in window]), window)
        for index, result in zip(window, results):
            assert result.prompt_logprobs is not None and result.prompt_top_logprobs is not None
            best = [top[0][0] for top in result.prompt_top_logprobs[1:]]
            found[index] = Likelihood(math.fsum(result.prompt_logprobs), best == queries[index].tokens[-len(best) :])
    return found


def _tokens(lm: LanguageModel, context: Prompt, continuation: Any) -> tuple[list[int], int]:
    """All of a pair's, and how many are given.

    Two texts are cut into tokens together. Spaces between them, and a token that spans both, are scored.
    """
    if isinstance(context, str) and isinstance(continuation, str) and context.strip() and continuation:
        tokens = encode_raw(lm, context + continuation)
        start = common_length(tokens, encode_raw(lm, context.rstrip()))
    else:
        if is_messages(context):
            tokens = encode_prompt(lm, context, Options())
        else:
            tokens = (
                (encode_raw(lm, context) if context else []) if isinstance(context, str) else token_ids(lm, context)
            )
        start = len(tokens)
        tokens += encode_raw(lm, continuation, False) if isinstance(continuation, str) else token_ids(lm, continuation)
    if not start:
        tokens, start = [opening_token(lm), *tokens], 1
    if len(tokens) > lm.model.config.max_model_len + 1:
        raise PromptError(f"It has {len(tokens)} tokens, which is past the context of {lm.model.config.max_model_len}.")
    return token_ids(lm, tokens), start


def opening_token(lm: LanguageModel) -> int:
    """Returns what stands for an empty context."""
    known = [getattr(lm.tokenizer, name, None) for name in ("bos_token_id", "eos_token_id")]
    if (token := next((x for x in (*known, *lm.model.config.end_tokens) if x is not None), None)) is None:
        raise PromptError("The context is empty, and this model has no token that begins or ends a text.")
    return token
