"""Finds a short ending that llguidance accepts.

The grammar's cheapest ending usually is one. Where it breaks a rule that only llguidance knows, such as that of its
lexer, the search follows it as far as it is right, takes the most promising other byte, and asks the grammar again.
"""

from collections import Counter

from pdecode.grammar.automata import BYTE_ORDER
from pdecode.grammar.cfg import Cfg
from pdecode.grammar.cursor import Cursor
from pdecode.grammar.holes import earley
from pdecode.grammar.holes.earley import Chart
from pdecode.grammar.vocabulary import Speller

_MAX_DETOURS = 400


def find_ending(cfg: Cfg, chart: Chart, cursor: Cursor, speller: Speller, room: int) -> list[int] | None:
    """Returns the tokens of an ending for the text at the cursor, whose chart is given, if one is found
    within `room`.
    """
    start, by_byte = len(cursor.tokens), cursor.vocabulary.byte_tokens

    def review(ending: bytes) -> tuple[int, bool]:
        """How many of the bytes are allowed, and whether the text is then whole."""
        with cursor.trying([by_byte[byte] for byte in ending]) as count:
            return count, count == len(ending) and cursor.accepting

    text, used = b"", Counter[int]()
    try:
        for _ in range(_MAX_DETOURS):
            ending = earley.cheapest_ending(cfg, chart)
            if speller.count(text + ending) > room:
                return None
            right, whole = review(ending)
            if whole:
                return speller.spell(text + ending)
            chart = earley.advance(cfg, chart, ending[:right]) or chart
            for byte in ending[:right]:
                cursor.push(by_byte[byte])

            options = []
            for rank, byte in enumerate(BYTE_ORDER):
                if cursor.allows_text(by_byte[byte]) and (after := earley.advance(cfg, chart, bytes([byte]))):
                    rest = bytes([byte]) + earley.cheapest_ending(cfg, after)
                    count, whole = review(rest)
                    cost = not whole, len(rest) - count, len(rest), byte in b" \t\r\n", used[byte], rank
                    options.append((cost, byte, after))
                    if whole and len(rest) <= len(ending) - right + 1:
                        break  # little is left to gain from the other bytes
            if not options:
                return None
            _, byte, chart = min(options, key=lambda option: option[0])
            cursor.push(by_byte[byte])
            text += ending[:right] + bytes([byte])
            used[byte] += 1
        return None
    finally:
        cursor.back_to(start)
