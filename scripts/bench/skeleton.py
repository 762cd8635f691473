"""Skeletons against normal answers, and the router. `skeleton.py LABELLED_QUESTIONS ANSWERS.json`"""

import json
import sys
from pathlib import Path

import numpy as np
import report

import pdecode
from pdecode.bench.methods import Entrant, compare
from pdecode.skeleton.router import suits_skeleton

LIMIT = 384
EXTRA = "How can I sleep better?"  # answered for the comparison of quality, and not timed


def main() -> None:
    report.print_machine()
    pdecode.enable_compilation_cache()
    labelled = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    print(f"Router: {sum(suits_skeleton(r['prompt']) == r['suits_skeleton'] for r in labelled)} of {len(labelled)}.")
    questions = [row["prompt"] for row in labelled if row["suits_skeleton"]]
    lm, plain = pdecode.load(report.LARGER, dtype="float32"), pdecode.Autoregressive()
    skeleton = {"skeleton": pdecode.Skeleton(), "max_new_tokens": LIMIT}
    entrants = {
        "normal": Entrant(lm, method=plain, max_new_tokens=LIMIT),
        "skeleton": Entrant(lm, method=plain, **skeleton),
        "skeleton, drafting": Entrant(lm, method=pdecode.Recycling(2), **skeleton),
    }
    compare(entrants, questions)
    rows = []
    for name, entrant in entrants.items():
        stats = [result.stats for result in entrant.measurement.results]
        tokens, seconds = sum(s.new_tokens for s in stats), sum(s.prefill_seconds + s.decode_seconds for s in stats)
        rows.append(
            (
                name,
                tokens / sum(s.forward_passes for s in stats),
                tokens / seconds,
                seconds / len(stats),
                tokens / len(stats),
            )
        )
    report.print_table([f"{len(questions)} questions", "tokens per pass", "tokens/s", "seconds", "tokens"], rows)

    normal, outlined = (entrants[name].measurement.results for name in ("normal", "skeleton"))
    bodies = [[point.text[len(point.title) + 1 :].strip() for point in result.points] for result in outlined]
    total = sum(map(len, bodies))
    print(
        f"{total} points; {sum(not own for own in bodies)} answers without a skeleton; "
        f"empty {sum(own.count('') for own in bodies) / total:.1%}, "
        f"repeated {1 - sum(len(set(own)) for own in bodies) / total:.1%}, "
        f"cut off {np.mean([p.finish_reason == 'length' for r in outlined for p in r.points]):.1%}; "
        f"{sum(r.finish_reason == 'length' for r in normal)} normal answers met their limit"
    )
    answers = [{"question": q, "normal": a.text, "skeleton": b.text} for q, a, b in zip(questions, normal, outlined)]
    a, b = (pdecode.generate(lm, EXTRA, method=plain, **options) for options in ({"max_new_tokens": LIMIT}, skeleton))
    answers.append({"question": EXTRA, "normal": a.text, "skeleton": b.text})
    Path(sys.argv[2]).write_text(json.dumps(answers, indent=1))


if __name__ == "__main__":
    main()
