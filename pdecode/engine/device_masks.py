"""Lets the device follow the rows' constraints by itself, where all of them have small tables."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pdecode import sharding
from pdecode.decoding.device_masks import FREE, DeviceMasks
from pdecode.engine.plans import Sequence
from pdecode.engine.request_state import RequestState
from pdecode.engine.runner import Runner
from pdecode.grammar.tables import Tables, bases_of

_MOST_CONSTRAINTS = 4  # where each row has its own, building tables would take longer than the host's masks
_MOST_STATES = 2048
_MOVES = 2**21  # words of room, beside a mask for each of those states


def for_batch(
    runner: Runner, sequences: Mapping[Sequence, RequestState], pauses: Mapping[Sequence, int]
) -> DeviceMasks | None:
    """Returns the batch's device masks, or None where the host must make them.

    A row that it watches anyway is not kept waiting for tables.
    """
    constrained = {sequence: own for sequence, own in sequences.items() if own.constrained}
    if not runner.decoder.method.autoregressive or any(
        own.query.banned_strings or own.watches for own in constrained.values()
    ):
        return None
    if len({own.query.constraint for own in constrained.values()}) > _MOST_CONSTRAINTS:
        return None
    places: dict[Sequence, tuple[Tables, int]] = {}
    for sequence, own in constrained.items():
        with own.failing_alone():  # a request that fails here is left free, and ends after this step
            if (place := own.place_in_tables(_MOST_STATES)) is None:
                return None
            places[sequence] = place
    distinct = tuple(sorted({tables for tables, _ in places.values()}, key=id))
    model = runner.decoder.model
    size = _MOST_STATES * -(-model.config.vocab_size // 32) + _MOVES
    if sum(len(tables.words) for tables in distinct) > size:
        return None
    bases, columns = bases_of(distinct), np.tile(np.array([[FREE], [0], [0]], np.int32), runner.sizes.rows)
    for sequence, (tables, state) in places.items():
        columns[:, sequence.row] = bases[tables], state, runner.room(pauses[sequence])
    home = model.anchor.sharding
    home = NamedSharding(home.mesh, PartitionSpec()) if isinstance(home, NamedSharding) else home
    return DeviceMasks(_on_the_device(distinct, size, home), *columns)


@functools.lru_cache(maxsize=2)
def _on_the_device(distinct: tuple[Tables, ...], size: int, home: Any) -> jax.Array:
    """The size is fixed, so that no constraint compiles anything."""
    words = np.zeros(size, np.int32)
    for tables, base in bases_of(distinct).items():
        words[base : base + len(tables.words)] = tables.words
    return sharding.place(words, home)
