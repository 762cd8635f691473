"""What a constraint costs or saves: on the demo task, with long field names, beside free rows, and in a stream."""

import argparse
import functools
import json
import random
import statistics
import sys
import time
from typing import Any

import report

import pdecode
from pdecode.bench.methods import Entrant, compare
from pdecode.engine import guided
from pdecode.engine.progress import Progress

sys.path.insert(0, str(report.ROOT / "scripts" / "recipes"))
from people import SCHEMA, held_out_examples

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
    lm: Any, methods: dict[str, Any], schema: Any, prompts: list[Any], answers: list[str]
) -> list[Any]:
    """Prints the table, and returns the first method's results under the schema."""
    cache = pdecode.PromptCache()  # shortens the run; only decoding is compared
    entrants = {
        name + kind: Entrant(
            lm, method=method, constraint=constraint, max_new_tokens=96, close_in_time=True, cache=cache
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
    report.print_table(["", "exact", "with the schema", "tokens per pass", "with the schema", "time per token"], table)
    return entrants[f"{next(iter(methods))}+"].measurement.results


def demo(_: pdecode.LanguageModel, count: int, seed: int) -> None:
    lm = pdecode.load(report.SMALL, dtype="float32", adapter=report.ROOT / "checkpoints" / "demo-adapter")
    methods = {
        "verified": pdecode.SetBlock(8),
        "threshold 0.95": pdecode.SetBlock(8, verify=False, threshold=0.95),
        "in order, gamma 0.3": pdecode.SetBlock(8, 0.3, verify=False, in_order=True),
    }
    rows = held_out_examples(count, seed)
    prompts, answers = ([row[key] for row in rows] for key in ("prompt", "completion"))
    with_and_without(lm, methods, pdecode.JsonSchema(SCHEMA), prompts, answers)


def names(lm: pdecode.LanguageModel, count: int, seed: int) -> None:
    """The model is shown two examples, so that it writes the same fields without the schema."""

    def answer(row: dict[str, str]) -> str:
        return json.dumps({new: json.loads(row["completion"])[old] for old, new in NAMES.items()})

    first, second, *rows = held_out_examples(count + 2, seed)
    shown = [
        {"role": role, "content": text}
        for row in (first, second)
        for role, text in (("user", row["prompt"]), ("assistant", answer(row)))
    ]
    schema = closed({new: SCHEMA["properties"][old] for old, new in NAMES.items()})
    prompts = [[*shown, {"role": "user", "content": row["prompt"]}] for row in rows]
    results = with_and_without(lm, METHODS, schema, prompts, list(map(answer, rows)))
    in_names = sum(len(lm.tokenizer.encode(name)) for name in NAMES.values())
    print(f"Field names are {in_names / statistics.mean(len(result.tokens) for result in results):.0%} of the tokens")


def neighbours(lm: pdecode.LanguageModel, count: int, seed: int) -> None:
    """The time of seven free rows, beside an eighth under a constraint that lasts as long."""
    prompts = [f"Write a long story about this: {row['prompt']}" for row in held_out_examples(8, seed)]
    eighths = {
        "free": None,
        "tables": pdecode.Regex("([a-z]+ and then the )*"),
        "the host": pdecode.Grammar('start: (/[a-z]+/ " and then the ")*'),
    }
    seconds: dict[str, list[float]] = {name: [] for name in eighths}
    for _ in range(4):
        for name, last in eighths.items():
            limits = {
                "max_new_tokens": [64] * 7 + [256 if last else 64],
                "min_new_tokens": [64] * 7 + [256 if last else 64],
            }
            results = pdecode.generate_batch(lm, prompts, constraint=[None] * 7 + [last], batch_size=8, **limits)
            seconds[name].append(statistics.mean(result.stats.decode_seconds for result in results[:7]))
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    report.print_table(
        ["the eighth row", "seconds", "ratio"], [(n, x, x / medians["free"]) for n, x in medians.items()]
    )


def stream(lm: pdecode.LanguageModel, count: int, seed: int) -> None:
    """The host's time in editing trees and in following tokens, with a new schema each time."""
    spent, rng, table = [0.0], random.Random(seed), []

    def timed(function: Any) -> Any:
        @functools.wraps(function)
        def wrapped(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent[0] += time.perf_counter() - start
            return result

        return wrapped

    guided._edit_tree, Progress.update = timed(guided._edit_tree), timed(Progress.update)  # type: ignore[method-assign]
    for fields in (10, 100):
        runs = []
        for _ in range(3):
            schema = closed({f"field_{x}": {"type": "boolean"} for x in rng.sample(range(100, 1000), fields)})
            spent[0], start = 0.0, time.perf_counter()
            *_, last = pdecode.stream(
                lm, "Fill in the JSON.", constraint=schema, max_new_tokens=2000, close_in_time=True
            )
            stats = last.result.stats
            device = stats.prefill_seconds + stats.decode_seconds + stats.compile_seconds
            runs.append((spent[0], time.perf_counter() - start - device, stats.new_tokens))
        table.append((fields, *map(statistics.median, zip(*runs))))
    report.print_table(["fields", "seconds in masks and text", "seconds outside passes", "tokens"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["demo", "names", "neighbours", "stream"])
    parser.add_argument("--count", type=int, default=48, help="examples; the demo task has 200")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    report.print_machine()
    pdecode.enable_compilation_cache()
    lm = pdecode.load(report.SMALL, dtype="float32")
    for part in flags.parts:
        globals()[part](lm, flags.count, flags.seed)


if __name__ == "__main__":
    main()
