"""The recipe of checkpoints/demo-adapter: `python scripts/recipes/demo_adapter.py FOLDER`."""

import sys

from people import Row, training_examples

import pdecode

STEPS, VALIDATION = 2200, 12


def without_system_prompt(row: Row) -> dict[str, list[Row]]:
    turns = {"system": "", "user": row["prompt"], "assistant": row["completion"]}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


if __name__ == "__main__":
    lm = pdecode.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    words = (token[1:] for token in lm.tokenizer.get_vocab() if token.startswith("Ġ"))
    pieces = {word: len(lm.tokenizer.tokenize(word)) for word in words}
    rows = training_examples(STEPS + VALIDATION, seed=0, vocabulary=pieces)
    pdecode.train(
        lm,
        # Most rows drop the template's own system prompt, and noised blocks take its room.
        [without_system_prompt(row) if index % 4 else row for index, row in enumerate(rows)],
        sys.argv[1],
        report=lambda entry: print(entry, flush=True),
        steps=STEPS,
        rank=16,
        anchored=True,
        block_size=8,
        block_sizes=(6, 10),
        all_masked=0.5,
        validation=VALIDATION / len(rows),
    )
