"""The seconds from `import pdecode` to the first tokens, in new processes. The model must be downloaded already."""

import json
import os
import statistics
import subprocess
import sys
import tempfile

import report

NEWCOMER = """
import json, sys, time
start, times = time.perf_counter(), []
import pdecode
pdecode.enable_compilation_cache()
times.append(time.perf_counter() - start)
lm = pdecode.load(sys.argv[1])
times.append(time.perf_counter() - start)
for piece in pdecode.stream(lm, "Why do cats purr?", max_new_tokens=8):
    times.append(time.perf_counter() - start)
print(json.dumps(times[:4]))
"""
REPEATS = 3


def seconds(name: str, cache: str) -> list[float]:
    environment = os.environ | {"PDECODE_CACHE": cache, "HF_HUB_OFFLINE": "1"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    return json.loads(subprocess.check_output([sys.executable, "-c", NEWCOMER, name], env=environment))


if __name__ == "__main__":
    report.print_machine()
    rows = []
    for model in sys.argv[1:] or [report.SMALL, report.LARGEST]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append((model, "empty", *seconds(model, folder)))
            rows.append(
                (model, "warm", *map(statistics.median, zip(*(seconds(model, folder) for _ in range(REPEATS)))))
            )
    report.print_table(["", "cache", "imported", "loaded", "first piece", "second piece"], rows)
