"""Each interface that users call, beside the least that its work can cost."""

import functools
import itertools
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import Bench, benchmark, print_table

import pdecode
from pdecode.devices.tuning import seconds_of

Work = Callable[[], Any]
PLAIN = pdecode.Autoregressive()
_PARTS = "decoding,scoring,training,storing"
_serial = itertools.count()


def fresh(bench: Bench) -> Path:
    """Returns a new path, and frees the room that the last one took."""
    shutil.rmtree(folder := bench.scratch / "out", ignore_errors=True)
    folder.mkdir()
    return folder / str(next(_serial))


def compared(works: dict[str, Work], rounds: int) -> dict[str, str]:
    """Returns each one's best time and its ratio to the first's. They take turns, after a round that compiles."""
    seconds_of(works, rounds=1)
    best = seconds_of(works, rounds)
    return {name: f"{x:.3f} s, {x / next(iter(best.values())):.2f}x" for name, x in best.items()}


def decoding(bench: Bench, lm: pdecode.LanguageModel, tokens: np.ndarray, limit: int, rounds: int) -> dict[str, str]:
    prompts, lengths, source = tokens.tolist(), np.full(len(tokens), tokens.shape[1]), bench.scratch / "in.jsonl"
    source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    options: dict[str, Any] = {"method": PLAIN, "max_new_tokens": limit, "stop_tokens": []}
    decode = functools.partial(pdecode.decode, logprobs=False, **options)
    with pdecode.Engine(lm, batch_size=len(tokens), method=PLAIN) as engine:

        def submit() -> list[pdecode.Request]:
            return [engine.submit(prompt, cache_salt=str(next(_serial)), **options) for prompt in prompts]

        works: dict[str, Work] = {
            "`decode` under `jax.jit`": functools.partial(jax.jit(decode), lm.model, tokens, lengths),
            "`decode`": lambda: decode(lm, tokens, lengths),
            "`generate_batch`": lambda: pdecode.generate_batch(lm, prompts, batch_size=len(tokens), **options),
            "`Engine`": lambda: [request.result() for request in submit()],
            "`Engine`, streaming": lambda: [list(request.stream()) for request in submit()],
            "`run_batch`": lambda: pdecode.run_batch(
                lm, source, fresh(bench).with_suffix(".jsonl"), batch_size=len(tokens), **options
            ),
        }
        if len(tokens) == 1:
            works["`generate`"] = lambda: pdecode.generate(lm, prompts[0], **options)
            works["`stream`"] = lambda: list(pdecode.stream(lm, prompts[0], **options))
        return compared(works, rounds)


def peers_gradient(name: str, tokens: np.ndarray) -> Work:
    import torch
    import transformers

    model, ids = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.tensor(tokens)
    model.train().gradient_checkpointing_enable()
    return lambda: torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, [*model.parameters()]) and None


def scoring(bench: Bench, lm: pdecode.LanguageModel, tokens: np.ndarray, _: int, rounds: int) -> dict[str, str]:
    lengths, half = np.full(len(tokens), tokens.shape[1]), tokens.shape[1] // 2
    forward = jax.jit(lambda model: model.logits(model.forward(None, chain).hidden))
    chain = pdecode.models.ForwardBatch.chain(tokens, 0 * lengths)
    gradient = jax.jit(jax.grad(lambda model: pdecode.score(model, tokens, lengths).sum()))
    works: dict[str, Work] = {
        "one pass, with all its logits": lambda: forward(lm.model),
        "`score`": lambda: pdecode.score(lm, tokens, lengths),
        "`loglikelihood`": lambda: pdecode.loglikelihood(lm, tokens[:, :half].tolist(), tokens[:, half:].tolist()),
        "the gradient of `score`": lambda: gradient(lm.model),
        "transformers' gradient, with checkpointing": peers_gradient(lm.name, tokens),
    }
    return compared(works, rounds)


def training(bench: Bench, lm: pdecode.LanguageModel, tokens: np.ndarray, _: int, rounds: int) -> dict[str, str]:
    """A step's time is that between two reports, and so includes the checkpoint."""
    rows, half, reported = tokens.tolist(), tokens.shape[1] // 2, list[float]()
    data = [{"prompt": row[:half], "completion": row[half:]} for row in rows]
    settings: dict[str, Any] = {"batch_size": len(rows), "steps": 2 * (rounds + 1), "save_every": 2, "validation": 0}
    pdecode.train(lm, data, fresh(bench), report=lambda _: reported.append(time.perf_counter()), **settings)
    return {"a step of `train`": f"{np.diff(reported).min() / 2:.3f} s"}


def storing(bench: Bench, lm: pdecode.LanguageModel, rounds: int) -> dict[str, str]:
    pdecode.save(lm, ours := bench.scratch / "ours")
    pdecode.save(lm, theirs := bench.scratch / "theirs", to="hf")
    works: dict[str, Work] = {
        "copying the folder": lambda: shutil.copytree(theirs, fresh(bench)),
        "`save`": lambda: pdecode.save(lm, fresh(bench)),
        '`save(to="hf")`': lambda: pdecode.save(lm, fresh(bench), to="hf"),
        "`load`, from pdecode's folder": lambda: pdecode.load(ours).model,
        "`load`, from Hugging Face's": lambda: pdecode.load(theirs).model,
        '`load(weights="int8")`': lambda: pdecode.load(theirs, weights="int8").model,
        '`load(weights="int4")`': lambda: pdecode.load(theirs, weights="int4").model,
        '`load(weights="int4")`, from pdecode\'s folder': lambda: pdecode.load(ours, weights="int4").model,
    }
    return compared(works, rounds)


@benchmark
def interfaces(bench: Bench, parts: str = _PARTS, dtype: str = "float32", rounds: int = 2) -> None:
    """One row of 16 tokens and sixteen of 64, for which 8 and 32 more are decoded; then saving and loading."""
    lm, rng = bench.load(dtype=dtype), np.random.default_rng(0)
    sizes = bench.size({"small": (1, 16, 8), "large": (16, 64, 32)}, {"small": (1, 4, 2)})
    for part in (part for part in (decoding, scoring, training) if part.__name__ in parts):
        columns = [
            part(bench, lm, rng.integers(10, lm.model.config.vocab_size, size[:2]), size[2], bench.size(rounds, 1))
            for size in sizes.values()
        ]
        print_table(["", *sizes], [(name, *(own.get(name, "") for own in columns)) for name in columns[0]])
    if "storing" in parts:
        print_table(["", lm.name], storing(bench, lm, bench.size(rounds, 1)).items())
