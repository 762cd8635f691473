"""`pdecode.score`: differentiable log-probabilities of given text.

Neither it nor its gradient holds the logits of all positions, or the insides of all layers: both are computed again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode.checks import check_number, check_type
from pdecode.decoding.pure import Decoded, as_array, check_tokens, on_any_axes
from pdecode.errors import PromptError, SettingError
from pdecode.models import ForwardBatch, PagedModel, at_places, model_of
from pdecode.program_cache import Program
from pdecode.sampling.scores import log_probability, tempered

_SCORED_AT_ONCE = 1024  # positions, of all rows together, whose logits exist at one time


def score(
    model: PagedModel, tokens: Any, lengths: Any, *, temperature: Any = 1.0, outputs: Decoded | None = None
) -> Array:
    """Returns the log-probabilities of given text. It can be differentiated.

    It holds the logits of 1,024 positions at a time. Its gradient computes those and each layer a second time, rather
    than keep them.

    Args:
        model: What `load` returns, its `model`, or a `Model` of your own.
        tokens: [B, n] holds the texts, padded on the right.
        lengths: [B] holds their lengths.
        temperature: It may be traced, or differ by row. The result agrees with `decode(logprobs="tempered")` at the
            sampling temperature, with "warped" where there is no penalty or cut-off, and with "raw" at 1.
        outputs: What `decode` made of these prompts, with any `n`. Then its tokens are scored instead, and the result
            lines up with `outputs.logprobs`.

    Returns:
        [B, n] holds the log-probability of each token given those before it. It is 0 for the first, and past `lengths`.

    Raises:
        PromptError: The arrays have the wrong shape or type, or are longer than the model's context.
        SettingError: The model is a diffusion model, or `temperature` or `outputs` does not fit the rows.
    """
    model = model_of(model)
    check_scorable(model, "score")
    tokens, lengths = check_tokens(tokens, lengths)
    check_number("temperature", temperature, 0, above=True)
    check_type("outputs", outputs, Decoded, "the result of pdecode.decode")
    if tokens.shape[1] > (limit := model.config.max_model_len):
        raise PromptError(f"{tokens.shape[1]} tokens are more than the model's context of {limit}.")
    rows, temperature = len(tokens if outputs is None else outputs.tokens), as_array(temperature, jnp.float32)
    if rows % len(tokens):
        raise SettingError(f"outputs has {rows} rows, which is no multiple of the {len(tokens)} prompts.")
    if temperature.shape not in ((), (rows,), (len(tokens),)):
        raise SettingError(
            f"temperature must be one value or one for each of the {rows} rows, not {temperature.shape}."
        )
    return _score(model.located(), tokens, lengths, temperature, outputs and (outputs.tokens, outputs.lengths))


def check_scorable(model: PagedModel, what: str) -> None:
    if not model.config.autoregressive:
        raise SettingError(f"{what} needs a causal model: a diffusion model has no left-to-right probabilities.")


@Program
@on_any_axes
def _score(
    model: PagedModel, text: Array, lengths: Array, temperature: Array, outputs: tuple[Array, Array] | None
) -> Array:
    targets, starts = text, jnp.zeros_like(lengths)
    if outputs is not None:
        targets, counts = outputs
        text, starts = (jnp.repeat(x, len(targets) // len(text), 0) for x in (text, lengths))
        place = jax.vmap(functools.partial(lax.dynamic_update_slice_in_dim, axis=0))
        text, lengths = place(jnp.pad(text, [(0, 0), (0, targets.shape[1])]), targets, starts), starts + counts
    text = jnp.where(jnp.arange(text.shape[1]) < lengths[:, None], text, 0)
    places = starts[:, None] + jnp.arange(targets.shape[1])
    batch = ForwardBatch.chain(text, jnp.zeros_like(lengths))._replace(only_chains=True)
    hidden = model.forward(None, batch, remat=True).hidden
    before = at_places(hidden, jnp.maximum(places - 1, 0))
    scores = _in_chunks(model, before, targets, jnp.repeat(temperature, len(text) // temperature.size))
    known = ((text >= 0) & (text < model.config.vocab_size)).all(1, keepdims=True)  # traced code cannot raise
    return jnp.where((places > 0) & (places < lengths[:, None]), jnp.where(known, scores, jnp.nan), 0)


def _in_chunks(model: PagedModel, hidden: Array, targets: Array, temperature: Array) -> Array:
    batch, width = targets.shape
    size = min(max(_SCORED_AT_ONCE // batch, 1), width)

    def of_chunk(chunk: tuple[Array, Array]) -> Array:
        return log_probability(tempered(model.logits(chunk[0]), temperature[:, None, None]), chunk[1], model.backend)

    if size == width:  # A loop's gradient would add the head's to a matrix of zeros.
        return of_chunk((hidden, targets))
    chunks = (pad_to(x, 1, size).reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets))
    return lax.map(jax.checkpoint(of_chunk), tuple(chunks)).swapaxes(0, 1).reshape(batch, -1)[:, :width]
