"""A model's passes, driven by hand."""

import jax
import numpy as np
import tiny

from pdecode.models import ForwardBatch


@jax.jit
def empty_cache(model):
    held = model.cache_layout.held(64)
    return model.empty_cache(held, 1).with_own_pages(1, 64, held)


@jax.jit
def _run(model, cache, tokens, mask, offsets):
    hidden, fresh, _ = model.forward(
        cache, ForwardBatch(tokens[None], cache.lengths + mask.sum(1)[None] - 1, mask[None])
    )
    return model.commit(cache, fresh, (offsets < 99).sum()[None], offsets[None]), model.logits(hidden)[0]


def in_prefill_by_steps_and_through_trees(model):
    """The logits after the first 27 tokens of the probe. In the second tree, children stand before their parents."""
    cache, found, at = empty_cache(model), [], 0
    for size, wrong in [(12, 0), (1, 0), (1, 0), (6, 6), (6, 6), (1, 0)]:
        # Each true token follows a wrong sibling, which is rejected.
        true = np.arange(size + wrong) % 2 == 1 if wrong else np.ones(size, bool)
        tokens, offsets = np.full(len(true), 7), np.where(true, np.cumsum(true) - 1, 99)
        tokens[true], mask = (
            tiny.PROBE[at : at + size],
            np.tri(len(true), dtype=bool) & true | np.eye(len(true), dtype=bool),
        )
        order = np.arange(len(true))[:: -1 if at == 20 else 1]
        cache, logits = _run(model, cache, tokens[order], mask[order][:, order], offsets[order])
        found.append(np.asarray(logits)[order][true])
        at += size
    return np.concatenate(found)
