"""What one call can hand to the next: cached prompts, and what a drafter has learned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pdecode.checks import check_integer
from pdecode.engine.pages import common_length
from pdecode.errors import SettingError
from pdecode.models import Model


class Kept(NamedTuple):
    tokens: list[int]
    present: list[list[int]]  # the marks of `Scheduler.known_pages`
    pages: tuple[Any, ...]  # each pool's, on the device


class PromptCache:
    """Keeps the pages of the last few texts beyond the call that wrote them, so that a prompt reads only what is new.

    They are copies, so an interrupted call leaves it intact, and calls that run at the same time may share it.
    """

    def __init__(self, entries: int = 4) -> None:
        check_integer("entries", entries, 1)
        self.entries = entries
        self._kept: list[Kept] = []  # least recently used first
        self._model: Model | None = None

    def bind(self, model: Model) -> None:
        if not model.config.causal:
            raise SettingError(
                "cache= needs a causal model: under full attention a prompt's keys depend on the answer."
            )
        if self._model is not None and self._model is not model:
            raise SettingError("This PromptCache holds another model's keys. Make a new one for these weights.")
        self._model = model

    def find(self, tokens: Sequence[int], pools: int) -> tuple[Kept | None, int]:
        """The text that shares the longest beginning with `tokens`, and that length.

        One that was read without a draft has too few `pools` for a run with it.
        """
        matches = ((kept, common_length(kept.tokens, tokens)) for kept in self._kept if len(kept.present) >= pools)
        best, length = max(matches, key=lambda match: match[1], default=(None, 0))
        if best is None or not length:
            return None, 0
        self._kept = [*(kept for kept in self._kept if kept is not best), best]
        return Kept(best.tokens, best.present[:pools], best.pages[:pools]), length

    def add(self, new: Kept) -> None:
        others = [kept for kept in self._kept if common_length(kept.tokens, new.tokens) < len(kept.tokens)]
        self._kept = [*others, new][-self.entries :]


class DraftMemory:
    """Carries a drafter's tables from call to call. It changes the number of passes, never the tokens."""

    def __init__(self) -> None:
        self.tables: dict[Any, Any] = {}  # by the kind of drafter and where it ran
