"""The decimals that lie within bounds and are multiples of a step, as a graph."""

import functools
from decimal import Decimal
from typing import NamedTuple

from pdecode.errors import ConstraintError
from pdecode.grammar.patterns import ENTRY, EXIT, Graph, Pattern, literal
from pdecode.grammar.schemas.logic import BOUNDS

_MOST_STATES = 2_000


class _Read(NamedTuple):
    """What matters of the characters so far."""

    negative: bool
    whole: int  # digits before the point, up to more than any bound has
    fraction: int | None  # likewise, after it
    orders: tuple[int, ...]  # -1, 0 or 1: its digits against those of 0, and of each bound
    rests: tuple[int, ...]  # of its digits, by those of each step


def spelled(number: float) -> str:
    text = format(Decimal(repr(number)), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


@functools.lru_cache(maxsize=256)
def numbers(integer: bool, bounds: tuple[tuple[str, float], ...], steps: tuple[float, ...]) -> Pattern:
    marks = [spelled(abs(x)).partition(".")[::2] for x in (0, *(bound for _, bound in bounds))]
    units = [(int(a + b), len(b)) for a, _, b in (spelled(step).partition(".") for step in steps)]
    most_whole = max(len(whole) for whole, _ in marks) + 1
    most_fraction = max([*(len(fraction) for _, fraction in marks), *(places for _, places in units)]) + 1

    def aligned(read: _Read) -> tuple[int, ...]:
        """The orders once the whole part has ended."""
        if read.fraction is not None:
            return read.orders
        return tuple(_order(read.whole, len(whole)) or order for (whole, _), order in zip(marks, read.orders))

    def after(read: _Read, char: str) -> _Read | None:
        if char == "-":
            return None if read.negative or read.whole else read._replace(negative=True)
        if char == ".":
            closed = integer or not read.whole or read.fraction is not None
            return None if closed else read._replace(whole=1, fraction=0, orders=aligned(read))
        at, rests = read.whole if read.fraction is None else read.fraction, []
        if read.fraction is None and read.whole and not read.orders[0]:  # after a leading zero
            return None
        for (unit, places), rest in zip(units, read.rests):
            beyond = read.fraction is not None and read.fraction >= places
            if beyond and char != "0":
                return None
            rests.append(rest if beyond else (10 * rest + int(char)) % unit)
        digits = (mark[read.fraction is not None][at : at + 1] or "0" for mark in marks)
        orders = tuple(order or _order(char, digit) for order, digit in zip(read.orders, digits))
        if read.fraction is None:
            return _Read(read.negative, min(at + 1, most_whole), None, orders, tuple(rests))
        return _Read(read.negative, 1, min(at + 1, most_fraction), orders, tuple(rests))

    def accepts(read: _Read) -> bool:
        if not read.whole or read.fraction == 0:
            return False
        places = read.fraction or 0
        size, *orders = (order or -(len(mark[1]) > places) for mark, order in zip(marks, aligned(read)))
        sign = -size if read.negative else size
        against = (_order(sign, _order(bound, 0)) or sign * order for (_, bound), order in zip(bounds, orders))
        within = all(BOUNDS[keyword](order, 0) for (keyword, _), order in zip(bounds, against))
        return within and not any(x * 10 ** max(n - places, 0) % unit for (unit, n), x in zip(units, read.rests))

    reads = [_Read(False, 0, None, (0,) * len(marks), (0,) * len(units))]
    nodes, edges = {reads[0]: 2}, [(ENTRY, literal(""), 2)]
    for read in reads:
        if len(reads) > _MOST_STATES:
            raise ConstraintError(f"A range of numbers is too large: it needs more than {_MOST_STATES:,} states.")
        edges += [(nodes[read], literal(""), EXIT)] * accepts(read)
        for char in "0123456789.-":
            if (moved := after(read, char)) is not None:
                reads += [moved] * (moved not in nodes)
                edges.append((nodes[read], literal(char), nodes.setdefault(moved, len(nodes) + 2)))
    return Graph(tuple(edges))


def _order(one: object, other: object) -> int:
    return (one > other) - (one < other)  # type: ignore[operator]
