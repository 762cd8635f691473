"""The methods side by side, interleaved prompt by prompt so that a noisy machine treats them alike."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from pdecode.api import generate
from pdecode.errors import DataError
from pdecode.files import Reader, expand
from pdecode.loading.language_model import LanguageModel
from pdecode.progress import track
from pdecode.reuse import DraftMemory
from pdecode.text.prompts import Prompt
from pdecode.text.results import Result

PROMPTS = (
    "Explain why the sea has tides, for a ten-year-old.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "A train covers 180 km in 2 hours, then 120 km in 3 hours. What is its average speed? Show the steps.",
    "Write a short, polite email asking a landlord to repair a leaking kitchen tap.",
    "Correct the spelling: The comittee will meet on Wendesday to discus the anual budget and the new libary wing.",
    "List five things to check before a long car journey, and say why each matters.",
)
_LOOP = 12  # tokens whose repetition marks an output as looping


def read_prompts(source: str, encoding: str | None = None) -> list[Prompt]:
    def accepts(names: Any) -> bool:
        return "prompt" in names or "messages" in names

    prompts: dict[str, Prompt] = {}  # a repeated prompt would let a drafter see its answer before it is timed
    reader = Reader(accepts, "a 'prompt' column", encoding=encoding)
    for row in (row for file in expand(source) for row in reader.rows(file)):
        if not (prompt := row.values.get("prompt") or row.values.get("messages")):
            raise DataError(f"{row.place}: {row.problem or 'the row has no prompt'}.")
        prompts.setdefault(repr(prompt), prompt)
    if not prompts:
        raise DataError(f"{source} has no prompts.")
    return list(prompts.values())


@dataclass
class Measurement:
    results: list[Result] = field(default_factory=list)
    compile_seconds: float = 0.0
    peak_bytes: int = 0

    def summary(self, reference: "Measurement") -> dict[str, Any]:
        stats = [result.stats for result in self.results]
        kept = [(length := before_loop(result.tokens), max(result.commits[:length])) for result in self.results]
        # Prefill yields the first token, except under masked diffusion, which has none.
        decoded = sum(len(result.tokens) - ("MaskedDiffusion" not in result.stats.method) for result in self.results)
        seconds = sum(s.prefill_seconds + s.decode_seconds for s in stats)
        return {
            "method": stats[0].method,
            "tokens_per_pass": sum(s.new_tokens for s in stats) / sum(s.forward_passes for s in stats),
            "tokens_per_pass_before_loops": sum(n for n, _ in kept) / max(sum(passes for _, passes in kept), 1),
            "tokens_per_second": decoded / max(sum(s.decode_seconds for s in stats), 1e-9),
            "tokens_per_second_with_prefill": sum(s.new_tokens for s in stats) / max(seconds, 1e-9),
            "first_token_seconds": sum(s.prefill_seconds for s in stats) / len(stats),
            "compile_seconds": self.compile_seconds,
            "peak_bytes": self.peak_bytes,
            "matched": sum(a.tokens == b.tokens for a, b in zip(self.results, reference.results)),
            "prompts": len(stats),
        }


def before_loop(tokens: Sequence[int]) -> int:
    """Returns the length up to the start of the first repeated 12-gram. Any drafter copies a loop for free."""
    seen = set()
    for start in range(len(tokens) - _LOOP + 1):
        if (gram := tuple(tokens[start : start + _LOOP])) in seen:
            return start
        seen.add(gram)
    return len(tokens)


class Entrant:
    """One way of decoding. Its drafter learns from earlier prompts, and never from the one that is being timed."""

    def __init__(self, lm: LanguageModel, **options: Any) -> None:
        self.measurement, self._lm, self._options, self._memory = Measurement(), lm, options, DraftMemory()

    def run(self, prompt: Prompt) -> Result:
        reset_peak()
        result = generate(self._lm, prompt, memory=self._memory, **self._options)
        self.measurement.results.append(result)
        self.measurement.compile_seconds += result.stats.compile_seconds
        self.measurement.peak_bytes = max(self.measurement.peak_bytes, peak_bytes())
        return result


def compare(entrants: Mapping[str, Entrant], prompts: Sequence[Prompt]) -> dict[str, dict[str, Any]]:
    """Returns each entrant's figures. Tokens are compared with the first entrant's."""
    order = list(entrants.values())
    for turn, prompt in enumerate(track(prompts, "Timing")):
        for entrant in order[turn % len(order) :] + order[: turn % len(order)]:
            entrant.run(prompt)
    return {name: entrant.measurement.summary(order[0].measurement) for name, entrant in entrants.items()}


def reset_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """Returns the peak memory: an accelerator's so far, or on Linux the process's since the last reset, or else 0."""
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        return peak
    with contextlib.suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return 0
