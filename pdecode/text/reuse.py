"""What one call can hand to the next: cached prompts, and what a drafter has learned."""

from typing import Any, NamedTuple

import numpy as np

from pdecode.checks import check_integer
from pdecode.errors import SettingError
from pdecode.models import Prefix, Transformer


class _Entry(NamedTuple):
    tokens: np.ndarray
    stored: Prefix  # one text


class PromptCache:
    """Keeps the keys and values of the last few texts, so that a prompt prefills only what is new.

    Decoding works on copies, so an interrupted call leaves it intact.
    """

    def __init__(self, entries: int = 4) -> None:
        check_integer("entries", entries, 1)
        self.entries = entries
        self._entries: list[_Entry] = []  # least recently used first
        self._model: Transformer | None = None

    def bind(self, model: Transformer) -> None:
        if not model.config.causal:
            raise SettingError(
                "cache= needs a causal model: under full attention a prompt's keys depend on the answer."
            )
        if self._model is not None and self._model is not model:
            raise SettingError("This PromptCache holds another model's keys. Make a new one for these weights.")
        self._model = model

    def find(self, tokens: list[int]) -> tuple[Prefix | None, int]:
        """The stored text that shares the longest beginning with `tokens`, and that length."""
        lengths = [common_length(entry.tokens, tokens) for entry in self._entries]
        if not any(lengths):
            return None, 0
        self._entries.append(self._entries.pop(int(np.argmax(lengths))))
        return self._entries[-1].stored, max(lengths)

    def add(self, tokens: list[int], stored: Prefix) -> None:
        kept = [entry for entry in self._entries if common_length(entry.tokens, tokens) < len(entry.tokens)]
        self._entries = [*kept, _Entry(np.array(tokens), stored)][-self.entries :]


class DraftMemory:
    """Carries a drafter's tables from call to call. It changes the number of passes, never the tokens."""

    def __init__(self) -> None:
        self.tables: dict[Any, Any] = {}  # by the kind of drafter and where it ran


def common_length(first: Any, second: Any) -> int:
    size = min(len(first), len(second))
    differs = np.asarray(first[:size]) != np.asarray(second[:size])
    return int(differs.argmax()) if differs.any() else size
