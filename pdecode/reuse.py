"""What one call can hand to the next: cached prompts, and what a drafter has learned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pdecode.checks import check_integer
from pdecode.errors import SettingError
from pdecode.loading.language_model import LanguageModel, Lineage
from pdecode.models.cache.layout import common_length


class Kept(NamedTuple):
    tokens: list[int]
    present: list[list[int]]  # the marks of `Scheduler.known_pages`
    pages: tuple[Any, ...]  # each pool's, on the device


class PromptCache:
    """A prefix cache that outlives the call, so that a later prompt prefills only what follows its longest match.

    It holds copies of the pages of the last few texts, so an interrupted call leaves it intact, and calls that run at
    the same time may share it. It empties itself when it meets new weights from `with_weights`. In an engine, a sliding
    window's early pages may be gone before they are copied, so such a copy serves only prompts that continue its text.
    For recurrent layers it keeps each text's last three snapshots.

    Args:
        entries: The number of texts that it keeps.

    Raises:
        SettingError: `entries` is not a positive integer.
    """

    def __init__(self, entries: int = 4) -> None:
        self.entries = check_integer("entries", entries, 1)
        self._lineage: Lineage | None = None
        self._held: tuple[object, list[Kept]] = None, []  # whose they are; the least recently used first

    def bind(self, lm: LanguageModel) -> None:
        if not lm.model.config.causal:
            raise SettingError(
                "cache= needs a causal model: under full attention a prompt's keys depend on the answer."
            )
        if self._lineage not in (None, lm.lineage) and self._held[0] is not lm.weights_key:
            raise SettingError("This PromptCache holds another model's keys. Make a new one for these weights.")
        self._lineage, self._held = lm.lineage, (lm.weights_key, self._kept(lm))

    def _kept(self, lm: LanguageModel) -> list[Kept]:
        owner, kept = self._held
        return kept if owner is lm.weights_key else []

    def find(self, lm: LanguageModel, tokens: Sequence[int], pools: int) -> tuple[Kept | None, int]:
        """Returns the text that shares the longest beginning with `tokens`, and that length.

        One that was read without a draft has too few `pools` for a run with it.
        """
        matches = ((kept, common_length(kept.tokens, tokens)) for kept in self._kept(lm) if len(kept.present) >= pools)
        best, length = max(matches, key=lambda match: match[1], default=(None, 0))
        if best is None or not length:
            return None, 0
        self._held = lm.weights_key, [*(kept for kept in self._kept(lm) if kept is not best), best]
        return Kept(best.tokens, best.present[:pools], best.pages[:pools]), length

    def add(self, lm: LanguageModel, new: Kept) -> None:
        others = [kept for kept in self._kept(lm) if common_length(kept.tokens, new.tokens) < len(kept.tokens)]
        self._held = lm.weights_key, [*others, new][-self.entries :]


class DraftMemory:
    """Carries a drafter's tables from call to call. It changes the number of passes, never the tokens."""

    def __init__(self) -> None:
        self.tables: dict[Any, Any] = {}  # by the kind of drafter and where it ran
