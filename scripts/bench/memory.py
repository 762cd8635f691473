"""Peak resident memory of loading, prefill, building an index and batch jobs, and a skeleton's cache (Linux)."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import report

import pdecode
from pdecode.bench.methods import peak_bytes, reset_peak
from pdecode.bench.steps import shape_config
from pdecode.engine.runner import Runner
from pdecode.models.blueprint import Storage, blueprint
from pdecode.skeleton.outline import Heading

sys.path.insert(0, str(report.ROOT / "tests"))
import tiny


def growth(run: Callable[[], Any]) -> float:
    """In MB, above what the process held before."""
    reset_peak()
    before = peak_bytes()
    jax.block_until_ready(run())
    return (peak_bytes() - before) / 1e6


def loading(name: str) -> str:
    # The runtime's own memory: JAX, the kernels, transformers and a tokenizer.
    from transformers import AutoTokenizer

    runtime, loaded = [pdecode.load, pdecode.kernels(), AutoTokenizer.from_pretrained(name), jax.numpy.zeros(1)], []
    grown = growth(lambda: loaded.append(pdecode.load(name)) or runtime.clear())
    return f"{grown:.0f} MB, {grown * 1e6 / loaded[0].weight_bytes:.2f}x the weights"


def prefill(tokens: str) -> str:
    lm = pdecode.load(report.SMALL)
    options: dict[str, Any] = {"method": pdecode.Autoregressive(), "max_new_tokens": 1}
    pdecode.generate(lm, [5], **options)  # the compiler's own memory
    return f"{growth(lambda: pdecode.generate(lm, list(range(5, 5 + int(tokens))), **options).tokens):.0f} MB"


def index(bound: str) -> str:
    config = dataclasses.replace(shape_config("qwen3-8b"), vocab=150_000, windows=(), ropes=(), tied=True)
    rows = np.random.default_rng(0).standard_normal((1000, config.width), np.float32).astype(jax.numpy.bfloat16)
    plan = blueprint(config, Storage(weights="bfloat16"))
    model = jax.block_until_ready(
        jax.tree.map(lambda x: jax.device_put(np.resize(rows, x.shape).astype(x.dtype)), plan)
    )
    reset_peak()
    jax.block_until_ready(pdecode.certified_head(model, bound, measure=False))
    share = peak_bytes() / (4 * config.vocab * config.width)
    return f"{peak_bytes() / 1e6:.0f} MB in all, {share:.2f}x the matrix in float32"


def batch(rows: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        lm, source = pdecode.load(tiny.write(Path(scratch, "model"), "llama")), Path(scratch, "in.jsonl")
        with source.open("w") as file:
            file.writelines(json.dumps({"prompt": f"row {row}"}) + "\n" for row in range(int(rows)))
        pdecode.run_batch(lm, source, Path(scratch, "out.jsonl"), method=pdecode.Autoregressive(), max_new_tokens=2)
    return f"{peak_bytes() / 1e6:.0f} MB in all"


def skeleton(points: str) -> str:
    """The outline is dictated, so that it has this many points."""
    lm, titles = pdecode.load(report.LARGER), [Heading(f"Habit number {n}") for n in range(int(points))]
    with (
        mock.patch("pdecode.skeleton.answer.parse_outline", return_value=titles),
        mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run,
    ):
        options: dict[str, Any] = {"skeleton": pdecode.Skeleton(), "max_new_tokens": 1100}
        pdecode.generate(lm, "How can I sleep better?", method=pdecode.Autoregressive(), **options)
    runner = run.call_args.args[0]
    return f"{runner.decoder.paging.size(runner.sizes.pages) / 1e6:.0f} MB of pages for {runner.sizes.rows} rows"


CASES = [(loading, report.SMALL), (loading, "openai-community/gpt2"), (prefill, "800"), (prefill, "8000")]
CASES += [(index, "int8"), (batch, "10000"), (batch, "100000"), (skeleton, "3"), (skeleton, "10")]

if __name__ == "__main__":
    if sys.argv[1:]:
        print(*sys.argv[1:], globals()[sys.argv[1]](sys.argv[2]), sep=" | ")
    else:
        for case, argument in CASES:
            subprocess.run([sys.executable, __file__, case.__name__, argument], check=True)
