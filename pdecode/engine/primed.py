"""Recycling's primed tables: how large they are made, and where they are kept."""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdecode import disk_cache
from pdecode.checks import check_choice, check_integer
from pdecode.clock import preparing
from pdecode.decoding.drafting import priming
from pdecode.decoding.drafting.successors import Successors
from pdecode.engine.extras import Extras
from pdecode.errors import SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.models.layers.moe import read_by_a_token
from pdecode.ops import full_shape
from pdecode.options import Options
from pdecode.progress import track, waiting
from pdecode.text.chat.template import QUESTION, template_of
from pdecode.tokenizer import frozen

_LAYOUT = 1  # of the tables; a new one makes them anew
_WORK = 2**38  # weights times tokens that a first call spends on a CPU: a few seconds of two cores
_FEWEST, _MOST = 512, 4096  # These bound the tokens that priming writes.
_TOY = 10**7  # weights
_PRIMING = "Priming the drafter"

_known: dict[Path, tuple[int, Successors]] = {}  # so that a read-only cache folder costs one build per process


def prime(lm: LanguageModel, tokens: int = 32768) -> Successors:
    """Fills recycling's tables from text that the model writes itself, unless larger ones are cached already.

    Later calls and processes start from them.

    Args:
        lm: What `load` returns.
        tokens: How much text to write.

    Returns:
        The tables, as a `memory` for `decode`.

    Raises:
        SettingError: The model is a diffusion model or spans several hosts, or the texts do not fit in memory.
    """
    check_loaded(lm)
    tokens = check_integer("tokens", tokens, 1, 2**22)
    if not lm.model.config.autoregressive or jax.process_count() > 1:
        raise SettingError("prime needs a causal model on one host.")
    if stored_tables(lm, tokens) is None:
        with preparing():
            _known[_path(lm)] = tokens, (tables := _build(lm, tokens))
            disk_cache.write(_path(lm), {"tokens": tokens, **vars(tables)})
    return _known[_path(lm)][1]


def stored_tables(lm: LanguageModel, tokens: int) -> Successors | None:
    """Returns the model's tables if they were primed from at least so many tokens."""
    if (path := _path(lm)) not in _known and (stored := disk_cache.read(path)):
        _known[path] = int(stored.pop("tokens")), Successors(**stored)
    known, tables = _known.get(path, (0, None))
    return tables if known >= tokens else None


def first_tables(lm: LanguageModel, extras: Extras) -> Successors | None:
    """Returns what recycling starts from when it is given no memory.

    Hosts could not agree on cached ones, and get none.
    """
    wanted = os.environ.get("PDECODE_PRIME", "auto")
    check_choice("PDECODE_PRIME", wanted, ("auto", "off"))
    if wanted == "off" or jax.process_count() > 1 or (weights := _weights(lm)) < _TOY:
        return None
    tokens = _MOST if lm.model.device.wide else min(max(_WORK // weights, _FEWEST), _MOST)
    with contextlib.suppress(SettingError):  # There is no room.
        tables = extras.get(_PRIMING, lambda: stored_tables(lm, tokens), lambda: prime(lm, tokens))
        return tables or Successors.empty(np)
    return None


def _path(lm: LanguageModel) -> Path:
    return disk_cache.path_of("tables", _LAYOUT, lm.source.sample_hash)


def _build(lm: LanguageModel, tokens: int) -> Successors:
    progress = functools.partial(track, description=_PRIMING)
    with waiting(_PRIMING):
        return priming.tabulate(priming.write(lm.model, _opening(lm), tokens, progress))


def _weights(lm: LanguageModel) -> int:
    def count(tree: Any) -> int:
        return sum(math.prod(full_shape(x)) for x in jax.tree.leaves(tree))

    return int(read_by_a_token(lm.model.active_weights, count))


def _opening(lm: LanguageModel) -> list[int]:
    """Returns what stands between a question and its answer, or else begins a text."""
    ids: list[int] = []
    with contextlib.suppress(Exception):  # a template is the model's own code, and a base model has none
        text = template_of(lm.tokenizer, Options()).probe([QUESTION])
        ids = frozen(lm.tokenizer).encode(text.rpartition(QUESTION["content"])[2])
    return ids[-16:] or list(lm.model.config.end_tokens[:1]) or [0]
