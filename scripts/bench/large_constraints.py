"""How the time and the memory of banned strings and of a `oneOf` grow at ten times the size."""

import argparse
import random
import tracemalloc
from collections.abc import Callable
from typing import Any

import report

import pdecode
from pdecode.bench.steps import best_seconds
from pdecode.grammar.bans import Bans
from pdecode.tokenizer import frozen

Work = Callable[[], Any]


def bans(lm: pdecode.LanguageModel, count: int, length: int) -> Work:
    """Builds the bans of strings of Chinese characters, and makes the masks for 20 tokens that begin one."""
    rng, tokenizer = random.Random(0), frozen(lm.tokenizer)
    strings = tuple("".join(chr(rng.randrange(0x4E00, 0x9000)) for _ in range(length)) for _ in range(count))
    begun = tokenizer.encode(strings[0])[:20]
    return lambda: Bans(tokenizer, lm.model.config.vocab, strings).allows(begun)


def tagged_objects(count: int) -> Work:
    def branch(number: int) -> dict[str, Any]:
        fields = {"kind": {"const": f"kind_{number}"}, f"field_{number}": {"type": "integer"}}
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    schema = {"oneOf": list(map(branch, range(count)))}
    return lambda: pdecode.JsonSchema(schema)


def titled_constants(count: int) -> Work:
    schema = {"oneOf": [{"const": f"code_{number}", "title": f"Number {number}"} for number in range(count)]}
    return lambda: pdecode.JsonSchema(schema)


def costs(work: Work) -> tuple[float, float]:
    """Returns its milliseconds, and the kilobytes of Python's memory at its peak."""
    seconds = best_seconds(work)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return 1e3 * seconds, peak / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMALL)
    report.print_machine()
    lm = pdecode.load(parser.parse_args().model)
    cases = {
        "256 banned strings of 25 and 250 characters": (bans(lm, 256, 25), bans(lm, 256, 250)),
        "400 and 4,000 banned strings of 25 characters": (bans(lm, 400, 25), bans(lm, 4000, 25)),
        "100 and 1,000 objects tagged by const": (tagged_objects(100), tagged_objects(1000)),
        "150 and 1,500 titled constants": (titled_constants(150), titled_constants(1500)),
    }
    table = []
    for name, pair in cases.items():
        (time, memory), (more_time, more_memory) = map(costs, pair)
        table.append((name, time, more_time, more_time / time, memory, more_memory, more_memory / memory))
    report.print_table(["", "ms", "ms, larger", "ratio", "kB", "kB, larger", "ratio"], table)


if __name__ == "__main__":
    main()
