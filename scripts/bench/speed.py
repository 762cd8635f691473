"""Speed on the clock: against the peers, and each method against plain decoding."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from harness import EVERYDAY, LARGER, LARGEST, OURS, SMALL, THEIRS, Bench, benchmark, encoded, figure, print_table
from peers import DTYPES, LlamaCpp, LlamaServer, Run, Transformers, write_gguf

import pdecode
from pdecode import Autoregressive, Recycling, Speculative
from pdecode.bench.methods import PROMPTS, Entrant, compare
from pdecode.bench.steps import bandwidth_probe, best_seconds, bytes_per_pass
from pdecode.clock import timed
from pdecode.decoding.drafting import growth
from pdecode.decoding.drafting.guesses import SUFFIX

Racer = Callable[[list[int], int], Run]
PLAIN = "pdecode, plain"
QUANTISED = {"int8": "Q8_0", "int4": "Q4_0"}
FOR_DRAFTS = (
    *PROMPTS,
    "What should I cook tonight with eggs, rice and spinach?",
    "Why do cats purr?",
    "How do I get a red wine stain out of a cotton shirt?",
    "What is the difference between a virus and a bacterium?",
    "Write a four-line poem about the first snow.",
    "My laptop has become slow. What can I try?",
)


def ours(lm: pdecode.LanguageModel, **options: Any) -> Racer:
    def run(prompt: list[int], limit: int) -> Run:
        stats = (result := pdecode.generate(lm, prompt, max_new_tokens=limit, seed=sum(prompt), **options)).stats
        return Run(result.tokens, 1, stats.prefill_seconds, stats.decode_seconds, stats.forward_passes)

    return run


def by_turns(
    title: str, lm: pdecode.LanguageModel, racers: Mapping[str, Racer], texts: Sequence[Any], limit: int
) -> dict[str, float]:
    """Lets the racers take turns, prompt by prompt. It prints their table, and returns their decode rates."""
    prompts, probe, bandwidths, names = encoded(lm, texts), bandwidth_probe(), [], list(racers)
    for racer in racers.values():
        racer(encoded(lm, ["Say hello."])[0], 8)
    runs = {name: list[Run]() for name in racers}
    for turn, prompt in enumerate(prompts):
        bandwidths.append(probe())
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(racers[name](prompt, limit))
    rates = {
        n: sum(len(x.tokens) - x.first for x in own) / sum(x.decode_seconds for x in own) for n, own in runs.items()
    }
    rows = []
    for name, own in runs.items():
        per_pass = sum(len(run.tokens) for run in own) / sum(run.passes or len(run.tokens) for run in own)
        prefill = round(sum(map(len, prompts)) / sum(run.prefill_seconds for run in own))
        same = sum(run.tokens == other.tokens for run, other in zip(own, runs.get(PLAIN, runs[names[0]])))
        rows.append(
            (name, rates[name], f"{rates[names[0]] / rates[name]:.2f}x", per_pass, prefill, f"{same}/{len(own)}")
        )
    print_table([title, "decode tokens/s", "the first over it", "tokens per pass", "prefill tokens/s", "same"], rows)
    if PLAIN in rates:
        read, bandwidth = bytes_per_pass(lm.model) * rates[PLAIN], statistics.median(bandwidths)
        print(f"Of {bandwidth / 1e9:.1f} GB/s, the plain loop reaches {read / bandwidth:.0%}.\n", flush=True)
    return rates


def automatic_and_plain(lm: pdecode.LanguageModel) -> dict[str, Racer]:
    method = pdecode.generate(lm, "Hello", max_new_tokens=1).stats.method
    return {f"pdecode: {method}": ours(lm), PLAIN: ours(lm, method=Autoregressive())}


def best_transformers(lm: pdecode.LanguageModel, lookup: bool = False) -> dict[str, Racer]:
    """Returns transformers in the type that wins a short trial, on a text to copy."""
    peers, [trial] = {dtype: Transformers(lm.name, dtype, lookup) for dtype in DTYPES}, encoded(lm, PROMPTS[4:5])
    best = min(DTYPES, key=lambda dtype: min(peers[dtype](trial, 24).decode_seconds for _ in range(2)))
    return {f"transformers {best}" + ", prompt lookup" * lookup: peers[best]}


@benchmark
def race(bench: Bench, plot: str = "") -> None:
    """pdecode, llama.cpp and transformers on the same prompts and threads, interleaved in one run.

    First come the everyday prompts with nothing remembered between them, for each model. Then come those of --data.
    """
    limit = bench.size(96, 8)
    for index, name in enumerate([bench.name()] if bench.model or bench.toy else [SMALL, LARGER, LARGEST]):
        lm, folder = pdecode.load(name, "float32"), bench.scratch / str(index)
        racers = automatic_and_plain(lm)
        folder.mkdir()
        for weights, kind in {} if bench.toy else ({"": "F16"} | ({} if index else QUANTISED)).items():
            racers |= {f"pdecode {weights}": ours(pdecode.load(name, "float32", weights=weights))} if weights else {}
            racers[f"llama.cpp {kind}"] = LlamaCpp(lm, kind, folder)
        rates = by_turns(name, lm, racers | ({} if index else best_transformers(lm)), bench.some(EVERYDAY, 2), limit)
        if plot and not index:
            (picture, axes), order = figure(), sorted(rates, key=rates.__getitem__)
            colours = [OURS if name.startswith("pdecode") else THEIRS for name in order]
            axes.bar_label(axes.barh(order, [rates[name] for name in order], color=colours), fmt="%.0f", padding=3)
            axes.set(xlabel="decode tokens per second", title=name.rpartition("/")[2])
            picture.savefig(plot)
        if bench.data and not index:
            racers |= {"pdecode, remembering": ours(lm, memory=pdecode.DraftMemory())} | best_transformers(lm, True)
            by_turns(str(bench.data), lm, racers, bench.prompts(), limit)


@benchmark
def experts(bench: Bench) -> None:
    """A mixture of experts against transformers, on four everyday prompts."""
    lm = bench.load("ibm-granite/granite-3.1-1b-a400m-instruct")
    racers = automatic_and_plain(lm) | {"pdecode, Recycling(4)": ours(lm, method=Recycling(4))}
    by_turns(lm.name, lm, racers | best_transformers(lm), bench.some(EVERYDAY[:4]), bench.size(96, 8))


def with_drafts(bench: Bench, lm: pdecode.LanguageModel, racers: Mapping[str, Racer], limit: int) -> None:
    for title, texts in {
        "everyday": bench.some(FOR_DRAFTS),
        **({"given": bench.prompts()} if bench.data else {}),
    }.items():
        by_turns(title, lm, racers, texts, bench.size(limit, 8))


@benchmark
def draft_model(bench: Bench, limit: int = 64, server: str = "llama-server", torch: str = "bfloat16") -> None:
    """SmolLM2-1.7B with the 135M as its draft, against the peers with the same draft. It needs llama.cpp's server."""
    lm = bench.load(LARGEST, draft=(small := bench.name() if bench.toy else SMALL))
    racers = {"pdecode with the draft": ours(lm, method=Speculative(4)), PLAIN: ours(lm, method=Autoregressive())}
    racers[f"transformers {torch} with the draft"] = Transformers(lm.name, torch, assistant=small)
    with contextlib.ExitStack() as stack:
        if not bench.toy:
            write_gguf(lm.replace(model=lm.model.without_draft()), target := bench.scratch / "target.gguf")
            write_gguf(pdecode.load(small, dtype="float32"), draft := bench.scratch / "draft.gguf")
            drafting = ["--spec-type", "draft-simple", "--model-draft", str(draft)]
            racers["llama.cpp F16"] = stack.enter_context(LlamaServer(server, target))
            racers["llama.cpp F16 with the draft"] = stack.enter_context(LlamaServer(server, target, *drafting))
        with_drafts(bench, lm, racers, limit)


