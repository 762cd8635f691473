"""The routers, and skeletons against normal answers. `skeleton.py LABELLED_QUESTIONS FOLDER`

The folder gets each question's two answers in a drawn order, for a blind comparison, and the key in a file apart.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import report

import pdecode
from pdecode.skeleton.router import suits_skeleton

LIMIT, TIMED = 512, 2
EXTRA = "How can I sleep better?"  # which makes the 19 suited questions of the benchmark's file 20


def routers(lm: pdecode.LanguageModel, labelled: list[dict[str, Any]]) -> None:
    skeleton = pdecode.Skeleton("model", max_points=2, outline_prompt="{question}")  # only the choice is wanted
    results = pdecode.generate_batch(lm, [row["prompt"] for row in labelled], skeleton=skeleton, max_new_tokens=1)
    choices = {
        "auto": [suits_skeleton(row["prompt"]) for row in labelled],
        "model": [not any("router" in note for note in result.notes) for result in results],
    }
    rows = [(name, sum(x == row["suits_skeleton"] for x, row in zip(own, labelled))) for name, own in choices.items()]
    report.print_table(["router", f"agrees, of {len(labelled)}"], rows)


def main() -> None:
    report.print_machine()
    pdecode.enable_compilation_cache()
    labelled, folder = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()], Path(sys.argv[2])
    lm = pdecode.load("HuggingFaceTB/SmolLM2-1.7B-Instruct", dtype="float32")
    routers(lm, labelled)

    questions, answers, rows = [row["prompt"] for row in labelled if row["suits_skeleton"]] + [EXTRA], {}, []
    for name, skeleton in (("normal", None), ("skeleton", pdecode.Skeleton())):
        options = {"method": pdecode.Autoregressive(), "skeleton": skeleton, "max_new_tokens": LIMIT}
        answers[name] = results = pdecode.generate_batch(lm, questions, batch_size=32, **options)
        alone = [pdecode.generate(lm, question, **options).stats for question in questions[:TIMED]]
        tokens, passes = (sum(getattr(x.stats, own) for x in results) for own in ("new_tokens", "forward_passes"))
        speed = sum(x.new_tokens for x in alone) / sum(x.prefill_seconds + x.decode_seconds for x in alone)
        rows.append((name, tokens / passes, tokens / len(results), speed))
    report.print_table([f"{len(questions)} questions", "tokens per pass", "tokens", f"tokens/s on {TIMED}"], rows)
    points = [point for result in answers["skeleton"] for point in result.points]
    print(
        f"{len(points)} points: {sum(bool(point.after) for point in points)} depend on others, "
        f"{sum(point.finish_reason == 'length' for point in points)} met their limit, and "
        f"{sum('repeated' in note for result in answers['skeleton'] for note in result.notes)} were cut as repeats"
    )

    orders = [random.sample(list(answers), 2) for _ in questions]
    pairs = [
        {"question": question, "A": answers[a][at].text, "B": answers[b][at].text}
        for at, (question, (a, b)) in enumerate(zip(questions, orders))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pairs.json").write_text(json.dumps(pairs, indent=1))
    (folder / "key.json").write_text(json.dumps(orders))


if __name__ == "__main__":
    main()
