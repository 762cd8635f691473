"""A model's tokenizer, as a static part of its pytree. That is how `decode` can take a constraint inside `jax.jit`."""

import functools
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, repr=False)
class Spelling:
    """Two differ only if both have a tokenizer and the vocabularies differ. So models keep one pytree structure."""

    tokenizer: Any = field(default=None, compare=False)  # No program depends on it.

    @functools.cached_property
    def _digest(self) -> int:
        return hash(frozenset(self.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).items()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spelling):
            return False
        if self.tokenizer is None or other.tokenizer is None or self.tokenizer is other.tokenizer:
            return True
        return self._digest == other._digest

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Spelling, (self.tokenizer,)

    def __repr__(self) -> str:
        return "Spelling(...)"
