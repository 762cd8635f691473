"""The queue of sequences that have no row."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from pdecode.engine.plans import Sequence


class Waiting:
    """It is ordered by priority, and then by arrival."""

    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[Sequence, None]] = {}

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._by_priority[priority] for priority in sorted(self._by_priority))

    def __bool__(self) -> bool:
        return bool(self._by_priority)

    def first(self, count: int) -> list[Sequence]:
        return list(itertools.islice(self, count)) if count else []

    def add(self, sequence: Sequence, in_front: bool = False) -> None:
        """Puts a sequence behind those of its priority, or `in_front` of them."""
        peers = self._by_priority.setdefault(sequence.priority, OrderedDict())
        peers[sequence] = None
        peers.move_to_end(sequence, last=not in_front)

    def remove(self, sequence: Sequence) -> None:
        del self._by_priority[sequence.priority][sequence]
        if not self._by_priority[sequence.priority]:
            del self._by_priority[sequence.priority]
