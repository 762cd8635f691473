"""JSONSchemaBench: how many schemas compile, and how their test instances fare, beside llguidance alone."""

import argparse
import collections
import json
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import report
from llguidance import LLMatcher, LLTokenizer

import pdecode

BYTES = LLTokenizer("byte")
Accepts = Callable[[str], bool]


def llguidance_alone(schema: Any) -> Accepts:
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(json.dumps(schema)), log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())

    def accepts(text: str) -> bool:
        copy, given = matcher.deep_copy(), list(text.encode(errors="surrogatepass"))
        return copy.try_consume_tokens(given) == len(given) and copy.is_accepting()

    return accepts


READERS: dict[str, Callable[[Any], Accepts]] = {
    "llguidance": llguidance_alone,
    "pdecode": lambda schema: pdecode.JsonSchema(schema).accepts,
    "pdecode, strict=False": lambda schema: pdecode.JsonSchema(schema, strict=False).accepts,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="maskbench/data of guidance-ai/jsonschemabench")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--skip", type=int, default=0, help="so many of the shuffled files")
    parser.add_argument("--verbose", action="store_true", help="name each refusal and mistake")
    flags = parser.parse_args()
    files = sorted(flags.folder.glob("*.json"))
    random.Random(1).shuffle(files)
    READERS["pdecode"]({})  # for the imports
    seconds, counts = collections.defaultdict(list), collections.Counter()
    for file in files[flags.skip :][: flags.count]:
        case = json.loads(file.read_text())
        for name, read in READERS.items():
            start = time.perf_counter()
            try:
                accepts = read(case["schema"])
            except ValueError as error:
                if flags.verbose:
                    print(name, "refuses", file.name, re.sub(r"\s+", " ", str(error))[:200])
                continue
            finally:
                seconds[name].append(time.perf_counter() - start)
            counts[name, "compiled"] += 1
            if name == "llguidance":
                counts[file] = 1
            for test in case.get("tests", ()):
                wrong = accepts(json.dumps(test["data"], ensure_ascii=False)) != test["valid"]
                counts.update({(name, test["valid"]): 1, (name, test["valid"], "wrong"): wrong})
                counts[name, "shared"] += wrong and test["valid"] and counts[file]
                if wrong and flags.verbose:
                    print(name, "refuses a valid one of" if test["valid"] else "accepts an invalid one of", file.name)
    report.print_table(
        ["", "compile", "invalid accepted", "valid refused", "of them in llguidance's", "median ms", "worst ms"],
        [
            (
                name,
                counts[name, "compiled"],
                *(f"{counts[name, valid, 'wrong']} of {counts[name, valid]}" for valid in (False, True)),
                counts[name, "shared"],
                1e3 * statistics.median(seconds[name]),
                1e3 * max(seconds[name]),
            )
            for name in READERS
        ],
    )


if __name__ == "__main__":
    main()
