"""What the lossy choices change in the output: unverified blocks, narrow weights and skeletons."""

import functools
import itertools
import json
import random
from pathlib import Path
from typing import Any

import jax
import jsonschema
import numpy as np
from harness import LARGEST, OURS, THEIRS, Bench, benchmark, figure, print_table
from peers import LlamaCpp
from people import SCHEMA, held_out_examples

import pdecode
from pallas_kernels.fp8 import FP8, by_rows
from pdecode import SetBlock
from pdecode.bench.methods import Entrant, compare
from pdecode.decoding.method import Method
from pdecode.models import ForwardBatch, Transformer
from pdecode.models.names import named_linears, with_linears
from pdecode.models.placement import READ_BY_ROWS, total_bytes, with_fp8_inputs
from pdecode.skeleton.router import suits_skeleton

QUESTIONS = (  # five each of advice, knowledge, common sense and what-ifs. No prompt was tuned on them
    "How can I learn a musical instrument as an adult?",
    "What are good ways to reduce food waste at home?",
    "How should I prepare for a job interview?",
    "What can I do to help a child enjoy reading?",
    "What should I consider before moving to the countryside?",
    "How do forests affect the climate and the people who live near them?",
    "What were the causes of the First World War?",
    "How has the smartphone changed daily life?",
    "What are the main differences between a virus and a bacterium?",
    "Why do prices rise during inflation, and what are its effects?",
    "How can you tell whether a news story is trustworthy?",
    "Why might someone prefer a train to a plane?",
    "What are the signs that a restaurant is well run?",
    "Why do some people enjoy running while others hate it?",
    "How can you judge whether a used laptop is worth buying?",
    "What if antibiotics had never been discovered?",
    "What if everyone worked only four days a week?",
    "What if the Moon disappeared?",
    "What if the steam engine had never been invented?",
    "What if all schools moved online for good?",
)
THRESHOLD = 0.95
SHORT = 8  # a size of block that a CPU computes fast


