"""An ablation of the hole checker on JSON, SMILES and C++, with no model.

Each block of a valid text is revealed a few random slots at a time, and one proposal in six is a wrong token. The
baseline checks one token at a time, lexes the whole text again, and intersects the grammar with the lexeme graph
bottom up.
"""

import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from harness import ROOT as CHECKOUT
from harness import Bench, benchmark, print_table
from transformers import AutoTokenizer

import pdecode
from pdecode.grammar.cfg import ROOT, Cfg
from pdecode.grammar.holes import earley
from pdecode.grammar.holes.checker import Cell, HoleChecker, halving
from pdecode.grammar.holes.lexer import LexemeGraph, Lexer, Place

BLOCK, PER_PASS, BLOCKS = 8, 4, 5
TEXTS: dict[str, Callable[[int], str]] = {
    "json": lambda n: json.dumps([{"id": i, "tags": ["a", "b"], "at": {"x": 1.5, "ok": True}} for i in range(n)]),
    "smiles": lambda n: "CC(=O)Oc1ccccc1C(=O)N[C@@H](Cl)C#C" * n,
    "cpp": lambda n: "".join(f"int f{i}(int n) {{ if (n < 2) return n; return f{i}(n - 1) * 3; }}\n" for i in range(n)),
}


def bottom_up(cfg: Cfg, lexer: Lexer, cells: Sequence[Cell]) -> bool:
    """Derives every span of every symbol over the lexeme graph of the whole canvas, until the root's is found."""
    canvas = b"".join(b"\xff" if cell is None else cell for cell in [b"\x00", *cells])
    pieces = [piece for piece in canvas.split(b"\xff") if piece]
    graph, start = LexemeGraph(lexer, pieces, open=True), (0, 1) if len(pieces[0]) > 1 else (1, 0)
    places = [(i, at) for i, piece in enumerate(pieces) for at in range(len(piece)) if (i, at) >= start] + [graph.end]
    spans: defaultdict[tuple[Place, int], set[Place]] = defaultdict(set)
    waiting: defaultdict[tuple[Place, int], list[tuple[int, Place]]] = defaultdict(list)
    for place in places:
        for terminal, automaton in enumerate(cfg.terminals):
            spans[place, ~terminal].update(graph.ends(terminal, automaton.start, place))
    agenda, seen = [(first, place, place) for place in places for starts in cfg.starts for first in starts], set()
    while agenda and graph.end not in spans[start, ROOT]:
        if (item := agenda.pop()) in seen:
            continue
        seen.add(item)
        position, origin, here = item
        if (symbol := cfg.symbol[position]) is not None:
            waiting[here, symbol].append((position, origin))
            agenda += [(position + 1, origin, end) for end in spans[here, symbol]]
        elif here not in spans[origin, cfg.rule[position]]:
            spans[origin, cfg.rule[position]].add(here)
            agenda += [(before + 1, begin, here) for before, begin in waiting[origin, cfg.rule[position]]]
    return graph.end in spans[start, ROOT]


def seconds(cfg: Cfg, tokens: list[bytes], first: int, blocks: int, parts: set[str]) -> tuple[float, int]:
    """The checking time for some blocks from token `first`, and how many proposals were kept."""
    rng, kept = random.Random(0), 0
    checker, lexer = HoleChecker(cfg, "memo" in parts), Lexer(cfg.terminals, "memo" in parts)
    chart = earley.advance(cfg, earley.start(cfg), b"".join(tokens[:first]))
    began = time.perf_counter()
    for at in range(first, first + blocks * BLOCK, BLOCK):
        assert chart is not None
        if "earley" not in parts:  # only the exact test is swapped; the superset still starts from the chart
            checker.exact = lambda *_: True  # type: ignore[method-assign]

        def fits(canvas: list[Cell], chart: earley.Chart = chart, at: int = at) -> bool:
            return (
                checker.completable(chart, canvas)
                if "earley" in parts
                else bottom_up(cfg, lexer, [*tokens[:at], *canvas])
            )

        canvas: list[Cell] = [None] * BLOCK
        order = rng.sample(range(BLOCK), BLOCK)
        for slots in (order[i : i + PER_PASS] for i in range(0, BLOCK, PER_PASS)):
            proposals: dict[int, Cell] = {
                s: rng.choice(tokens[:100]) if rng.random() < 1 / 6 else tokens[at + s] for s in slots
            }

            def together(
                chosen: list[int], canvas: list[Cell] = canvas, proposals: dict[int, Cell] = proposals
            ) -> bool:
                return fits([proposals[i] if i in chosen else cell for i, cell in enumerate(canvas)])

            if "subset" in parts:
                chosen = checker.select(chart, canvas, proposals)
                chosen = chosen if "earley" in parts else halving([], chosen, together)
            else:
                chosen = []
                for slot in slots:
                    chosen += [slot] * together([*chosen, slot])
            kept += len(chosen)
            for slot in slots:  # the text goes on as written, so that every variant meets the same canvases
                canvas[slot] = tokens[at + slot]
        chart = earley.advance(cfg, chart, b"".join(tokens[at : at + BLOCK]))
    return time.perf_counter() - began, kept


@benchmark
def holes(bench: Bench) -> None:
    """The hole checker and its three parts, against a baseline."""
    tokenizer = AutoTokenizer.from_pretrained(bench.name())
    variants = {"baseline": set(), "memoised lexing": {"memo"}, "Earley": {"earley"}, "subset selection": {"subset"}}
    variants["all"] = {"memo", "earley", "subset"}
    rows = []
    for name, make in bench.some(TEXTS).items():
        cfg = pdecode.Grammar(CHECKOUT / "examples" / "grammars" / f"{name}.lark").checker.cfg
        tokens = [tokenizer.decode([token]).encode() for token in tokenizer.encode(make(130), add_special_tokens=False)]
        seconds(cfg, tokens, 8, BLOCKS, variants["all"])  # builds the automata's states, for every variant alike
        times, counts = zip(*(seconds(cfg, tokens, 8, BLOCKS, parts) for parts in variants.values()))
        assert len(set(counts)) == 1, "the variants must agree"
        near, far = (min(seconds(cfg, tokens, at, 25, variants["all"])[0] for _ in range(3)) for at in (200, 2000))
        rows.append(
            (name, *(f"{1e3 * t / BLOCKS:.1f}" for t in times), f"{1 - times[-1] / times[0]:.1%}", f"{far / near:.2f}x")
        )
    print_table(["ms per block", *variants, "cut", "at 2,000 tokens over 200"], rows)
