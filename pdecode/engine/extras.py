"""Decides when the optional parts are made: the primed tables, and the certified head's sketch.

Both are data, and change no program. So a first call can answer with stand-ins while they are made.
"""

import enum
from collections.abc import Callable
from concurrent import futures
from typing import Any

from pdecode.background import in_background
from pdecode.clock import preparing
from pdecode.progress import quietly, waiting

SHORT_CALL = 32  # new tokens, which are written long before the optional parts could be ready


class When(enum.Enum):
    NOW = enum.auto()
    BESIDE = enum.auto()  # the call, which waits for them only at its end
    LATER = enum.auto()


class Extras:
    def __init__(self) -> None:
        self.when, self.has_stand_ins = When.NOW, False
        self._making: dict[str, futures.Future] = {}

    def get(self, description: str, stored: Callable[[], Any], make: Callable[[], Any]) -> Any:
        """Returns the part that is `stored`, or else the one that it can `make` now. None asks for a stand-in."""
        if description not in self._making and (part := stored()) is not None:
            return part
        if self.when is When.NOW:
            with preparing():
                return make()
        if self.when is When.BESIDE and description not in self._making:
            self._making[description] = in_background(quietly()(make))
        self.has_stand_ins = True
        return None

    def wait(self) -> None:
        """Waits for what is being made. If that fails, the stand-in has served as well."""
        while self._making:
            description, future = self._making.popitem()
            with waiting(description):
                futures.wait([future])
