"""Whether a token's logits are the same bits in every pass: how that is decided for a model, and how it is measured."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdecode.decoding import tuning
from pdecode.errors import SettingError
from pdecode.models import Cache, ForwardBatch, PagedModel

NEARLY_FREE = 1.05  # The default is invariant where no pass takes more than so many times as long.


def with_invariance(model: PagedModel, invariant: bool | None) -> PagedModel:
    """Returns the model as `load(invariant=...)` leaves it.

    Raises:
        SettingError: `invariant` is True, and some operation has no back end that can promise it.
    """
    if invariant is False or (invariant is None and not model.device.present):
        return model
    fixed = model.replace(invariant=True)
    try:
        _check(fixed)
    except SettingError:
        if invariant:
            raise
        return model
    return fixed if invariant or cost_of_invariance(model) < NEARLY_FREE else model


def cost_of_invariance(model: PagedModel) -> float:
    """Returns the largest ratio of an invariant pass's time to that of a free one, over the widths that are timed."""
    fixed, free = (tuning.seconds_by_width(model.replace(invariant=own).located()) for own in (True, False))
    return max(fixed[width] / free[width] for width in fixed) if fixed and free else math.inf


def _check(model: PagedModel) -> None:
    if not model.config.autoregressive:
        raise SettingError("invariant=True needs a causal model, since a diffusion model's tokens see each other.")

    def one_pass(model: PagedModel) -> Any:
        return tuning.run_passes(model, tuning.full_cache(model, 1, 16), jnp.zeros((1, 1), jnp.int32))

    jax.eval_shape(one_pass, model.located().without_draft())


def differing_ways(model: PagedModel, tokens: np.ndarray) -> dict[str, int]:
    """Returns how many of the tokens get other logits than they do one at a time, in each of some other ways."""
    model, count = model.located().without_draft(), len(tokens)
    run, room = jax.jit(_pass, static_argnums=5), model.cache_layout.held(count + 8)

    def logits(rows: int, size: int, tree: bool = False) -> np.ndarray:
        """In a tree, each token follows a wrong sibling, and children stand before their parents."""
        pages, found = [rows * own for own in room], []
        cache = jax.jit(lambda own: own.empty_cache(pages, 1).with_own_pages(rows, count + 8, room), keep_unused=True)(
            model
        )
        true = np.arange(2 * size) % 2 == 1 if tree else np.ones(size, bool)
        order = np.arange(len(true))[:: -1 if tree else 1]
        mask = (np.tri(len(true), dtype=bool) & true | np.eye(len(true), dtype=bool))[order][:, order]
        for start in range(0, count - size + 1, size):
            own = np.zeros(len(true), np.int32)
            own[true] = tokens[start : start + size]
            others = (own[order] + np.arange(rows)[::-1, None]) % model.config.vocab_size
            cache, result = run(model, cache, others, mask, true[order], not tree)
            found.append(np.asarray(result)[order][true])
        return np.concatenate(found)

    ways = {"in a batch": logits(3, 1)}
    if not model.cache_layout.recurrent:
        whole = jax.jit(lambda own: _pass(own, None, tokens[None], np.tri(count, dtype=bool), None, True)[1])(model)
        ways |= {"in trees": logits(1, 5, tree=True), "in chunks": logits(2, 23), "without a cache": np.asarray(whole)}
    alone = logits(1, 1)
    return {name: int((own != alone[: len(own)]).any(1).sum()) for name, own in ways.items()}


def _pass(model: PagedModel, cache: Cache | None, tokens: Any, mask: Any, kept: Any, chain: bool) -> tuple[Any, Array]:
    """Runs the same mask in each row, commits the tokens that are `kept`, and returns the last row's logits."""
    depths = jnp.broadcast_to(mask.sum(1, dtype=jnp.int32) - 1, tokens.shape)
    positions = depths if cache is None else cache.lengths[:, None] + depths
    batch = ForwardBatch(
        tokens, positions, jnp.broadcast_to(mask, (len(tokens), *mask.shape)), only_chains=chain or None
    )
    hidden, new_kv, _ = model.forward(cache, batch)
    if cache is not None:
        counts = jnp.full(len(tokens), kept.sum(), jnp.int32)
        cache = model.commit(cache, new_kv, counts, jnp.where(kept, depths, len(mask)))
    return cache, model.logits(hidden)[-1]
