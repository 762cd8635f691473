"""What a constraint costs or saves, and how real schemas fare."""

import collections
import functools
import json
import random
import re
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any
from unittest import mock

from harness import Bench, benchmark, print_table
from llguidance import LLMatcher, LLTokenizer
from people import SCHEMA, held_out_examples

import pdecode
from pdecode.bench.methods import Entrant, compare
from pdecode.bench.steps import best_seconds
from pdecode.engine.masks.host import HostMasks
from pdecode.engine.request_state import RequestState
from pdecode.grammar.bans import Bans
from pdecode.tokenizer import frozen

Work = Callable[[], Any]
NAMES = {
    "name": "name_of_person",
    "age": "age_in_years",
    "city": "city_where_the_person_lives",
    "company": "company_of_the_person",
}
METHODS = {"autoregressive": pdecode.Autoregressive(), "the automatic choice": None}


def closed(properties: dict[str, Any]) -> pdecode.JsonSchema:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return pdecode.JsonSchema(schema)


def with_and_without(
    bench: Bench, lm: Any, methods: dict[str, Any], schema: Any, prompts: list[Any], answers: list[str]
) -> list[Any]:
    """Prints the table, and returns the first method's results under the schema."""
    cache = pdecode.PromptCache()  # shortens the run; only decoding is compared
    entrants = {
        name + kind: Entrant(
            lm,
            method=method,
            constraint=constraint,
            max_new_tokens=bench.size(96, 160),
            close_in_time=True,
            cache=cache,
        )
        for name, method in methods.items()
        for kind, constraint in (("", None), ("+", schema))
    }
    figures, table = compare(entrants, prompts), []
    for name in methods:
        free, held = figures[name], figures[f"{name}+"]
        results = (entrants[name + kind].measurement.results for kind in ("", "+"))
        right = [f"{statistics.mean(x.text == y for x, y in zip(own, answers)):.1%}" for own in results]
        time_ratio = free["tokens_per_second"] / held["tokens_per_second"]
        table.append((name, *right, free["tokens_per_pass"], held["tokens_per_pass"], time_ratio))
    print_table(["", "exact", "with the schema", "tokens per pass", "with the schema", "time per token"], table)
    return entrants[f"{next(iter(methods))}+"].measurement.results


@benchmark
def constrained_blocks(bench: Bench, count: int = 200) -> None:
    """What a schema costs set blocks, on the demo task."""
    lm = bench.adapted("demo-adapter")
    methods = {
        "verified": pdecode.SetBlock(8),
        "unverified": pdecode.SetBlock(verify=False),
    }
    rows = held_out_examples(bench.size(count, 2), 1)
    prompts, answers = ([row[key] for row in rows] for key in ("prompt", "completion"))
    with_and_without(bench, lm, bench.some(methods), pdecode.JsonSchema(SCHEMA), prompts, answers)


@benchmark
def long_names(bench: Bench, count: int = 48) -> None:
    """What a schema saves where field names are half the text.

    The model is shown two examples, so that it writes the same fields without the schema.
    """
    lm = bench.load()

    def answer(row: dict[str, str]) -> str:
        return json.dumps({new: json.loads(row["completion"])[old] for old, new in NAMES.items()})

    first, second, *rows = held_out_examples(bench.size(count, 1) + 2, 1)
    shown = [
        {"role": role, "content": text}
        for row in (first, second)
        for role, text in (("user", row["prompt"]), ("assistant", answer(row)))
    ]
    schema = closed({new: SCHEMA["properties"][old] for old, new in NAMES.items()})
    prompts = [[*shown, {"role": "user", "content": row["prompt"]}] for row in rows]
    results = with_and_without(bench, lm, bench.some(METHODS), schema, prompts, list(map(answer, rows)))
    in_names = sum(len(lm.tokenizer.encode(name)) for name in NAMES.values())
    print(f"Field names are {in_names / statistics.mean(len(result.tokens) for result in results):.0%} of the tokens")


