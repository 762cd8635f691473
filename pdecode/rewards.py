"""`pdecode.reward`: the scores of a sequence-classification checkpoint, such as a reward model."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.launch import dot_transposed, power_of_two
from pdecode import sharding
from pdecode.checks import check_integer
from pdecode.decoding.loop import bucket
from pdecode.decoding.start import final_states
from pdecode.engine.samples import listed_prompts
from pdecode.errors import ContextLengthError, PromptError, SettingError, prefixed
from pdecode.loading.families import text_part
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.options import Options
from pdecode.program_cache import Program
from pdecode.text.chat.messages import is_messages
from pdecode.text.conversation import Conversation
from pdecode.text.prompts import Prompt, as_messages, encode_chat, encode_raw, token_ids

_TOKENS_AT_ONCE = 2**14  # of a batch, which bounds its KV cache


def reward(lm: LanguageModel, texts: Sequence[Prompt], *, batch_size: int = 16) -> np.ndarray:
    """Scores texts with a checkpoint whose architecture is `...ForSequenceClassification`.

    As in transformers, a text's score comes from its last token that is not the checkpoint's padding token.

    Args:
        lm: What `load` returns.
        texts: Each is a string, taken as it is; token ids; or chat messages or a `Conversation`, which go through this
            model's own chat template, with their last turn closed.
        batch_size: The most texts that are read at a time.

    Returns:
        The logits in float32: [texts] for a model with one label, and otherwise [texts, labels].

    Raises:
        PromptError: A text cannot be read, or is longer than the model's context. The message names the row.
        SettingError: The model is no classifier.
    """
    check_loaded(lm)
    if not (labels := lm.model.config.num_labels):
        raise SettingError(f"reward needs a sequence-classification checkpoint, and {lm.name} is a language model.")
    batch_size, rows = check_integer("batch_size", batch_size, 1), list[list[int]]()
    for text in listed_prompts(texts, "reward takes a list of texts. Wrap a single one in a list."):
        with prefixed(f"Row {len(rows)}:"):
            rows.append(_tokens(lm, text))

    model, scores = lm.pinned.without_draft().located(), np.zeros((len(rows), labels), np.float32)
    by_length = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    for width, group in itertools.groupby(by_length, lambda index: bucket(len(rows[index]))):
        indices = list(group)
        size = min(batch_size, power_of_two(len(indices)), max(_TOKENS_AT_ONCE // width, 1))
        for batch in (indices[at : at + size] for at in range(0, len(indices), size)):
            tokens, lengths = np.zeros((size, width), np.int32), np.zeros(size, np.int32)
            for at, index in enumerate(batch):
                tokens[at, : len(rows[index])], lengths[at] = rows[index], len(rows[index])
            scores[batch] = np.asarray(_classified(model, tokens, lengths))[: len(batch)]
    return scores[:, 0] if labels == 1 else scores


def _tokens(lm: LanguageModel, text: Prompt) -> list[int]:
    """Returns a text's ids, up to the one whose state is scored."""
    options = Options()
    if isinstance(text, Conversation):
        text, options = text.messages, Options(system=text.options.system)
    if is_messages(text):
        text = encode_chat(lm, as_messages(lm, text, options) or [], options, closed=True).tokens
    elif isinstance(text, str):
        text = encode_raw(lm, text) if text else []
    if not (tokens := token_ids(lm, text)):
        raise PromptError("The text is empty.")
    if len(tokens) > (context := lm.model.config.max_model_len):
        raise ContextLengthError(f"The text has {len(tokens)} tokens, which is past the context of {context}.")
    padding = text_part(lm.config).get("pad_token_id")
    while len(tokens) > 1 and tokens[-1] == padding:
        tokens.pop()
    return tokens


@Program
def _classified(model: Any, tokens: Array, lengths: Array) -> Array:
    hidden = final_states(model, tokens, lengths).astype(jnp.float32) / model.config.logit_scale
    return sharding.replicate(dot_transposed(hidden, model.classifier), model.mesh)