@benchmark
def shipped_drafter(bench: Bench, limit: int = 96) -> None:
    """The shipped EAGLE-3 against recycling and plain decoding."""
    lm = bench.load(draft=bench.name() if bench.toy else pdecode.shipped("smollm2-135m-eagle3"))
    methods = [kind(width) for width in bench.some((4, 8)) for kind in (Recycling, Speculative)]
    racers = {f"{type(method).__name__}({method.width})": ours(lm, method=method) for method in methods}
    with_drafts(bench, lm, {PLAIN: ours(lm, method=Autoregressive())} | racers, limit)


@benchmark
def choice(bench: Bench, weights: str = "auto", draft: str = "") -> None:
    """The automatic choice over plain decoding, where drafting has least to gain: in batches, and at temperature 1."""
    lm, rows = bench.load(weights=weights, draft=draft or None), []
    methods, prompts = (None, Autoregressive()), itertools.cycle(EVERYDAY)
    for batch, temperature in itertools.product(bench.some((1, 2, 4)), (0.0, 1.0)):
        seconds, runs = dict.fromkeys(methods, 0.0), dict.fromkeys(methods, ())
        options = {"sampling": pdecode.Sampling(temperature), "max_new_tokens": bench.size(80, 8), "batch_size": batch}
        for turn in range(max(3, 8 // batch)):
            own = list(itertools.islice(prompts, batch))
            for method in methods[:: 1 if turn % 2 else -1]:
                results = pdecode.generate_batch(lm, own, method=method, seed=turn, **options)
                seconds[method] += max(result.stats.decode_seconds for result in results)
                runs[method] += tuple(result.stats for result in results)
        gained = sum(stats.new_tokens for stats in runs[None]) / sum(stats.forward_passes for stats in runs[None])
        rows.append((batch, temperature, runs[None][0].method, gained, f"{seconds[methods[1]] / seconds[None]:.2f}x"))
    print_table(["batch", "temperature", "choice", "tokens per pass", "over plain decoding"], rows)


@benchmark
def batch(bench: Bench, every: int = 1, dtype: str = "float32") -> None:
    """Batch throughput against transformers' batched `generate`, on one of the prompts in `every`."""
    import torch

    lm, peer, limit = bench.load(), Transformers(bench.name(), dtype).model, bench.size(96, 8)
    prompts, end = encoded(lm, bench.prompts()[::every]), lm.model.config.end_tokens[0]

    def theirs(prompts: list[list[int]], size: int) -> int:
        ordered, count = sorted(prompts, key=len), 0  # sorted, so that it pays for as little padding as it can
        for batch in (ordered[at : at + size] for at in range(0, len(ordered), size)):
            ids = torch.tensor([[-1] * (len(batch[-1]) - len(p)) + p for p in batch])
            new = peer.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), max_new_tokens=limit, do_sample=False)
            count += sum([*row[:-1], end].index(end) + 1 for row in new[:, ids.shape[1] :].tolist())
        return count

    def refilling(prompts: list[list[int]], size: int) -> int:
        """Refills within each call, so calls of one batch each are fixed batches."""
        calls = (prompts[at : at + size] for at in range(0, len(prompts), size))
        results = [r for call in calls for r in pdecode.generate_batch(lm, call, batch_size=16, max_new_tokens=limit)]
        return sum(len(result.tokens) for result in results)

    def rate(run: Callable[[list[list[int]], int], int], size: int) -> float:
        with timed() as lap:  # leaves compilation out
            count = run(prompts, size)
        print(run.__name__, size, f"{count} tokens in {lap.working:.1f} s", flush=True)
        return count / lap.working

    entrants = {"pdecode": (refilling, len(prompts)), "pdecode, fixed batches": (refilling, 16)}
    entrants |= {f"transformers {dtype}, batch {size}": (theirs, size) for size in bench.some((16, 8))}
    rates = {name: rate(*entrant) for name, entrant in entrants.items()}
    rows = [(name, own, f"{rates['pdecode'] / own:.2f}x") for name, own in rates.items()]
    print_table([f"{len(prompts)} prompts", "new tokens/s, prefill included", "pdecode over it"], rows)


