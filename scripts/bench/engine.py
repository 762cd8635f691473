"""The engine's throughput in this checkout, and in another commit by turns, each in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
from subprocess import PIPE
from typing import Any

import engine_cases
import numpy as np
from harness import ROOT, Bench, benchmark, print_table

TIMED: dict[str, Any] = {name: [()] for name in ("everything", "samples", "instructions", "tasks", "limits")}
TIMED |= {name: [(part,) for part in range(parts)] for name, parts in (("single", 12), ("prefill", 5), ("plain", 4))}


def ask(worker: Any, *message: Any) -> Any:
    print(json.dumps(message), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(workers: list[Any], name: str, rounds: int) -> tuple[Any, ...]:
    """Returns a row of the table. The ratio is that of the first worker's rate to the last one's."""
    rates = []
    for turn in range(rounds):
        order = 1 if turn % 2 else -1
        parts = list(zip(*([ask(worker, name, part) for worker in workers[::order]][::order] for part in TIMED[name])))
        outputs = [[tokens for result, _ in own for tokens in result] for own in parts]
        rates.append([sum(map(len, texts)) / sum(seconds for _, seconds in own) for texts, own in zip(outputs, parts)])
    ratios = [own[0] / own[-1] for own in rates]
    ratio = f"{np.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    same = f"{sum(a == b for a, b in zip(outputs[0], outputs[-1]))} of {len(outputs[0])}"
    row = getattr(engine_cases.Cases, name).__doc__, *(round(rate) for rate in np.median(rates, 0))
    return (*row, ratio, same) if workers[1:] else row


@benchmark
def engine(bench: Bench, commit: str = "", cases: str = ",".join([*TIMED, "cache_bytes"]), rounds: int = 3) -> None:
    """Shared prompts, uneven limits and single requests; with --commit, against that commit.

    --data needs eight prompts of 500 tokens, and 48 of at most 40.
    """
    sources, names = [ROOT, *[bench.scratch] * bool(commit)], bench.some(cases.split(","))
    if commit:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", bench.scratch], input=archive, check=True)
    with contextlib.ExitStack() as stack:
        command, workers = [sys.executable, engine_cases.__file__], []
        for source in sources:
            environment = os.environ | {"PYTHONPATH": str(source)}
            workers.append(
                stack.enter_context(subprocess.Popen(command, env=environment, text=True, stdin=PIPE, stdout=PIPE))
            )
            print(json.dumps([bench.name(), bench.prompts()]), file=workers[-1].stdin, flush=True)
            if workers[1:] or commit:  # Neither may still be loading while the other is timed.
                ask(workers[-1], "single", (0,))
        rows = (compare(workers, name, bench.size(rounds, 1)) for name in names if name in TIMED)
        print_table(["New tokens/s", "Now", *[commit, "Ratio", "Same tokens"] * bool(commit)], rows)
        if "cache_bytes" in names:
            print("The cache in MB:", *(round(ask(worker, "cache_bytes", ())[0] / 1e6) for worker in workers))
