"""The LoRAs that requests may name, and the slots on the device that they take turns in."""

import hashlib
import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pallas_kernels.launch import power_of_two
from pdecode.checks import check_integer, check_type
from pdecode.engine.plans import Sequence
from pdecode.errors import SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.loras import read_loras
from pdecode.models.bank import BankSize, Loras, check_banks_fit, check_can_have_banks

_SLOTS, _RANK = 8, 16  # unless others are asked for
_MOST_SLOTS, _MOST_RANK = 1024, 1024


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of an adapter. It stays on the host, and is copied into a slot when a request needs it."""

    loras: Loras
    key: str = field(default_factory=lambda: secrets.token_hex(16))  # It tells this version's cached prefixes apart.

    @property
    def digest(self) -> str:
        """Is the same for the same arrays, in any process."""
        digest = hashlib.sha256()
        for name, arrays in sorted(self.loras.items()):
            digest.update(b"".join([name.encode(), *(array.tobytes() for array in arrays)]))
        return digest.hexdigest()[:32]


class Adapters:
    """Any thread may add, remove and look up. Only the one that drives the core deals out the slots.

    Attributes:
        size: What the device must have room for. It is None until room is asked for, or an adapter is added.
        slots: What each slot should hold.
    """

    def __init__(self, lm: LanguageModel, batch_size: int, slots: int | None = None, rank: int | None = None) -> None:
        self._count = min(batch_size, _SLOTS) if slots is None else check_integer("max_loras", slots, 1, _MOST_SLOTS)
        self._most_rank = None if rank is None else check_integer("max_lora_rank", rank, 1, _MOST_RANK)
        self._by_name, self._lock = dict[str, Adapter](), threading.Lock()
        self._by_last_use = list(range(self._count))
        self.size: BankSize | None = None
        self.slots: list[Adapter | None] = [None] * self._count
        if slots is not None or rank is not None:
            check_can_have_banks(lm.model)
            self._make_room(lm, 1)

    @staticmethod
    def of(lm: LanguageModel, batch_size: int, sources: Mapping[str, Any] | None) -> "Adapters":
        """Returns a fixed set of adapters, with as many slots as can be in use at a time."""
        check_type("adapters", sources, Mapping, "{'french': 'adapters/french'}")
        batch_size = check_integer("batch_size", batch_size, 1)
        adapters = Adapters(lm, batch_size, min(len(sources), batch_size, _MOST_SLOTS) if sources else None)
        for name, source in (sources or {}).items():
            adapters.add(lm, name, source)
        return adapters

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def add(self, lm: LanguageModel, name: str, source: Any) -> None:
        if not isinstance(name, str) or not name:
            raise SettingError(f"An adapter's name must be a string that is not empty, not {name!r:.60}.")
        check_can_have_banks(lm.model)
        adapter = Adapter(read_loras(lm, source))
        with self._lock:
            self._make_room(lm, max(len(down) for down, _ in adapter.loras.values()))
            self._by_name = self._by_name | {name: adapter}

    def remove(self, name: str) -> None:
        with self._lock:
            self.named(name)
            self._by_name = {own: adapter for own, adapter in self._by_name.items() if own != name}

    def named(self, name: str, if_removed: Adapter | None = None) -> Adapter:
        if isinstance(name, str) and (adapter := self._by_name.get(name, if_removed)):
            return adapter
        advice = "Add it with Engine.add_adapter or run_batch(adapters=), or load the model with it."
        known = f"There are: {', '.join(self._by_name):.200}." if self._by_name else advice
        raise SettingError(f"There is no adapter {name!r:.80}. {known}")

    def deal_slots(self, adapters: Mapping[Sequence, Adapter], in_turn: bool) -> set[Sequence]:
        """Gives slots to those of the sequences that have none, and returns the ones that must wait.

        If they go `in_turn`, nobody overtakes one that waits, so that a busy adapter cannot keep its slot for ever.
        """
        busy, waiting = {sequence.slot for sequence in adapters}, set[Sequence]()
        for sequence in sorted((x for x in adapters if not x.slot), key=lambda sequence: sequence.priority):
            sequence.slot = 0 if waiting and in_turn else self._slot_for(adapters[sequence], busy)
            busy.add(sequence.slot)
            if not sequence.slot:
                waiting.add(sequence)
        return waiting

    def _slot_for(self, adapter: Adapter, busy: set[int]) -> int:
        """Returns its slot, or 0 for none. It may get the least recently used one that is not `busy`."""
        if adapter in self.slots:
            at = self.slots.index(adapter)
        elif free := [at for at in self._by_last_use if at + 1 not in busy]:
            at = free[0]
        else:
            return 0
        self.slots[at] = adapter
        self._by_last_use.remove(at)
        self._by_last_use.append(at)
        return at + 1

    def _make_room(self, lm: LanguageModel, rank: int) -> None:
        if rank > (most := self._most_rank or _MOST_RANK):
            raise SettingError(f"The adapter has the rank {rank}, and max_lora_rank is {most}.")
        size = BankSize(self._count, self._most_rank or max(power_of_two(rank), self.size.rank if self.size else _RANK))
        check_banks_fit(lm.model, size)
        self.size = size
