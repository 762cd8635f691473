"""A constraint's part in one pass over a block of masks: which of the proposed tokens may be revealed.

llguidance has the last word on the tokens that follow the text without a gap; the hole checker judges the rest.
Decoding always gets on, because a pass that reveals nothing else fills the first hole under llguidance's mask.
"""

import numpy as np

from pdecode.grammar.cursor import set_bit
from pdecode.grammar.guide import Guide
from pdecode.grammar.holes.checker import END, Cell
from pdecode.grammar.thought import Phase


class BlockReview:
    def __init__(self, guide: Guide, tokens: np.ndarray, masked: np.ndarray, room: int) -> None:
        """`tokens` and `masked` [k] are the block before the pass. Only its first `room` slots can reach the output."""
        self._guide, self._room = guide, min(room, len(tokens))
        self.tokens, self.masked = tokens.copy(), masked.copy()
        self.retry: list[int] = []  # slots that should pick again, from the same logits
        self._moved = False
        self._under_mask: int | None = None
        self._forced: dict[int, int] = {}  # the tokens of slots that leave no choice

    def consider(self, picks: np.ndarray, slots: list[int]) -> None:
        """Reveals those of the `slots`, given surest first, whose `picks` [k] fit."""
        self.tokens = np.where(self.masked, picks, self.tokens)
        slots = [slot for slot in slots if slot < self._room and self.masked[slot]]
        kept = self._compatible(slots)
        if not kept and not self._moved and self._under_mask is not None and self._under_mask in slots:
            kept = [self._under_mask]  # valid for certain, so whatever it clashes with further right must go
            self.masked[self._under_mask : self._room] = True
        self.masked[kept] = False

        known = self._gapless()
        with self._guide.cursor.trying(self.tokens[:known].tolist()) as good:
            if good < known and self._guide.cursor.phase is not Phase.ENDED:
                self.masked[good : good + 1 if good in kept else self._room] = True
        self._moved |= not self.masked[kept].all()
        self.retry = [slot for slot in slots if self.masked[slot]]
        if not self._moved and (first := self._gapless()) < self._room and first not in self.retry:
            self.retry.append(first)
        self._add_forced()

    def _add_forced(self) -> None:
        """Each forced slot picks again, under a mask that holds just its token. What stands in its way must go."""
        first = self._gapless()
        with self._guide.cursor.trying(self.tokens[:first].tolist()):
            ended = first == self._room or self._guide.cursor.phase is Phase.ENDED
            forced = dict(zip(range(first, self._room), [] if ended else self._guide.cursor.forced()))
        if wrong := [slot for slot, token in forced.items() if not self.masked[slot] and self.tokens[slot] != token]:
            self.masked[wrong[0] : self._room], self._moved = True, False
        new = [slot for slot in forced if self.masked[slot]]
        self.retry, self._forced = new + [slot for slot in self.retry if slot not in new], forced

    def narrow(self, allowed: np.ndarray) -> None:
        """Bans what was rejected in `allowed` [k, words]. The first hole gets llguidance's exact mask."""
        first = self._gapless()
        for slot in self.retry:
            if slot == first:
                with self._guide.cursor.trying(self.tokens[:first].tolist()):
                    allowed[slot], self._under_mask = self._guide.cursor.mask(), slot
            elif slot in self._forced:
                allowed[slot] = 0
                set_bit(allowed[slot], self._forced[slot], True)
            else:
                set_bit(allowed[slot], int(self.tokens[slot]), False)

    def _gapless(self) -> int:
        return int(np.append(self.masked[: self._room], True).argmax())

    def _compatible(self, slots: list[int]) -> list[int]:
        cursor, tokens = self._guide.cursor, self.tokens[: self._room].tolist()
        if not slots:
            return []
        # The model's picks for the other holes are often a valid filling, and then there is nothing to prove.
        reach = max([*slots, *np.flatnonzero(~self.masked[: self._room])]) + 1
        with cursor.trying(tokens[:reach]) as good:
            if good == reach or cursor.phase is Phase.ENDED:
                return slots
        chart = self._guide.chart()
        if chart is None or cursor.phase is not Phase.ANSWERING:
            return slots

        def cell(slot: int) -> Cell:
            return END if tokens[slot] in cursor.stops else cursor.vocabulary.texts.get(tokens[slot], b"\xff")

        canvas = [None if self.masked[slot] else cell(slot) for slot in range(self._room)]
        return self._guide.parsers.checker.select(chart, canvas, {slot: cell(slot) for slot in slots})
