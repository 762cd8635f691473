"""The work that the engine is for. It runs as a process of its own, and uses only names that every release has."""

import concurrent.futures
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pdecode
from pdecode.clock import timed

Outputs = list[list[int]]
FULL_LENGTH: dict[str, Any] = {"stop_tokens": [], "seed": 0}


class Cases:
    def __init__(self, model: str, prompts: list[str]) -> None:
        self.lm, self.prompts = pdecode.load(model, dtype="float32"), prompts
        tokens = [self.lm.tokenizer.encode(prompt) for prompt in prompts]
        self.long = [own[:500] for own in tokens if len(own) >= 500]
        self.cache = pdecode.PromptCache()
        self.short = [prompt for prompt, own in zip(prompts, tokens) if len(own) <= 40]

    def samples(self) -> Outputs:
        """8 samples each of eight 500-token prompts, 32 new tokens"""
        options = {"n": 8, "sampling": pdecode.Sampling(1.0), "max_new_tokens": 32, **FULL_LENGTH}
        return [result.tokens for result in pdecode.generate_batch(self.lm, self.long[:8], **options)]

    def instructions(self) -> Outputs:
        """a job of 48 short questions after 500 tokens of instructions, 32 new tokens"""
        system = self.lm.tokenizer.decode(self.long[0])
        return self._job([{"prompt": p} for p in self.short[:48]], system=system, max_new_tokens=32, **FULL_LENGTH)

    def tasks(self) -> Outputs:
        """the same, with the rows taking turns among three sets of instructions"""
        systems = itertools.cycle(self.lm.tokenizer.decode(tokens) for tokens in self.long[:3])
        rows = [
            {"messages": [{"role": "system", "content": system}, {"role": "user", "content": prompt}]}
            for prompt, system in zip(self.short[:48], systems)
        ]
        return self._job(rows, max_new_tokens=32, **FULL_LENGTH)

    def limits(self) -> Outputs:
        """a job of 48 short questions, with limits from 8 to 256"""
        limits = np.random.default_rng(0).permutation(np.linspace(8, 256, 48, dtype=int)).tolist()
        return self._job([{"prompt": p, "max_new_tokens": n} for p, n in zip(self.short, limits)], **FULL_LENGTH)

    def everything(self) -> Outputs:
        """all the prompts, up to 96 new tokens"""
        return [result.tokens for result in pdecode.generate_batch(self.lm, self.prompts, max_new_tokens=96)]

    def single(self, part: int) -> Outputs:
        """twelve of them, one at a time, up to 96 new tokens"""
        return [pdecode.generate(self.lm, self.prompts[part * len(self.prompts) // 12], max_new_tokens=96).tokens]

    def prefill(self, part: int) -> Outputs:
        """the first token after prompts of 128 to 2,048 tokens"""
        prompt = np.random.default_rng(part).integers(100, 300, 128 << part % 5).tolist()
        return [pdecode.generate(self.lm, prompt, method=pdecode.Autoregressive(), max_new_tokens=1).tokens]

    def plain(self, part: int) -> Outputs:
        """plain decoding of 128 tokens after 16 to 1,024, without their prefill"""
        prompt, options = list(range(100, 116)) * 4 ** (part % 4), {"max_new_tokens": 128, **FULL_LENGTH}
        return [pdecode.generate(self.lm, prompt, method=pdecode.Autoregressive(), cache=self.cache, **options).tokens]

    def cache_bytes(self) -> int:
        """For one row of 4,000 tokens among fifteen of 100: the largest keys and values that are seen to exist."""
        prompts, largest = np.random.default_rng(0).integers(100, 40_000, (16, 4000)), 0
        prompts = [prompts[0].tolist(), *prompts[1:, :100].tolist()]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            work = threads.submit(pdecode.generate_batch, self.lm, prompts, max_new_tokens=16, **FULL_LENGTH)
            while not work.done():
                largest = max([largest, *(array.nbytes for array in jax.live_arrays() if array.ndim == 5)])
                time.sleep(0.02)
        return 2 * largest * bool(work.result())

    def _job(self, rows: list[dict[str, Any]], **options: Any) -> Outputs:
        with tempfile.TemporaryDirectory() as scratch:
            source, output = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
            source.write_text("".join(json.dumps(row) + "\n" for row in rows))
            pdecode.run_batch(self.lm, source, output, **options)
            return [record["tokens"] for record in sorted(pdecode.read_records(output), key=lambda r: r["row"])]


if __name__ == "__main__":
    # It runs the cases that it is sent, and answers with their results and their seconds apart from compiling.
    pdecode.enable_compilation_cache()
    cases = Cases(*json.loads(sys.stdin.readline()))
    for name, arguments in map(json.loads, sys.stdin):
        with timed() as lap:
            result = getattr(cases, name)(*arguments)
        print(json.dumps([result, lap.working]), flush=True)
