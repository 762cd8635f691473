"""`pdecode.score`: differentiable log-probabilities of given text.

Neither it nor its gradient holds the logits of all positions, or the insides of all layers: both are computed again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode.checks import check_choice, check_number, check_type
from pdecode.decoding.loop import bucket
from pdecode.decoding.pure import Decoded, as_array, check_tokens, on_any_axes
from pdecode.errors import PromptError, SettingError, failures_named
from pdecode.models import ForwardBatch, PagedModel, at_places, model_of
from pdecode.models.cache.routing import UNKNOWN
from pdecode.program_cache import stored_jit
from pdecode.sampling.scores import log_probability, tempered

_SCORED_AT_ONCE = 1024  # positions, of all rows together, whose logits exist at one time


def score(
    model: PagedModel,
    tokens: Any,
    lengths: Any,
    *,
    temperature: Any = 1.0,
    outputs: Decoded | None = None,
    entropies: bool = False,
    routing: Any = None,
) -> Any:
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
        entropies: Also returns the entropy of the distribution in each place, in nats and at the `temperature`.
        routing: The experts that sampling used, which the tokens are then sent to whatever the router now prefers. It
            is a `Decoded.routing`, or a list with the `routing` of a `Result` or a `Conversation` for each row.

    Returns:
        [B, n] holds the log-probability of each token given those before it. It is 0 for the first, and past `lengths`.
        With `entropies`, a pair of such arrays is returned.

    Raises:
        PromptError: The arrays have the wrong shape or type, or are longer than the model's context.
        SettingError: The model is a diffusion model, or `temperature`, `outputs` or `routing` does not fit the rows.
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
    check_choice("entropies", entropies, (True, False))
    texts = tokens, lengths, outputs and (outputs.tokens, outputs.lengths)
    routing = None if routing is None else _checked_routing(model, routing, rows, tokens.shape[1])
    found = _score(model.located(), texts, temperature, routing, bool(entropies))
    return found if entropies else found[0]


def check_scorable(model: PagedModel, what: str) -> None:
    model.check_has_a_head(what)
    if not model.config.autoregressive:
        raise SettingError(f"{what} needs a causal model: a diffusion model has no left-to-right probabilities.")


def _checked_routing(model: PagedModel, given: Any, rows: int, width: int) -> Array:
    """Returns [B, n, layers, top_k]. A list's rows are padded to one length, so that theirs decide no program."""
    config = model.config
    if not config.num_moe_layers:
        raise SettingError("routing needs a model with experts.")
    with failures_named(SettingError, "routing must be the `routing` of what was sampled, with load(routing=True)"):
        if isinstance(given, list | tuple):
            longest = max(width, bucket(max(map(len, given))))
            given = [np.pad(own, [(0, longest - len(own)), (0, 0), (0, 0)], constant_values=UNKNOWN) for own in given]
        routing = as_array(given, np.int32)
    if routing.shape[:1] + routing.shape[2:] != (rows, config.num_moe_layers, config.moe.top_k):
        expected = f"[{rows} rows, tokens, {config.num_moe_layers} layers, {config.moe.top_k} experts]"
        raise SettingError(f"routing must have the shape {expected}, not {list(routing.shape)}.")
    if isinstance(routing, np.ndarray) and routing.max(initial=0) >= config.moe.num_experts:
        raise SettingError(f"routing names the expert {routing.max()}, and the model has {config.moe.num_experts}.")
    return routing


@stored_jit(static_argnums=4)
def _score(model: PagedModel, texts: Any, temperature: Array, routing: Any, entropies: bool) -> tuple[Array, ...]:
    return _scores(model, *texts, temperature, routing, entropies=entropies)


@on_any_axes
def _scores(
    model: PagedModel,
    text: Array,
    lengths: Array,
    outputs: tuple[Array, Array] | None,
    temperature: Array,
    routing: Array | None,
    *,
    entropies: bool,
) -> tuple[Array, ...]:
    targets, starts = text, jnp.zeros_like(lengths)
    if outputs is not None:
        targets, counts = outputs
        text, starts = (jnp.repeat(x, len(targets) // len(text), 0) for x in (text, lengths))
        place = jax.vmap(functools.partial(lax.dynamic_update_slice_in_dim, axis=0))
        text, lengths = place(jnp.pad(text, [(0, 0), (0, targets.shape[1])]), targets, starts), starts + counts
    text = jnp.where(jnp.arange(text.shape[1]) < lengths[:, None], text, 0)
    places = starts[:, None] + jnp.arange(targets.shape[1])
    batch = ForwardBatch.chain(text, jnp.zeros_like(lengths))._replace(only_chains=True)
    if routing is not None:
        missing = max(text.shape[1] - routing.shape[1], 0)
        routing = jnp.pad(routing, [(0, 0), (0, missing), (0, 0), (0, 0)], constant_values=UNKNOWN)
        batch = batch._replace(routing=routing[:, : text.shape[1]])
    hidden = model.forward(None, batch, remat=True).hidden
    before = at_places(hidden, jnp.maximum(places - 1, 0))
    scores = _in_chunks(model, before, targets, jnp.repeat(temperature, len(text) // temperature.size), entropies)
    known = ((text >= 0) & (text < model.config.vocab_size)).all(1, keepdims=True)  # traced code cannot raise
    scored = (places > 0) & (places < lengths[:, None])
    return tuple(jnp.where(scored, jnp.where(known, own, jnp.nan), 0) for own in scores)


def _in_chunks(model: PagedModel, hidden: Array, targets: Array, temperature: Array, entropies: bool) -> list[Array]:
    batch, width = targets.shape
    size = min(max(_SCORED_AT_ONCE // batch, 1), width)

    def of_chunk(chunk: tuple[Array, Array]) -> list[Array]:
        logits = tempered(model.logits(chunk[0]), temperature[:, None, None])
        return [log_probability(logits, chunk[1], model.backend), *([_entropy(logits)] if entropies else [])]

    if size == width:  # A loop's gradient would add the head's to a matrix of zeros.
        return of_chunk((hidden, targets))
    chunks = (pad_to(x, 1, size).reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets))
    return [x.swapaxes(0, 1).reshape(batch, -1)[:, :width] for x in lax.map(jax.checkpoint(of_chunk), tuple(chunks))]


def _entropy(logits: Array) -> Array:
    """A model of your own may rule a token out with a logit of minus infinity."""
    logprobs = jax.nn.log_softmax(logits)
    return -(jnp.exp(logprobs) * jnp.where(jnp.isneginf(logprobs), 0, logprobs)).sum(-1)
