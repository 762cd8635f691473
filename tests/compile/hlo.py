"""Counts in the text of a compiled program."""

import copy
import math
import re
from typing import NamedTuple

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency", "opt-barrier"}
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")


class Instruction(NamedTuple):
    name: str
    result: str
    operation: str
    rest: str

    @property
    def arrays(self):
        """The type and the number of elements of each result."""
        found = re.findall(r"(\w+)\[([\d,]*)\]", self.result)
        return [(kind, math.prod(int(size) for size in sizes.split(",") if size)) for kind, sizes in found]

    @property
    def operands(self):
        return re.findall(r"%[\w.-]+", self.rest.partition(")")[0])

    def called(self, *roles):
        lists = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{.*?\}}|%[\w.-]+)", self.rest)
        return re.findall(r"%[\w.-]+", " ".join(lists))


class Program:
    def __init__(self, text):
        self.computations, self.unknown_trips = {}, math.inf
        for name, body in re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M):
            self.computations[name] = [Instruction(*m.groups()) for m in map(_INSTRUCTION.match, body.split("\n")) if m]
        self.instructions = [instruction for body in self.computations.values() for instruction in body]
        self.results = {x.name: x.arrays for x in self.instructions}

    def loops(self, name):
        """The loops whose traced names end so."""
        return [x for x in self.instructions if x.operation == "while" and f'{name}/while"' in x.rest]

    def loop(self, name):
        [found] = self.loops(name)
        return found

    def trip(self, loop, branch=max):
        """The launches of one trip round a loop. `branch` is min or max, and chooses at each conditional."""
        return sum(self.launches(x, branch) for name in loop.called("body") for x in self.computations[name])

    def launches(self, instruction, branch):
        def of(name):
            return sum(self.launches(x, branch) for x in self.computations[name])

        if instruction.operation == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)', instruction.rest)
            return (int(trips[1]) if trips else self.unknown_trips) * self.trip(instruction, branch)
        if instruction.operation == "conditional":
            return branch(map(of, instruction.called("branch_computations", "true_computation", "false_computation")))
        if instruction.operation == "call":
            return of(*instruction.called("to_apply"))
        return instruction.operation not in FREE and not instruction.operation.endswith("-done")

    def launched(self, instruction):
        """Yields the launches in order, for one trip round each loop and the cheapest branch of each conditional."""
        roles = "body", "to_apply", "branch_computations", "true_computation", "false_computation"
        if instruction.operation in ("while", "conditional", "call"):
            bodies = [self.computations[name] for name in instruction.called(*roles)]
            for inner in min(bodies, key=lambda body: sum(self.launches(x, min) for x in body)):
                yield from self.launched(inner)
        elif self.launches(instruction, min):
            yield instruction

    def readers(self, launches, shape):
        """Those of the launches that take an array of this many elements and type, such as ("f32", 100)."""
        return [x for x in launches if any(shape in self.results.get(name, ()) for name in x.operands)]

    def assuming(self, trips):
        """The same program, if each loop of unknown length goes round so often."""
        program = copy.copy(self)
        program.unknown_trips = trips
        return program

    def largest_exchange(self, kinds=COLLECTIVES):
        """In elements, of any one array that a collective gives."""
        return max((n for x in self.instructions if x.operation.startswith(kinds) for _, n in x.arrays), default=0)

    def exchanges_with_axis(self, *sizes):
        axis = rf"[\[,](?:{'|'.join(map(str, sizes))})[\],]"
        return [x for x in self.instructions if x.operation.startswith(COLLECTIVES) and re.search(axis, x.result)]

    def copies(self, kind, elements):
        """The operations, fused or not, that move a whole array of this type and size."""
        moves = ("copy", "copy-start", "transpose", "concatenate", "pad", "convert")
        found = [x for x in self.instructions if x.operation in moves and (kind, elements) in x.arrays]
        return [x for x in found if not x.rest.startswith("%broadcast")]  # which only fills a new array
