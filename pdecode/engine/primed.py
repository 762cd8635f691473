"""Recycling's primed tables: how large they are made, and where they are kept."""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

import jax

from pdecode import kept
from pdecode.checks import check_choice, check_integer
from pdecode.clock import preparing
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.methods import priming
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.successors import Successors
from pdecode.errors import SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.models.experts import read_by_a_token
from pdecode.models.quantized import full_shape
from pdecode.options import Options
from pdecode.progress import track
from pdecode.text.chat.template import QUESTION, template_of
from pdecode.tokenizer import frozen

_LAYOUT = 1  # of the tables; a new one makes them anew
_WORK = 2**38  # weights times tokens that a first call spends on a CPU: a few seconds of two cores
_FEWEST, _MOST = 512, 4096
_TOY = 10**7  # weights

_known: dict[Path, tuple[int, Successors]] = {}  # so that a read-only cache folder costs one build per process


def prime(lm: LanguageModel, tokens: int = 32768) -> Successors:
    """Fills recycling's tables from so many tokens of the model's own text, unless larger ones are cached already.

    Later calls and processes start from them. They are also returned, as a `memory` for `decode`.
    """
    check_loaded(lm)
    tokens = check_integer("tokens", tokens, 1, 2**22)
    if not lm.model.config.autoregressive or jax.process_count() > 1:
        raise SettingError("prime needs a causal model on one host.")
    path = kept.path_of("tables", _LAYOUT, lm.source.sample_hash)
    if path not in _known and (stored := kept.read(path)):
        _known[path] = int(stored.pop("tokens")), Successors(**stored)
    if path not in _known or _known[path][0] < tokens:
        with preparing():
            _known[path] = tokens, _build(lm, tokens)
            kept.write(path, {"tokens": tokens, **vars(_known[path][1])})
    return _known[path][1]


def first_tables(lm: LanguageModel) -> Successors | None:
    """What recycling starts from when it is given no memory. Hosts could not agree on cached ones, and get none."""
    wanted = os.environ.get("PDECODE_PRIME", "auto")
    check_choice("PDECODE_PRIME", wanted, ("auto", "off"))
    if wanted == "off" or (weights := _weights(lm)) < _TOY:
        return None
    with contextlib.suppress(SettingError):  # several hosts, or no room
        return prime(lm, _MOST if lm.model.device.wide else min(max(_WORK // weights, _FEWEST), _MOST))
    return None


def _build(lm: LanguageModel, tokens: int) -> Successors:
    model, opening = lm.model.located().without_draft(), _opening(lm)
    rows, length = priming.plan(model, opening, tokens)
    Footprint.of(Decoder.assemble(model, Autoregressive(), None, rows)).check(rows, Shape(length, length))
    progress = functools.partial(track, description="Priming the drafter")
    return priming.tabulate(priming.write(model, opening, tokens, progress))


def _weights(lm: LanguageModel) -> int:
    def count(tree: Any) -> int:
        return sum(math.prod(full_shape(x)) for x in jax.tree.leaves(tree))

    return int(read_by_a_token(lm.model.layers, count)) + lm.model.output.weight.size


def _opening(lm: LanguageModel) -> list[int]:
    """What stands between a question and its answer, or else begins a text."""
    ids: list[int] = []
    with contextlib.suppress(Exception):  # a template is the model's own code, and a base model has none
        text = template_of(lm.tokenizer, Options()).probe([QUESTION])
        ids = frozen(lm.tokenizer).encode(text.rpartition(QUESTION["content"])[2])
    return ids[-16:] or list(lm.model.config.end_tokens[:1]) or [0]
