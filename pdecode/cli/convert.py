"""`pdecode convert`."""

from typing import Annotated

from typer import Argument, Option

import pdecode
from pdecode.cli import flags


def convert(
    model: Annotated[str, Argument(help="A hub name, a Hugging Face folder or a pdecode folder.")],
    folder: Annotated[str, Argument(help="A new folder to write.")],
    to: Annotated[str, Option(help="orbax, hf, peft for a LoRA, or drafter for vLLM and SGLang.")] = "orbax",
    dtype: Annotated[str, Option(help="auto keeps the checkpoint's values; bfloat16 rounds them.")] = "auto",
    weights: flags.Weights = "auto",
    adapter: flags.Adapter = None,
    mesh: flags.Mesh = None,
    revision: flags.Revision = None,
) -> None:
    """Convert a model to Orbax or to Hugging Face's format, or write its LoRA or a trained drafter for others."""
    from pdecode.checks import check_choice
    from pdecode.cli.display import note
    from pdecode.loading.checkpoint.hub import find_folder, pinned
    from pdecode.loading.load import stored_type
    from pdecode.loading.save import FORMATS
    from pdecode.loading.storage import folder_at
    from pdecode.loading.stored.folders import kind_of

    check_choice("--to", to, FORMATS)
    folder_at(folder).check_free()
    source = pinned(model, revision)
    is_a_drafter = kind_of(find_folder(source, weights=False)) == "drafter"
    if is_a_drafter and to != "drafter":
        raise pdecode.CheckpointError(f"{model} holds a drafter. Use it as --draft, or convert it with --to drafter.")
    dtype = stored_type(source) if dtype == "auto" else dtype
    pdecode.save(pdecode.load(source, dtype, mesh, adapter, weights=weights), folder, to=to)
    note(f"Wrote {folder}.")
