"""What the scheduler is given, and the plan of a step that it hands to the runner."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import NamedTuple

from pdecode.models.cache.layout import CacheLayout

AHEAD = 64  # A row decodes about so many tokens in one step at most.
KEPT_STATES = 3  # of a text, in a `PromptCache`


class Limits(NamedTuple):
    """What a step may hold.

    Attributes:
        pages: The number in each pool, on each shard.
        shards: A row can use only its own shard's pages.
        budgets: The tokens of prompts for which a shard's step is compiled, in rising order.
        pieces: The most prompts among those tokens.
        run: Each of them takes a multiple of this.
        reach: The most tokens that a pass commits.
        beside_decoding: The most tokens of prompts in a step in which most rows decode. With 0, prompts go alone.
        causal: Without it no prompt is prefilled, and no page is shared.
        autoregressive: Whether the end of a prefill gives the first token.
    """

    cache_layout: CacheLayout
    pages: tuple[int, ...]
    rows: int
    shards: int
    budgets: tuple[int, ...]
    pieces: int
    run: int
    reach: int
    beside_decoding: int = 0
    causal: bool = True
    autoregressive: bool = True

    @property
    def ahead(self) -> int:
        """The tokens past its cache for which a sequence cannot do without pages."""
        return max(self.budgets[-1], 2 * self.reach)


@dataclass(eq=False)
class Sequence:
    """A text in the scheduler's care. While it decodes, the device may be a step ahead of what is written here.

    Attributes:
        tokens: The prompt, and then the output so far.
        end: The length at which it must stop.
        priority: The lower goes first.
        salt: Stands for its first token in the prefix cache, so that it shares pages only with texts of the same salt.
        private: Whether tables that all rows share must learn nothing from it.
        slot: Its adapter's, counted from 1, or 0 for none.
        pages: Its page table in each pool.
        room: The length up to which it has pages.
        reused: The tokens of its prompt that were never computed for it.
        behind: The last cached tokens, which a draft's pools lack.
        forks: The lengths at which other texts leave its prompt.
        targets: The tokens whose log-probabilities are still wanted.
        scoring: The position that predicts the first of them.
        tenure: Counts the times that it has left a row. Outputs from an earlier tenure are dropped.
        in_flight: The outputs of decoding that have been dispatched for it and not yet collected.
    """

    tokens: list[int]
    prompt_length: int
    end: int
    priority: int = 0
    salt: int | None = None
    private: bool = False
    slot: int = 0
    row: int = -1
    prefilling: bool = False
    decoding: bool = False
    cached: int = 0
    pages: list[list[int]] = field(default_factory=list)
    room: int = 0
    reused: int | None = None
    behind: int = 0
    forks: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    scoring: int = 0
    tenure: int = 0
    in_flight: int = 0

    def key(self, length: int | None = None) -> list[int]:
        """Returns a beginning of its text, as the prefix cache knows it."""
        tokens = self.tokens[:length]
        if tokens and self.salt is not None:
            tokens[0] = self.salt
        return tokens

    @property
    def reusable(self) -> list[int]:
        """The part of its key that it may find in the cache. It must compute the other tokens itself."""
        return self.key(self.scoring if self.targets else -1)

    @property
    def stored(self) -> list[int]:
        """The part of its key that every pool holds."""
        return self.key(self.cached - self.behind)

    @property
    def state_is_known(self) -> bool:
        """Whether its recurrent states have read just the `stored` text, and will read no more."""
        return not self.behind and not (self.decoding and self.in_flight)


class Copy(NamedTuple):
    pool: int
    source: int
    target: int


class PrefillChunk(NamedTuple):
    """A sequence's part in a step's prefill."""

    sequence: Sequence
    size: int
    last: bool  # whether its text is cached after it
    first_scored: int = 0  # the place in the chunk that predicts the first of the `targets`
    targets: Items[int] = ()


@dataclass
class Plan:
    """What one step does, in the order of these fields. Each list of lists has one for each shard.

    Attributes:
        admitted: The sequences that have just got a row, each with the tokens that it found cached.
        new_pages: The changes to the page tables: the page for each pool, row and column.
        copies: The pages to copy before the pass.
        chunks: The prompts to prefill.
        budget: The one of the `Limits.budgets` that holds them, or 0 for none.
        pauses: The sequences that decode, each with the length from which it has no room for a pass.
        snapshots: The pages to copy after the pass.
        preemptions: How many sequences had to make room for it.
    """

    admitted: dict[Sequence, int] = field(default_factory=dict)
    new_pages: dict[tuple[int, int, int], int] = field(default_factory=dict)
    copies: list[list[Copy]] = field(default_factory=list)
    chunks: list[list[PrefillChunk]] = field(default_factory=list)
    budget: int = 0
    pauses: dict[Sequence, int] = field(default_factory=dict)
    snapshots: list[list[Copy]] = field(default_factory=list)
    preemptions: int = 0

    @staticmethod
    def empty(shards: int) -> "Plan":
        return Plan(copies=[[] for _ in range(shards)], chunks=[[] for _ in range(shards)])

    @property
    def prefills(self) -> list[PrefillChunk]:
        return [chunk for own in self.chunks for chunk in own]
