"""What the scheduler is given, and what it hands to the runner."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import NamedTuple

from pdecode.models.cache.layout import CacheLayout

AHEAD = 64  # tokens that a row may decode before it comes back for pages
KEPT_STATES = 3  # of a text, in a `PromptCache`


class Limits(NamedTuple):
    cache_layout: CacheLayout
    pages: tuple[int, ...]  # of each pool, on each shard
    rows: int
    shards: int  # a row can use only its own shard's pages
    chunk: int  # the tokens of prompts that a shard prefills at once
    pieces: int  # the most prompts among them
    run: int  # each takes a multiple of this
    reach: int  # the most tokens that a pass commits
    causal: bool = True  # otherwise no prompt is prefilled, and no page is shared

    @property
    def ahead(self) -> int:
        """The tokens past its cache for which a sequence cannot do without pages."""
        return max(self.chunk, 2 * self.reach)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    end: int  # the length at which it must stop
    row: int = -1
    decoding: bool = False
    cached: int = 0
    pages: list[list[int]] = field(default_factory=list)  # for each pool
    reused: int | None = None  # the tokens of its prompt that were never computed for it
    behind: int = 0  # the last cached tokens, which a draft's pools lack
    forks: list[int] = field(default_factory=list)  # the lengths at which other texts leave its prompt
    targets: list[int] = field(default_factory=list)  # tokens whose log-probabilities are still wanted
    scoring: int = 0  # the position that predicts the first of them

    @property
    def reusable(self) -> list[int]:
        """The tokens that it may find in the cache. It must compute the others itself."""
        return self.tokens[: self.scoring if self.targets else -1]

    @property
    def stored(self) -> list[int]:
        """The text that every pool holds."""
        return self.tokens[: self.cached - self.behind]


class Copy(NamedTuple):
    pool: int
    source: int
    target: int


class PrefillChunk(NamedTuple):
    """A sequence's part in a chunk."""

    sequence: Sequence
    size: int
    last: bool  # whether decoding can start after it
    copies: Items[Copy] = ()  # to make first


Chunks = list[list[PrefillChunk]]  # for each shard
