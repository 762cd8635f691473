"""Finds which branches of a `oneOf` could hold the same value, without comparing every pair.

Most branches differ in a tag: their own constant, the constant of a property, or a key that the others forbid. An index
of those tags leaves each branch few rivals, and only those need a proof.
"""

import functools
from collections import defaultdict
from typing import Any

from pdecode.grammar.schemas import logic
from pdecode.grammar.schemas.logic import Case, Logic, Schema, all_of

_MANY = 16  # branches, past which an optional tag is always written
_VALUE, _KEYS = 0, 1  # the places of tags that are not a property's, whose place is its name

Tag = tuple[int | str, frozenset[Any]]  # a place, and the only things that may stand there


def with_rivals(proofs: Logic, context: list[Schema], branches: list[Schema]) -> list[tuple[Schema, list[Schema]]]:
    """Returns each branch with the other branches that one of its values might satisfy too."""
    shared, cases = proofs.certain(context), [proofs.certain([branch]) for branch in branches]
    index = _Index([_allowed(proofs, case) for case in cases])
    optional = index.common_property() if len(branches) > _MANY else None
    found = []
    for at, (branch, case) in enumerate(zip(branches, cases)):
        if optional is not None and optional in index.allowed[at] and not _has(shared + case, optional):
            # An object without its tag would have to be told from every other branch. Leaving such objects out
            # narrows the schema, so what is written is still valid.
            tagged = {"type": "object", "required": [optional]}
            branch, case = all_of([branch, tagged]), [*case, tagged]
        rivals = index.compatible(_certain(shared + case, index.allowed[at]))
        found.append((branch, [branches[rival] for rival in rivals if rival != at]))
    return found


def _allowed(proofs: Logic, case: Case) -> dict[int | str, frozenset[Any]]:
    """Returns the places at which a branch allows only a few things, and those things."""
    allowed: dict[int | str, Any] = {_VALUE: logic.listed_keys(case)}
    for schema in case:
        for name, part in schema.get("properties", {}).items():
            allowed[name] = allowed.get(name) or logic.listed_keys(proofs.certain([part]))
        if schema.get("additionalProperties") is False and not schema.get("patternProperties"):
            allowed[_KEYS] = frozenset(schema.get("properties", ()))
    return {place: things for place, things in allowed.items() if things is not None}


def _has(case: Case, name: str) -> bool:
    return logic.types_of(case) == {"object"} and name in logic.required(case)


def _certain(case: Case, allowed: dict[int | str, frozenset[Any]]) -> list[Tag]:
    """Returns the tags that every value of a branch carries."""
    tags: list[Tag] = [(_VALUE, allowed[_VALUE])] if _VALUE in allowed else []
    for name in logic.required(case) if logic.types_of(case) == {"object"} else ():
        tags.append((_KEYS, frozenset([name])))
        if name in allowed:
            tags.append((name, allowed[name]))
    return tags


class _Index:
    def __init__(self, allowed: list[dict[int | str, frozenset[Any]]]) -> None:
        self.allowed = allowed
        self._allowing = defaultdict[int | str, defaultdict[Any, list[int]]](lambda: defaultdict(list))
        self._restricting = defaultdict[int | str, int](int)  # how many branches restrict each place
        for branch, places in enumerate(allowed):
            for place, things in places.items():
                self._restricting[place] += 1
                for thing in things:
                    self._allowing[place][thing].append(branch)
        self._free_at = functools.cache(lambda place: [at for at, own in enumerate(allowed) if place not in own])

    def common_property(self) -> str | None:
        """Returns the property whose constants tell the most branches apart, if most of them have one."""
        names = (name for name, count in self._restricting.items() if 2 * count > len(self.allowed))
        names = (name for name in names if 2 * len(self._allowing[name]) > len(self.allowed))
        return max((name for name in names if isinstance(name, str)), key=self._restricting.__getitem__, default=None)

    def compatible(self, tags: list[Tag]) -> list[int]:
        """Returns the branches that none of these tags rules out, in order. The rarest tag proposes them."""
        if not tags:
            return list(range(len(self.allowed)))
        place, things = min(tags, key=self._count)
        proposed = {*self._free_at(place), *(at for thing in things for at in self._allowing[place].get(thing, ()))}
        return sorted(at for at in proposed if all(self.allowed[at].get(place, own) & own for place, own in tags))

    def _count(self, tag: Tag) -> int:
        place, things = tag
        free = len(self.allowed) - self._restricting.get(place, 0)
        return free + sum(len(self._allowing[place].get(thing, ())) for thing in things)
