"""Picks a method for a model, a device and a batch size."""

import dataclasses
import functools

import numpy as np

from pdecode.decoding import widths
from pdecode.decoding.method import Method
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.canvas_diffusion import CanvasDiffusion
from pdecode.decoding.methods.lookahead import Lookahead
from pdecode.decoding.methods.masked_diffusion import MaskedDiffusion
from pdecode.decoding.methods.recycling import Recycling
from pdecode.decoding.methods.set_block import SetBlock
from pdecode.decoding.methods.speculative import Speculative
from pdecode.decoding.methods.verified_blocks import VerifiedBlocks
from pdecode.models import PagedModel

# Recycling's tokens per pass by width on SmolLM2-135M, greedy and at temperature 1. They are up to a sixth below those
# of `pdecode bench`, whose tables learn from prompt to prompt: with its figures, three rows on a CPU draft and lose.
_GAINS = {2: (1.34, 1.13), 3: (1.51, 1.18), 4: (1.61, 1.23), 8: (1.82, 1.31), 16: (2.0, 1.44), 32: (2.2, 1.59)}
# With a draft whose first choice is the target's as often as `_AGREEMENT`, when greedy: the tokens per pass, and the
# rounds after its first pass. The tokens at widths 4 to 8 are SmolLM2-135M's for 1.7B, and the rest is estimated. With
# a draft that agrees `_NO_BETTER` of the time, the gains are recycling's.
_DRAFTED = {2: (1.73, 0), 3: (2.15, 0.9), 4: (2.45, 1.5), 6: (3.0, 2.1), 8: (3.3, 2.4), 16: (3.9, 3), 32: (4.4, 3.5)}
_AGREEMENT, _NO_BETTER = 0.75, 0.2
_WINDOW, _WINDOW_GAIN = 10, 1.04  # So many trajectories beside the widest tree multiply its tokens per pass by this.


def follows_load(method: Method | None) -> bool:
    """Returns whether the caller leaves it to pdecode how wide a pass is."""
    return method is None or (isinstance(method, Lookahead) and method.window is None)


def resolved(method: Method | None, model: PagedModel, batch: int) -> Method:
    """Returns the method that runs for the caller's, with its defaults filled in."""
    method = (choose_method(model, batch) if method is None else method).prepare(model)
    return _without_training(model, batch).prepare(model) if follows_load(method) else method


def choose_method(model: PagedModel, batch: int) -> Method:
    """The choice does not depend on the sampling settings, so that changing them never means a new program.

    It is the fastest width for greedy decoding among those that do not lose at temperature 1.
    """
    if not model.config.autoregressive:
        return CanvasDiffusion() if model.config.canvas else MaskedDiffusion()
    slowdown, speeds = functools.partial(widths.slowdown, model, batch), _speeds(model, batch)
    for width, (tokens, rounds) in _DRAFTED.items() if model.draft else ():
        assert model.draft is not None
        free = float(np.interp(width, list(_GAINS), [greedy for greedy, _ in _GAINS.values()]))
        tokens = free + (tokens - free) * (model.draft.agreement - _NO_BETTER) / (_AGREEMENT - _NO_BETTER)
        drafting = model.draft_cost * (1 + rounds * model.draft.guess_cost) * slowdown(max(width / 2, 1))
        speeds[Speculative(width)] = tokens / (slowdown(width) + drafting)
    best = max(speeds, key=speeds.__getitem__)
    if model.config.block_size is not None and not best.uses_draft:
        return SetBlock()
    return _with_spare_room(best, model, batch)


def _without_training(model: PagedModel, batch: int) -> Method:
    speeds = _speeds(model, batch)
    return _with_spare_room(max(speeds, key=speeds.__getitem__), model, batch)


def _speeds(model: PagedModel, batch: int) -> dict[Method, float]:
    """Returns the speeds, over plain decoding's, of the methods that need nothing trained."""
    slowdown = functools.partial(widths.slowdown, model, batch)
    recycled = {Recycling(w): greedy / slowdown(w) for w, (greedy, hot) in _GAINS.items() if hot >= slowdown(w)}
    return {Autoregressive(): 1, **recycled}  # type: ignore[dict-item]


def _with_spare_room(best: Method, model: PagedModel, batch: int) -> Method:
    """Returns the method with room for a wider tree, and with a window if that costs less than it brings."""
    if not isinstance(best, Recycling):
        return best
    slowdown, windowed = functools.partial(widths.slowdown, model, batch), dataclasses.replace(best, window=_WINDOW)
    if best == Recycling(max(_GAINS)) and slowdown(windowed.pass_width) < _WINDOW_GAIN * slowdown(best.width):
        best = windowed
    widest = min(-(-3 * best.width // 2), max(_GAINS))  # room for a sure copy; even an unused place costs a little
    if len(widths.token_budgets(model, batch, widest)) == 1 and not model.skips_padding:
        return best
    return dataclasses.replace(best, width=widest, adaptive=True)


def narrowed_for(method: Method, model: PagedModel, batch: int | None) -> Method:
    """Returns what a lone row's automatic `method` becomes for so many rows, or for None where nothing should draft.

    The result can take over the method's state from pass to pass. So a draft model is kept, and reads the text.
    """
    if not isinstance(method, Recycling) or isinstance(method, VerifiedBlocks):
        return method
    chosen = None if batch is None else (choose_method if method.uses_draft else _without_training)(model, batch)
    if isinstance(chosen, Recycling):
        width, window = min(chosen.width, method.width), min(chosen.window, method.window)
        return dataclasses.replace(method, width=width, adaptive=chosen.adaptive, window=window)
    return dataclasses.replace(method, width=1, adaptive=False, window=0) if method.uses_draft else Autoregressive()
