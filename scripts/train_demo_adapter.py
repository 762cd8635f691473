"""The recipe of checkpoints/demo-adapter: `python scripts/train_demo_adapter.py FOLDER`."""

import sys

from people import examples

import pdecode

STEPS = 2400

if __name__ == "__main__":
    pdecode.train(
        pdecode.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"),
        examples(STEPS + 32, seed=0, held_out=False),
        sys.argv[1],
        report=lambda entry: print(entry, flush=True),
        steps=STEPS,
        rank=16,
        learning_rate=8e-4,
        block_size=8,
        block_sizes=(6, 12),
        all_masked=0.3,
        copies=2,
        validation=0.01,
        save_every=250,
    )