def parses(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def own_methods(hedged: bool) -> dict[str, Method]:
    methods: dict[str, Method] = {
        "gamma 0.1": SetBlock(verify=False),
        f"gamma 0.1, blocks of {SHORT}": SetBlock(SHORT, verify=False),
    }
    return methods if hedged else methods | {f"threshold {THRESHOLD}": SetBlock(verify=False, threshold=THRESHOLD)}


@benchmark
def blocks(bench: Bench, count: int = 200, hedged: bool = False, plot: str = "") -> None:
    """A demo adapter on held-out people: quality, passes and time."""
    lm = bench.adapted("demo-adapter-hedged" if hedged else "demo-adapter")
    rows = held_out_examples(bench.size(count, 2), seed=1)
    plain_and_exact = {"recycling, width 8": pdecode.Recycling(8), "verified": SetBlock(SHORT)}
    others = bench.size(plain_and_exact, {}) | bench.some(own_methods(hedged))
    methods = {"autoregressive": pdecode.Autoregressive(), **others}
    cache = pdecode.PromptCache()  # shortens the run; only decoding is compared
    entrants = {name: Entrant(lm, method=method, max_new_tokens=64, cache=cache) for name, method in methods.items()}
    figures = compare(entrants, [row["prompt"] for row in rows])
    plain = figures["autoregressive"]["tokens_per_second"]
    for name, row in figures.items():
        texts = [result.text for result in entrants[name].measurement.results]
        row["exact"] = 100 * sum(text == example["completion"] for text, example in zip(texts, rows)) / len(rows)
        row["valid"], row["speed"] = 100 * sum(map(parses, texts)) / len(rows), row["tokens_per_second"] / plain
    print_table(
        ["", "exact match", "valid", "same as autoregressive", "tokens per pass", "tokens/s", "speed"],
        [
            (
                n,
                f"{r['exact']:.1f}%",
                f"{r['valid']:.1f}%",
                r["matched"],
                r["tokens_per_pass"],
                round(r["tokens_per_second"]),
                f"{r['speed']:.2f}x",
            )
            for n, r in figures.items()
        ],
    )
    if plot:
        picture, panels = figure(4)
        names = list(figures)[::-1]
        titles = {
            "exact": "exact match, %",
            "valid": "valid JSON, %",
            "tokens_per_pass": "tokens per pass",
            "speed": "speed on the clock",
        }
        for axes, (key, title) in zip(panels, titles.items()):
            colours = [THEIRS if name.startswith(("auto", "recycling")) else OURS for name in names]
            axes.bar_label(
                axes.barh(names, [figures[name][key] for name in names], color=colours), fmt="%.1f", padding=3
            )
            axes.set_title(title)
            axes.margins(x=0.15)
            axes.tick_params(labelleft=key == "exact")
        picture.savefig(plot)


@jax.jit
def logits(model: Transformer, tokens: np.ndarray) -> jax.Array:
    return model.logits(model.forward(None, ForwardBatch.chain(tokens[None], np.zeros(1, np.int32)))[0][0])


def long_texts(lm: pdecode.LanguageModel, prompts: list[str], width: int, count: int) -> list[np.ndarray]:
    return [np.array(ids[:width]) for ids in map(lm.tokenizer.encode, prompts) if len(ids) >= width][:count]


def print_perplexities(title: str, entrants: dict[str, Any], texts: list[np.ndarray]) -> None:
    """Each entrant is its weights' bytes, and a function from a text to its logits."""
    figures: dict[str, list[np.ndarray]] = {name: [] for name in entrants}
    for text in texts:
        found = {name: np.asarray(jax.nn.log_softmax(run(text)))[:-1] for name, (_, run) in entrants.items()}
        full = found["pdecode float32"]
        for name, own in found.items():
            losses, divergences = -own[range(len(text) - 1), text[1:]], (np.exp(full) * (full - own)).sum(1)
            figures[name].append(np.mean([losses, divergences, own.argmax(1) == full.argmax(1)], 1))
    rows = []
    for name, own in figures.items():
        loss, divergence, same = np.mean(own, 0)
        rows.append(
            (name, f"{entrants[name][0] / 1e6:.0f} MB", f"{np.exp(loss):.3f}", f"{divergence:.4f}", f"{same:.1%}")
        )
    print(f"{title}, on {len(texts)} texts of {len(texts[0])} tokens")
    print_table(["", "weights", "perplexity", "KL from float32", "same top token"], rows)


@benchmark
def narrow_types(bench: Bench, count: int = 12) -> None:
    """What a cache and activations in fp8 change, on the texts of `precision`.

    The fp8 weights are made here, with a scale for each row.
    """
    lm, narrow = bench.load(), {}
    for name, linear in named_linears(lm.model).items():
        if linear.axes[0] not in ("experts", *READ_BY_ROWS):
            codes, scale = by_rows(linear.weight)
            narrow[name] = linear.replace(weight=codes.astype(FP8), scale=scale[:, 0])
    models = {"float32": lm.model, "fp8 cache": lm.model.replace(fp8_cache=True)}
    models["fp8 weights"] = with_linears(lm.model, narrow)
    models["fp8 weights and activations"] = with_fp8_inputs(models["fp8 weights"])
    entrants = {f"pdecode {name}": (total_bytes(x), functools.partial(logits, x)) for name, x in models.items()}
    print_perplexities(lm.name, entrants, long_texts(lm, bench.prompts(), bench.size(512, 16), count))


@benchmark
def same_bits(bench: Bench, dtype: str = "float32", count: int = 8, tokens: int = 128) -> None:
    """How many tokens get another log-probability than in plain decoding of one request, in each other way."""
    import same_bits as ways

    lm, count, tokens = bench.load(dtype=dtype), bench.size(count, 2), bench.size(tokens, 4)
    prompts = [
        lm.tokenizer.encode(prompt)[: 60 + 40 * at]
        for at, prompt in enumerate(itertools.islice(itertools.cycle(bench.prompts()), 0, 3 * count, 3))
    ]
    found, preemptions, cached = ways.differing(lm, prompts, tokens, bench.some(ways.METHODS), pdecode.Sampling(0.8))
    print(f"{lm.name} in {lm.model.dtype}; {preemptions} preemptions, and {cached} tokens from the prefix cache")
    print_table(["", f"of {len(prompts) * tokens} tokens"], [*found.items(), ("in all", sum(found.values()))])


@benchmark
def precision(bench: Bench, count: int = 12) -> None:
    """What quantised weights change, beside llama.cpp's quantised weights.

    The texts are those prompts of --data that have 512 tokens or more.
    """
    prompts, width = bench.prompts(), bench.size(512, 16)
    ours = {"float32": bench.load()} | {kind: bench.load(weights=kind) for kind in bench.some(("int8", "int4"))}
    lm = ours["float32"]
    texts = long_texts(lm, prompts, width, count)
    entrants = {f"pdecode {name}": (m.weight_bytes, functools.partial(logits, m.model)) for name, m in ours.items()}
    for kind in bench.size(("Q8_0", "Q4_0"), ()):
        peer = LlamaCpp(lm, kind, bench.scratch, logits_all=True)
        entrants[f"llama.cpp {kind}"] = peer.bytes, peer.logits
    print_perplexities(lm.name, entrants, texts)


@benchmark
def routers(bench: Bench) -> None:
    """How often each router of skeletons agrees with a question's label."""
    file = bench.given("JSON lines with a `prompt` and whether it `suits_skeleton`")
    lm, labelled = bench.load(LARGEST), [json.loads(line) for line in file.read_text().splitlines()]
    skeleton = pdecode.Skeleton("model", max_points=2, outline_prompt="{question}")  # only the choice is wanted
    results = pdecode.generate_batch(lm, [row["prompt"] for row in labelled], skeleton=skeleton, max_new_tokens=1)
    choices = {
        "auto": [suits_skeleton(row["prompt"]) for row in labelled],
        "model": [not any("router" in note for note in result.notes) for result in results],
    }
    rows = []
    for name, own in choices.items():
        wrong = [x for x, row in zip(own, labelled) if x != row["suits_skeleton"]]
        rows.append((name, len(labelled) - len(wrong), wrong.count(True), wrong.count(False)))
    print_table(["router", f"agrees, of {len(labelled)}", "wrongly gave a skeleton", "wrongly withheld one"], rows)


@benchmark
def skeletons(bench: Bench, out: str = "", plain: bool = False) -> None:
    """Skeletons against normal answers, one question at a time. Only those that got a skeleton count.

    Both use the automatic choice, or with --plain no drafts. The folder --out gets each question's two answers in a
    drawn order, for a blind comparison, and the key apart.
    """
    lm, questions, folder = bench.load(LARGEST), bench.some(QUESTIONS), Path(out or bench.scratch)
    options = {"method": pdecode.Autoregressive() if plain else None, "max_new_tokens": bench.size(512, 40)}
    written: dict[str, list[pdecode.Result]] = {"normal": [], "skeleton": []}
    for question in questions:
        for name, skeleton in zip(written, (None, pdecode.Skeleton())):
            written[name].append(pdecode.generate(lm, question, skeleton=skeleton, **options))
    counted, rows = [at for at, result in enumerate(written["skeleton"]) if result.points], []
    for name, results in written.items():
        stats = [results[at].stats for at in counted]
        tokens, passes = (sum(getattr(x, own) for x in stats) for own in ("new_tokens", "forward_passes"))
        seconds = sum(x.prefill_seconds + x.decode_seconds for x in stats)
        rows += [(name, tokens / passes, tokens / len(stats), tokens / seconds)] if counted else []
    print_table([f"{len(counted)} of {len(questions)} questions", "tokens per pass", "tokens", "tokens/s"], rows)
    points = [point for result in written["skeleton"] for point in result.points]
    print(
        f"{len(points)} points: {sum(bool(point.after) for point in points)} depend on others, "
        f"{sum(point.finish_reason == 'length' for point in points)} met their limit, and "
        f"{sum('repeated' in note for result in written['skeleton'] for note in result.notes)} were cut as repeats"
    )

    orders = [random.sample(list(written), 2) for _ in questions]
    pairs = [
        {"question": question, "A": written[a][at].text, "B": written[b][at].text}
        for at, (question, (a, b)) in enumerate(zip(questions, orders))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pairs.json").write_text(json.dumps(pairs, indent=1))
    (folder / "key.json").write_text(json.dumps(orders))
