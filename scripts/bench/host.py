"""The host's own costs: turning a stream into text, and checking a stored model."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import report

import pdecode
from pdecode.bench.steps import best_seconds
from pdecode.decoding.state import Status
from pdecode.loading import folders
from pdecode.text.programs import Report
from pdecode.text.requests import make_request
from pdecode.text.slot import Slot


def stream_seconds(lm: pdecode.LanguageModel, count: int) -> float:
    """What the host does for a stream with a stop string, told of one token at each pass. No model runs."""
    text = (Path(__file__).parents[2] / "LICENSE").read_text() + "潮汐 😀"
    tokens = np.resize(lm.tokenizer.encode(text), (1, count))
    request = make_request(lm, "Go on.", pdecode.Options(max_new_tokens=count, stop="never said"), 0)
    nothing = Report(*[np.zeros((1, count), np.int32)] * len(Report._fields))
    nothing = nothing._replace(tokens=tokens, passes=[count], tally=[[0]] * 3)

    def stream() -> None:
        slot = Slot(lm, request, "", streams=True)
        for produced in range(1, count + 1):
            status = Status.LENGTH if produced == count else Status.RUNNING
            list(slot.update(nothing._replace(produced=[produced], status=[status]), 0))
        assert isinstance(slot.outcome, pdecode.Result) and len(slot.outcome.tokens) == count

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


if __name__ == "__main__":
    main()
