"""Verified blocks with an untrained adapter, against recycling at the same width. `weak_blocks.py PROMPTS`"""

import json
import sys
from pathlib import Path

import report

import pdecode
from pdecode.models.matrix import with_arrays
from pdecode.training.blocks import split_model

SIZE = 8


def tokens_per_pass(lm: pdecode.LanguageModel, method: object, prompts: list[str]) -> tuple[float, list[list[int]]]:
    """Each prompt starts with nothing remembered, so each must find out anew that its blocks are no good."""
    results = [pdecode.generate(lm, x, method=method, max_new_tokens=96, memory=pdecode.DraftMemory()) for x in prompts]
    tokens = [result.tokens for result in results]
    return sum(map(len, tokens)) / sum(result.stats.forward_passes for result in results), tokens


def main() -> None:
    prompts = [json.loads(line)["prompt"] for line in Path(sys.argv[1]).read_text().splitlines()]
    pdecode.enable_compilation_cache()
    lm = pdecode.load(report.SMALL, dtype="float32")
    untrained = lm.replace(model=with_arrays(*split_model(lm.model, pdecode.Training(gated=True, block_size=SIZE))))
    rows = []
    for branches in (0, 3):
        width = SIZE + (SIZE * branches or 1)
        recycling, expected = tokens_per_pass(lm, pdecode.Recycling(width), prompts)
        blocks, tokens = tokens_per_pass(untrained, pdecode.SetBlock(branches=branches), prompts)
        rows.append((width, recycling, blocks, f"{blocks / recycling:.3f}", sum(map(list.__eq__, tokens, expected))))
    report.print_table(["width", "recycling", "untrained blocks", "ratio", f"same tokens, of {len(prompts)}"], rows)


if __name__ == "__main__":
    main()
