"""`pdecode convert`."""

from typing import Annotated

from typer import Argument, Option

import pdecode
from pdecode.cli import flags


def convert(
    model: Annotated[str, Argument(help="A hub name, a Hugging Face folder or a pdecode folder.")],
    folder: Annotated[str, Argument(help="A new folder to write.")],
    to: Annotated[str, Option(help="orbax, or hf for what transformers loads.")] = "orbax",
    dtype: Annotated[str, Option(help="auto keeps the checkpoint's values; bfloat16 rounds them.")] = "auto",
    weights: flags.Weights = "auto",
    adapter: flags.Adapter = None,
    mesh: flags.Mesh = None,
    revision: flags.Revision = None,
) -> None:
    """Convert a model to Orbax, with its config and tokenizer; or back to Hugging Face, with a LoRA merged."""
    from pdecode.checks import check_choice
    from pdecode.cli.display import note
    from pdecode.loading.checkpoint.hub import find_folder, pinned
    from pdecode.loading.load import stored_type
    from pdecode.loading.storage import folder_at
    from pdecode.loading.stored.folders import kind_of

    check_choice("--to", to, ("orbax", "hf"))
    folder_at(folder).check_free()
    source = pinned(model, revision)
    if kind_of(find_folder(source, weights=False)) == "drafter":
        raise pdecode.CheckpointError(f"{model} holds a drafter, and only a model can be converted. Use it as --draft.")
    dtype = stored_type(source) if dtype == "auto" else dtype
    pdecode.save(pdecode.load(source, dtype, mesh, adapter, weights=weights), folder, to=to)
    note(f"Wrote {folder}.")
