"""`pdecode train`."""

from typing import Annotated, Any

from typer import Argument, Option

import pdecode
from pdecode.cli import flags


def train(
    data: Annotated[str, Argument(help="JSONL rows of text, of prompt with or without completion, or of messages.")],
    out: Annotated[str, Option(help="A new folder for the adapter or drafter, or for the whole model with --rank 0.")],
    encoding: flags.Encoding = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    revision: flags.Revision = None,
    adapter: Annotated[str | None, Option(help="An adapter to train further, or to train a drafter for.")] = None,
    dtype: flags.Dtype = "auto",
    weights: flags.Weights = "auto",
    mesh: flags.Mesh = None,
    steps: Annotated[int | None, Option(help="Optimiser steps.  [default: 1000]")] = None,
    batch_size: Annotated[int | None, Option(help="Examples in each forward pass.  [default: 1]")] = None,
    accumulate: Annotated[int | None, Option(help="Passes in each step.  [default: 1]")] = None,
    learning_rate: Annotated[
        float | None, Option(help="The peak.  [default: 1e-3; 2e-5 with --rank 0; 0.01 with --drafter]")
    ] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    remat: Annotated[bool, Option("--remat", help="Recompute layers in the backward pass, to save memory.")] = False,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.  [default: 200]")] = None,
    max_length: Annotated[int | None, Option(help="Tokens in an example.  [default: 1024]")] = None,
    answer_tokens: Annotated[int | None, Option(help="For the model's own answers.  [default: 128]")] = None,
    validation: Annotated[float | None, Option(help="The share of examples held out.  [default: 0.02]")] = None,
    rank: Annotated[int | None, Option(help="Of the LoRA; 0 trains every weight.  [default: 8]")] = None,
    gated: Annotated[
        bool | None,
        Option("--gated/--no-gated", help="Leave the causal model untouched. The default for bare prompts."),
    ] = None,
    block_size: Annotated[
        int | None, Option(help="The block that set-block will use, or a draft and its root.  [default: 8]")
    ] = None,
    block_sizes: Annotated[tuple[int, int] | None, Option(help="The range trained on.  [default: 2 16]")] = None,
    all_masked: Annotated[float | None, Option(help="The share of fully masked copies.  [default: 0]")] = None,
    copies: Annotated[int | None, Option(help="Noised copies of each answer.  [default: 1]")] = None,
    mask_token: Annotated[int | None, Option(help="A token whose embedding the mask starts from.")] = None,
    anchored: Annotated[bool, Option("--anchored", help="Tell each mask about the text on its left.")] = False,
    hedged: Annotated[bool, Option("--hedged", help="Keep unverified blocks from guessing past a hard word.")] = False,
    drafter: Annotated[str | None, Option(help="eagle3 or dflash: train a drafter for --draft instead.")] = None,
    draft_vocab: Annotated[int | None, Option(help="The tokens that it guesses among.  [default: 32000]")] = None,
    draft_layers: Annotated[int | None, Option(help="Of a DFlash.  [default: up to 5]")] = None,
    draft_window: Annotated[int | None, Option(help="The tokens that it looks back.  [default: all]")] = None,
    anchors: Annotated[int | None, Option(help="Places in an answer that it drafts from.  [default: 128]")] = None,
) -> None:
    """Teach a model set block decoding, or train a drafter. The same command resumes a run that was killed."""
    given = dict(locals())
    from pdecode.cli.display import note
    from pdecode.files import expand
    from pdecode.training.loop import described

    def report(entry: dict[str, Any]) -> None:
        parts = [f"{name} {described(entry[name])}" for name in ("training", "validation") if entry[name]]
        note(f"Step {entry['step']}: {'; '.join(parts)}")

    settings = {name: given[name] for name in pdecode.Training.__dataclass_fields__ if given.get(name) is not None}
    pdecode.Training(**settings)
    expand(data)
    pdecode.train(flags.load_model(given), data, out, report=report, encoding=encoding, **settings)
    note(f"Wrote {out}.")
