"""`pdecode train`."""

from typing import Annotated, Any

from typer import Argument, Option

import pdecode
from pdecode.cli import flags
from pdecode.training.settings import Training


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
    steps: Annotated[int, Option(help="Optimiser steps.")] = Training.steps,
    batch_size: Annotated[int, Option(help="Examples in each forward pass.")] = Training.batch_size,
    accumulate: Annotated[int, Option(help="Passes in each step.")] = Training.accumulate,
    learning_rate: Annotated[
        float | None, Option(help="The peak.  [default: 1e-3; 2e-5 with --rank 0; 0.01 with --drafter]")
    ] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    remat: Annotated[bool, Option("--remat", help="Recompute layers in the backward pass, to save memory.")] = False,
    save_every: Annotated[int, Option(help="Steps between checkpoints.")] = Training.save_every,
    max_length: Annotated[int, Option(help="Tokens in an example.")] = Training.max_length,
    answer_tokens: Annotated[int, Option(help="For the model's own answers.")] = Training.answer_tokens,
    validation: Annotated[float, Option(help="The share of examples held out.")] = Training.validation,
    rank: Annotated[int, Option(help="Of the LoRA; 0 trains every weight.")] = Training.rank,
    gated: Annotated[
        bool | None,
        Option("--gated/--no-gated", help="Leave the causal model untouched. The default for bare prompts."),
    ] = None,
    block_size: Annotated[
        int, Option(help="The block that set-block will use, or a draft and its root.")
    ] = Training.block_size,
    block_sizes: Annotated[tuple[int, int], Option(help="The range trained on.")] = Training.block_sizes,
    all_masked: Annotated[float, Option(help="The share of fully masked copies.")] = Training.all_masked,
    copies: Annotated[int, Option(help="Noised copies of each answer.")] = Training.copies,
    mask_token: Annotated[int | None, Option(help="A token whose embedding the mask starts from.")] = None,
    anchored: Annotated[bool, Option("--anchored", help="Tell each mask about the text on its left.")] = False,
    hedged: Annotated[bool, Option("--hedged", help="Keep unverified blocks from guessing past a hard word.")] = False,
    drafter: Annotated[str | None, Option(help="eagle3 or dflash: train a drafter for --draft instead.")] = None,
    draft_vocab: Annotated[int, Option(help="The tokens that it guesses among.")] = Training.draft_vocab,
    draft_layers: Annotated[int | None, Option(help="Of a DFlash.  [default: up to 5]")] = None,
    draft_window: Annotated[int | None, Option(help="The tokens that it looks back.  [default: all]")] = None,
    anchors: Annotated[int, Option(help="Places in an answer that it drafts from.")] = Training.anchors,
) -> None:
    """Teach a model set block decoding, or train a drafter. The same command resumes a run that was killed."""
    given = dict(locals())
    from pdecode.cli.display import note
    from pdecode.files import expand
    from pdecode.training.loop import described

    def report(entry: dict[str, Any]) -> None:
        parts = [f"{name} {described(entry[name])}" for name in ("training", "validation") if entry[name]]
        note(f"Step {entry['step']}: {'; '.join(parts)}")

    settings = {name: given[name] for name in Training.__dataclass_fields__ if given.get(name) is not None}
    Training(**settings)
    expand(data)
    pdecode.enable_compilation_cache()
    pdecode.train(flags.load_model(given), data, out, report=report, encoding=encoding, **settings)
    note(f"Wrote {out}.")
