"""A client's request as the core knows it, and the sequences that it gives the scheduler."""

import hashlib
import secrets
from dataclasses import dataclass, field

from pdecode.engine.adapters import Adapter
from pdecode.engine.plans import Sequence
from pdecode.text.query import Query
from pdecode.text.results import Listener

_SALT_KEY = secrets.token_bytes(16)  # so that nobody can search for a salt that collides with another


@dataclass(eq=False)
class Ticket:
    """A client's request. It is told pieces, and then a result or an error."""

    notify: Listener
    streams: bool = False  # whether each piece is wanted as soon as it exists
    priority: int = 0
    cache_salt: str | None = None
    adapter: Adapter | None = None
    sequences: list[Sequence] = field(default_factory=list)

    def add_sequence(self, query: Query) -> Sequence:
        """Returns a sequence that shares cached prefixes only with those of the same salt and the same adapter."""
        tokens = query.tokens[: None if query.limit else -1]  # a last token that is only scored needs no prefill
        sequence = Sequence(tokens, len(tokens), len(tokens) + query.limit, self.priority)
        sequence.private = self.cache_salt is not None
        if sequence.private or self.adapter:
            sequence.salt = _salted(tokens[0], self.cache_salt, self.adapter.key if self.adapter else None)
        if query.scored_from is not None:
            sequence.targets, sequence.scoring = query.tokens[query.scored_from :], query.scored_from - 1
        self.sequences.append(sequence)
        return sequence


def _salted(token: int, *salts: str | None) -> int:
    """Returns a number that is no token, and that differs for each token and each salt."""
    digest = hashlib.blake2b(repr((token, salts)).encode(), digest_size=8, key=_SALT_KEY).digest()
    return int.from_bytes(digest) >> 2 | 1 << 62
