"""The host's own costs: turning a stream into text, checking a stored model, and hashing a model's weights."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import report

import pdecode
from pdecode.bench.steps import best_seconds
from pdecode.decoding.state import Status
from pdecode.engine.progress import Progress
from pdecode.engine.runner import Gain
from pdecode.loading import folders
from pdecode.loading.identity import identity_of
from pdecode.text.query import make_query
from pdecode.text.results import Event


def stream_seconds(lm: pdecode.LanguageModel, count: int) -> float:
    """What the host does for a stream with a stop string, told of one token at each pass. No model runs."""
    text = (Path(__file__).parents[2] / "LICENSE").read_text() + "潮汐 😀"
    tokens = np.resize(lm.tokenizer.encode(text), count).tolist()
    query = make_query(lm, "Go on.", pdecode.Options(max_new_tokens=count, stop="never said"))

    def stream() -> None:
        events: list[Event] = []
        progress = Progress(lm, query, events.append, lambda: True)
        for passes, token in enumerate(tokens, 1):
            status = Status.LENGTH if passes == count else Status.RUNNING
            progress.update(Gain(status, passes, 0, [token], np.zeros((1, 1)), [passes], np.zeros(3)))
        progress.conclude("", 0)
        assert isinstance(events[-1], pdecode.Result) and len(events[-1].tokens) == count

    return best_seconds(stream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMALL)
    report.print_machine()
    lm = pdecode.load(parser.parse_args().model)
    report.print_table(["tokens", "milliseconds"], [(n, 1e3 * stream_seconds(lm, n)) for n in (400, 4000)])
    with tempfile.TemporaryDirectory() as scratch:
        pdecode.save(lm, folder := Path(scratch, "model"))
        loading = best_seconds(lambda: pdecode.load(folder).model)
        checking = best_seconds(lambda: folders.verify(folder, "model"))
    added = f"{checking / (loading - checking):.1%}"
    report.print_table(["loading, seconds", "of which checking", "added"], [(loading, checking, added)])
    quantising = best_seconds(lambda: pdecode.load(lm.name, weights="int8").model)
    small = pdecode.load(lm.name, weights="int8").model
    full, narrow = best_seconds(lambda: identity_of(lm.model)), best_seconds(lambda: identity_of(small))
    report.print_table(
        ["identity, seconds", "loading as int8", "of which hashing"], [(full, quantising, full + narrow)]
    )


if __name__ == "__main__":
    main()