def growth_microseconds(lm: pdecode.LanguageModel, tokens: list[int], width: int) -> str:
    state = pdecode.init(lm.model, [tokens], [len(tokens)], method=pdecode.Recycling(width), max_new_tokens=16).state
    operands = jax.tree.map(lambda x: x[0], state.rows), state.rows.newest(SUFFIX)[0], state.memory, width
    forms = (jax.jit(form, static_argnums=3) for form in (growth.node_by_node, growth.level_by_level))
    return " / ".join(f"{1e6 * best_seconds(functools.partial(form, *operands), 200):.0f}" for form in forms)


@benchmark
def wide(bench: Bench) -> None:
    """An accelerator's wide forms of drafting and verifying against a CPU's serial ones, both run on this device."""
    lm, prompts = bench.load(), bench.prompts()
    forms = {
        name: lm.replace(model=lm.model.replace(target=dataclasses.replace(lm.model.device, wide=name == "wide")))
        for name in ("serial", "wide")
    }
    rows = []
    for temperature in (0.0, 1.0):
        options = {
            "method": pdecode.Recycling(bench.size(32, 4)),
            "sampling": pdecode.Sampling(temperature),
            "max_new_tokens": bench.size(96, 8),
        }
        entrants = {name: Entrant(form, seed=0, **options) for name, form in forms.items()}
        for name, row in compare(entrants, prompts).items():
            figures = (row[key] for key in ("tokens_per_pass", "tokens_per_pass_before_loops", "tokens_per_second"))
            rows.append((temperature, name, *(f"{x:.3f}" for x in figures), f"{row['matched']}/{row['prompts']}"))
    print_table(["temperature", "form", "tokens per pass", "before loops", "tokens/s", "same tokens"], rows)

    text, widths = [*itertools.chain(*encoded(lm, prompts))], bench.some((4, 32, 64, 256))
    rows = [
        (size, *(growth_microseconds(lm, text[:size], width) for width in widths)) for size in bench.some((100, 1000))
    ]
    print_table(["tokens of text", *(f"width {width}: serial / wide, microseconds" for width in widths)], rows)
