"""Lets the device follow the rows' constraints by itself, where all of them have small tables."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pdecode.decoding.steering import FREE, Steering
from pdecode.engine.plans import Sequence
from pdecode.engine.progress import Progress
from pdecode.engine.runner import Runner
from pdecode.grammar.tables import Tables, bases_of
from pdecode.models import sharding

_MOST_CONSTRAINTS = 4  # where each row has its own, building tables would take longer than the host's masks
_MOST_STATES = 2048
_MOVES = 2**21  # words of room, beside a mask for each of those states


def steering(runner: Runner, sequences: Mapping[Sequence, Progress], pauses: Mapping[Sequence, int]) -> Steering | None:
    """None where the host must make the masks. A row that it watches anyway is not kept waiting for tables."""
    guided = {sequence: own for sequence, own in sequences.items() if own.guided}
    if not runner.decoder.method.autoregressive or any(
        own.query.banned_strings or own.watches for own in guided.values()
    ):
        return None
    if len({own.query.constraint for own in guided.values()}) > _MOST_CONSTRAINTS:
        return None
    places: dict[Sequence, tuple[Tables, int]] = {}
    for sequence, own in guided.items():
        with own.failing_alone():  # a request that fails here is left free, and ends after this turn
            if (place := own.place_in_tables(_MOST_STATES)) is None:
                return None
            places[sequence] = place
    distinct = tuple(sorted({tables for tables, _ in places.values()}, key=id))
    model = runner.decoder.model
    size = _MOST_STATES * -(-model.config.vocab // 32) + _MOVES
    if sum(len(tables.words) for tables in distinct) > size:
        return None
    bases, columns = bases_of(distinct), np.tile(np.array([[FREE], [0], [0]], np.int32), runner.sizes.rows)
    for sequence, (tables, state) in places.items():
        columns[:, sequence.row] = bases[tables], state, runner.room(pauses[sequence])
    home = model.output.weight.sharding
    home = NamedSharding(home.mesh, PartitionSpec()) if isinstance(home, NamedSharding) else home
    return Steering(_on_the_device(distinct, size, home), *columns)


@functools.lru_cache(maxsize=2)
def _on_the_device(distinct: tuple[Tables, ...], size: int, home: Any) -> jax.Array:
    """The size is fixed, so that no constraint compiles anything."""
    words = np.zeros(size, np.int32)
    for tables, base in bases_of(distinct).items():
        words[base : base + len(tables.words)] = tables.words
    return sharding.place(words, home)
