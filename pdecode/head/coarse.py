"""Builds the first stage of a certified head: an int4 sketch whose errors lie where hidden states do not.

Most of a hidden state lies along a few directions. As in GPTQ, a row is rounded one column after another, and each
makes up for the error that the earlier ones have left along those directions. That leaves far fewer rows in doubt.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import dot_transposed
from pdecode.head.bounds import Sketch, length, rounding
from pdecode.head.certified import is_bare
from pdecode.head.index import Progress, chunks, int4_scales, packed
from pdecode.models import ForwardBatch, PagedModel
from pdecode.program_cache import Program

_DIRECTIONS, _WEIGHT = 32, 6.0  # An error along one of them counts so many times as much as one elsewhere.
_TEXTS, _LENGTH, _ROUNDS = 8, 16, 8
_TEMPERATURE = 0.7
_WIDEST = 1536  # The errors grow with the root of a model's width, and beyond this rule out too few rows.
_MOST_IN_DOUBT = 0.06  # of the rows. Fetching more of them takes as long as the int8 sketch does.


def can_be_staged(model: PagedModel) -> bool:
    """Returns whether the CPU's kernel would search a coarse sketch of this model's head."""
    return is_bare(model) and model.backend.has_linear_kernel and model.config.autoregressive


def build_coarse(model: PagedModel, fine: Sketch, progress: Progress) -> Sketch | None:
    """Returns the sketch; or None if it could not be searched, or rules out too few rows to save time."""
    if not can_be_staged(model) or (width := len(fine.mean)) > _WIDEST or width % 2:
        return None
    states = typical_states(model.without_draft())
    directions = _directions(states[1:].reshape(-1, width) * fine.columns)
    parts = [_rounded(rows, fine.mean, fine.columns, directions) for rows in chunks(model, progress)]
    codes, scales, radii = map(jnp.concatenate, zip(*parts))
    sketch = fine.replace(codes=codes, scales=scales, radii=radii, directions=directions)
    return sketch if _share_in_doubt(model.without_layers(), sketch, states[0]) <= _MOST_IN_DOUBT else None


@Program
def typical_states(model: PagedModel) -> Array:
    """Returns [texts, n, E], the final states of some short texts that the model writes by Jacobi iteration."""
    vocab, key = model.config.vocab_size, jax.random.key(0)

    def states(tokens: Array) -> Array:
        return model.forward(None, ForwardBatch.chain(tokens, jnp.zeros(_TEXTS, jnp.int32))).hidden

    def rewritten(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, hidden = carry[0], states(carry[0])
        sampled = jax.random.categorical(key, model.logits(hidden[:, :-1]) / _TEMPERATURE)
        return tokens.at[:, 1:].set(sampled.astype(tokens.dtype)), hidden

    # Tokenizers give their commonest pieces low ids.
    tokens = jax.random.randint(key, (_TEXTS, min(_LENGTH, model.config.max_model_len)), 0, min(vocab, 2048))
    hidden = jnp.zeros((*tokens.shape, model.config.hidden_size), model.dtype)
    return lax.fori_loop(0, _ROUNDS, rewritten, (tokens, hidden))[1][:, tokens.shape[1] // 8 :]


@Program
def _directions(states: Array) -> Array:
    return _WEIGHT * jnp.linalg.svd(jnp.nan_to_num(states), full_matrices=False)[2][:_DIRECTIONS]


@Program
def _rounded(rows: Array, mean: Array, columns: Array, directions: Array) -> tuple[Array, Array, Array]:
    """Returns the rows' codes, scales and radii."""
    even, by_column = (rows - mean) / columns, directions.T
    scales = int4_scales(even)
    # A column takes on its least-squares share of the error so far, and leaves the rest to the columns after it.
    remaining = lax.cumsum(by_column[:, :, None] * by_column[:, None], reverse=True) + jnp.eye(len(directions))
    gains = jnp.linalg.solve(remaining, by_column[..., None])[..., 0]

    def round_column(drift: Array, column: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        values, direction, gain = column
        codes = jnp.clip(jnp.round(values + gain @ drift), -8, 7)
        return drift + direction[:, None] * (values - codes), codes

    drift = jnp.zeros((len(directions), len(rows)), jnp.float32)
    codes = lax.scan(round_column, drift, ((even / scales[:, None]).T, by_column, gains))[1].T
    errors, unit = even - codes * scales[:, None], rounding(rows.shape[1])
    wrong = length(jnp.concatenate([errors, dot_transposed(errors, directions)], 1))
    lost = unit * (length(even) + wrong) * (1 + _WEIGHT) + unit * wrong * length(directions.ravel())
    return packed(codes.astype(jnp.int8)), scales, wrong + lost


@Program
def _share_in_doubt(model: PagedModel, sketch: Sketch, hidden: Array) -> Array:
    return (sketch.interval(hidden, None, model.backend)[1] >= model.logits(hidden).max(1, keepdims=True)).mean()
