"""The recipe of checkpoints/smollm2-135m-eagle3: `python scripts/recipes/small_drafter.py FOLDER`.

The model writes its own prompts, as in Magpie (arXiv 2406.08464): it is sampled from the start of a user's turn. So the
recipe needs no data set, and sees no benchmark.
"""

import sys

import pdecode

PROMPTS = 5000
# Left alone, the model asks nearly always for advice. These beginnings bring in other kinds of request.
OPENINGS = (
    *[""] * 6,
    *("What", "What is", "Who", "When", "Where", "Why", "How", "How many", "Which", "Is", "Tell me", "Give me"),
    *("Explain", "Describe", "Compare", "List", "Define", "Suggest", "Imagine", "Pretend", "Create", "Draft"),
    *("Write a", "Write a short", "Write a Python", "Implement", "Solve", "Calculate", "If a", "A store", "Tom"),
    *("Translate", "Rewrite", "Summarize", "According to", "In the", "The", "Given the", "Read this:", "Hi"),
)


def own_prompts(lm: pdecode.LanguageModel) -> list[str]:
    turn = lm.tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False).partition("\0")[0]
    openings = [OPENINGS[index % len(OPENINGS)] for index in range(PROMPTS)]
    sampling = pdecode.Sampling(temperature=1.0, top_p=0.95)
    options = {"raw": True, "sampling": sampling, "max_new_tokens": 64, "seed": 0, "batch_size": 64}
    results = pdecode.generate_batch(lm, [turn + opening for opening in openings], **options)
    return list(dict.fromkeys((opening + result.text).strip() or "Hello" for opening, result in zip(openings, results)))


SETTINGS = {"drafter": "eagle3", "steps": 1200, "batch_size": 4, "block_size": 3}
SETTINGS |= {"draft_vocab": 8192, "draft_window": 64}  # with a window, long texts look like the short ones that it saw

if __name__ == "__main__":
    lm = pdecode.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    rows = [{"prompt": prompt} for prompt in own_prompts(lm)]
    pdecode.train(lm, rows, sys.argv[1], report=lambda entry: print(entry, flush=True), **SETTINGS)