@benchmark
def neighbours(bench: Bench, rounds: int = 9, engine: bool = False) -> None:
    """The time of seven free rows, beside an eighth under a constraint that lasts as long: in a batch, or an engine."""
    lm, short, long = bench.load(), bench.size(64, 4), bench.size(256, 8)
    prompts = [f"Write a long story about this: {row['prompt']}" for row in held_out_examples(8, 1)]
    eighths = {
        "free": None,
        "tables": pdecode.Regex("([a-z]+ and then the )*"),
        "the host": pdecode.Grammar('start: (/[a-z]+/ " and then the ")*'),
    }
    seconds: dict[str, list[float]] = {name: [] for name in eighths}
    with pdecode.Engine(lm, 8) as served:
        for _ in range(bench.size(rounds, 1) + 1):
            for name, last in eighths.items():
                limits = [short] * 7 + [long if last else short]
                options: Any = {"constraint": [None] * 7 + [last], "max_new_tokens": limits, "min_new_tokens": limits}
                if engine:
                    results = [request.result() for request in served.submit_many(prompts, **options)]
                else:
                    results = pdecode.generate_batch(lm, prompts, batch_size=8, **options)
                seconds[name].append(statistics.mean(result.stats.decode_seconds for result in results[:7]))
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print_table(["the eighth row", "seconds", "ratio"], [(n, x, x / medians["free"]) for n, x in medians.items()])


@benchmark
def constrained_stream(bench: Bench) -> None:
    """The host's time in editing trees and in following tokens, with a new schema each time."""
    lm, spent, rng, table = bench.load(), [0.0], random.Random(1), []

    def timed(function: Any) -> Any:
        @functools.wraps(function)
        def wrapped(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent[0] += time.perf_counter() - start
            return result

        return wrapped

    for fields in bench.size((10, 100), (2,)):
        runs = []
        for _ in range(3):
            schema = closed({f"field_{x}": {"type": "boolean"} for x in rng.sample(range(100, 1000), fields)})
            spent[0], start = 0.0, time.perf_counter()
            with (
                mock.patch.object(HostMasks, "_constrain_tree", timed(HostMasks._constrain_tree)),
                mock.patch.object(RequestState, "update", timed(RequestState.update)),
            ):
                options = {"constraint": schema, "max_new_tokens": bench.size(2000, 96), "close_in_time": True}
                *_, last = pdecode.stream(lm, "Fill in the JSON.", **options)
            stats = last.result.stats
            device = stats.prefill_seconds + stats.decode_seconds + stats.compile_seconds
            runs.append((spent[0], time.perf_counter() - start - device, stats.new_tokens))
        table.append((fields, *map(statistics.median, zip(*runs))))
    print_table(["fields", "seconds in masks and text", "seconds outside passes", "tokens"], table)


def bans(lm: pdecode.LanguageModel, count: int, length: int) -> Work:
    """Builds the bans of strings of Chinese characters, and makes the masks for 20 tokens that begin one."""
    rng, tokenizer = random.Random(0), frozen(lm.tokenizer)
    strings = tuple("".join(chr(rng.randrange(0x4E00, 0x9000)) for _ in range(length)) for _ in range(count))
    begun = tokenizer.encode(strings[0])[:20]
    return lambda: Bans(tokenizer, lm.model.config.vocab_size, strings).allows(begun)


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


@benchmark
def large_constraints(bench: Bench) -> None:
    """How the time and the memory of banned strings and of a `oneOf` grow at ten times the size."""
    lm = bench.load()
    cases = {
        "256 banned strings of 25 and 250 characters": (bans(lm, 256, 25), bans(lm, 256, 250)),
        "400 and 4,000 banned strings of 25 characters": (bans(lm, 400, 25), bans(lm, 4000, 25)),
        "100 and 1,000 objects tagged by const": (tagged_objects(100), tagged_objects(1000)),
        "150 and 1,500 titled constants": (titled_constants(150), titled_constants(1500)),
    }
    table = []
    for name, pair in bench.some(cases, 3).items():
        (took, memory), (more_time, more_memory) = map(costs, pair)
        table.append((name, took, more_time, more_time / took, memory, more_memory, more_memory / memory))
    print_table(["", "ms", "ms, larger", "ratio", "kB", "kB, larger", "ratio"], table)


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


@benchmark
def schemas(bench: Bench, count: int = 1000, skip: int = 0, verbose: bool = False) -> None:
    """How many real schemas compile, and how their test instances fare, beside llguidance alone."""
    files = sorted(bench.given("maskbench/data of guidance-ai/jsonschemabench").glob("*.json"))
    random.Random(1).shuffle(files)
    READERS["pdecode"]({})  # for the imports
    seconds, counts = collections.defaultdict(list), collections.Counter()
    for file in files[skip:][:count]:
        case = json.loads(file.read_text())
        for name, read in READERS.items():
            start = time.perf_counter()
            try:
                accepts = read(case["schema"])
            except ValueError as error:
                if verbose:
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
                if wrong and verbose:
                    print(name, "refuses a valid one of" if test["valid"] else "accepts an invalid one of", file.name)
    print_table(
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
