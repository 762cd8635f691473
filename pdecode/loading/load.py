"""`pdecode.load`: a hub name, a Hugging Face folder or a pdecode folder becomes a model on the devices."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from jax.sharding import Mesh

from pallas_kernels.launch import round_up
from pdecode.checks import check_choice
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.methods.recycling import Recycling
from pdecode.errors import CheckpointError, SettingError
from pdecode.loading import draft_formats, drafts, folders, own_drafts, peft
from pdecode.loading.description import is_base_of, matrix_type, restored_plan, restored_source
from pdecode.loading.families import family_of, read_config
from pdecode.loading.files import ADAPTER_FILES, read_json, read_model_config
from pdecode.loading.hub import find_folder, pinned
from pdecode.loading.identity import Source, hash_array, hash_samples, identity_of, joined, sample
from pdecode.loading.judging import Judged, expected_plan, judge_draft, judge_model
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.places import Location, folder_at, is_url
from pdecode.loading.quantised_files import Codes, scheme_of
from pdecode.loading.storage import check_room, choose_storage, for_checkpoint
from pdecode.loading.tensors import FLOAT_TYPES, Tensor, list_tensors
from pdecode.loading.tokenizer import load_tokenizer, with_its_end_token
from pdecode.loading.weights import fill, match_model
from pdecode.models import Config, Draft, Transformer
from pdecode.models.adapter import Adaptation, adapter_arrays, has_lora
from pdecode.models.blueprint import Storage, blueprint, unquantized_arrays
from pdecode.models.matrix import named_arrays, with_arrays
from pdecode.models.quantized import GROUPS
from pdecode.models.sharding import axis_size, make_mesh


def load(
    name: Location,
    dtype: Any = "auto",
    mesh: Mesh | str | None = None,
    adapter: Location | None = None,
    *,
    weights: str = "auto",
    kernels: str = "auto",
    draft: Location | None = None,
    draft_weights: str = "auto",
    long_context: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | None = None,
) -> LanguageModel:
    """Loads a model. Code that comes with it is never run.

    `dtype` is the arithmetic's: "float32", "bfloat16", or "auto" for bfloat16 on TPUs and recent GPUs. `weights` is
    "int8" or "int4" for a smaller, lossy model, or "float32" for one to train. `kernels` names one implementation,
    which then runs or fails.

    `adapter` is a folder from `pdecode.train`, or a LoRA that PEFT wrote.

    `draft` names a smaller model with the same tokens, or a drafter that was trained for this one, or is "native" for
    a model's own. It makes decoding faster and cannot change the output, not even with `draft_weights="int8"`.

    `long_context` makes a model with LongRoPE encode every text as it does long ones, and lifts its context.

    `revision`, `subfolder` and `token` are the hub's, and apply to `name` alone.
    """
    name = pinned(name, revision, subfolder, token)
    storage = choose_storage(dtype, weights, kernels, make_mesh(mesh))
    check_choice("draft_weights", draft_weights, ("auto", *GROUPS))
    check_choice("long_context", long_context, (True, False))
    folder, extras = find_folder(name, weights=False), {"adapter": adapter, "drafter": draft}
    if (kind := str(folders.kind_of(folder))) in extras and extras[kind] is None:
        with folders.reading(folder, kind) as manifest:
            name, extras[kind] = manifest["base"]["name"], name
    elif adapter is None and (folder / peft.CONFIG).exists() and not (folder / "config.json").exists():
        name, extras["adapter"] = peft.base_of(folder), name
    adapter, draft = extras.values()
    if draft is None and draft_weights != "auto":
        raise SettingError("draft_weights needs a draft.")
    adapter_folder = None if adapter is None else _find_adapter(adapter)
    target, draft_storage = (
        judge_model(name, storage, long_context),
        choose_storage(storage.dtype, draft_weights, kernels, storage.mesh),
    )
    if draft is not None:
        with _serving(draft, name):
            judge_draft(draft, target, draft_storage)
    lm = _read(target, storage)
    lm = lm if adapter_folder is None else _with_adapter(lm, adapter_folder)
    if draft is not None:
        with _serving(draft, lm.name):
            lm = lm.replace(model=lm.model.replace(draft=_read_draft(lm, draft, target, draft_storage)))
        check_room(lm.model)
    for note in lm.notes:
        warnings.warn(note, stacklevel=2)
    return lm


@contextlib.contextmanager
def _serving(draft: Location, target: Location) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"The draft {draft} cannot serve {target}. {error}") from None


def _read(judged: Judged, storage: Storage) -> LanguageModel:
    (name, folder, hf, generation, _), config = judged, judged.plan.config
    if own := folders.kind_of(folder):
        folders.verify(folder := find_folder(name), "model")
    tokenizer = load_tokenizer(folder, family_of(hf).tokenizer)
    config = with_its_end_token(config, tokenizer)
    if own:
        model, source = _from_pdecode(folder, config, storage)
    else:
        config, checkpoint = match_model(family_of(hf), config, list_tensors(find_folder(name)), scheme_of(hf))
        storage = for_checkpoint(storage, checkpoint.matrix_type)
        model, source = _fill(storage.with_forms(blueprint(config, storage), checkpoint.forms), checkpoint.read)
    label = str(folder_at(name)) if is_url(name) or Path(name).expanduser().is_dir() else cast(str, name)
    return LanguageModel(model, tokenizer, label, hf, generation, source)


def _read_draft(lm: LanguageModel, name: Location, target: Judged, storage: Storage) -> Draft:
    if name == own_drafts.NATIVE:
        tensors = {} if folders.kind_of(folder := find_folder(target.name)) else list_tensors(folder)
        return own_drafts.native_head(lm, tensors, for_checkpoint(storage, matrix_type(lm.model.without_layers())))
    if folders.kind_of(folder := find_folder(name, weights=False)) == "drafter":
        return drafts.read_trained(find_folder(name), lm, for_checkpoint(storage, "bfloat16"))
    read = draft_formats.reader_of(hf := read_model_config(folder))
    if read is None and not own_drafts.is_assistant(hf):
        return drafts.small_model(lm, _read(judge_model(name, storage), storage))
    tensors = list_tensors(find_folder(name))
    storage = for_checkpoint(storage, _type_of_matrices(tensors))
    if read is None:
        return own_drafts.assistant(lm, hf, tensors, storage)
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    return drafts.read_published(draft_formats.Published(hf, tensors, lm.model, storage), read)


class Needs(NamedTuple):
    config: Config
    parts: dict[str, int]  # bytes on each device
    largest_batch: int | None


def memory_needed(folder: Path, rows: int, context: int, storage: Storage) -> Needs:
    """For `generate_batch`, whose automatic method has tables and narrows as rows are added. No weights are read."""
    hf = read_model_config(folder)
    config = read_config(hf, {})
    if context > config.context:
        raise SettingError(f"The context of {context} tokens is past the model's, {config.context}.")
    plan = _stored_plan(folder, config, storage)[0] if folders.kind_of(folder) else expected_plan(hf, config, storage)
    decoder = Decoder.assemble(plan, Recycling(1) if config.autoregressive else None, None, rows)
    footprint, shape = Footprint.of(decoder), Shape.fitting(decoder.method, 1, context - 1)
    rows = rows if rows == 1 else round_up(rows, axis_size(storage.mesh, "data"))
    return Needs(config, footprint.parts(rows, shape), footprint.largest_batch(shape))


def stored_type(name: Location) -> str:
    """The narrowest arithmetic type that holds a checkpoint's matrices exactly."""
    folder = find_folder(name, weights=False)
    if folders.kind_of(folder):
        return "bfloat16" if read_json(folder / folders.MANIFEST).get("weights") == "bfloat16" else "float32"
    return _type_of_matrices(list_tensors(find_folder(name)))


def _type_of_matrices(tensors: Mapping[str, Tensor]) -> str:
    wide = FLOAT_TYPES - {"bfloat16"}
    return "float32" if any(x.dtype in wide for x in tensors.values() if len(x.shape) in (2, 3)) else "bfloat16"


def _fill(plan: Transformer, read: Callable[[str], Any]) -> tuple[Transformer, Source]:
    """Reads the weights into the plan. Those that are quantised on the way are hashed now, since they will be gone."""
    check_room(plan)
    samples, hashes, added, quantises = {}, {}, adapter_arrays(plan), plan.embedding.scale is not None

    def read_and_hash(name: str) -> Any:
        array = read(name)
        if name not in added:
            samples[name] = sample(array.weight if isinstance(array, Codes) else array).copy()
            if quantises:
                hashes[name] = hash_array(array)
        return array

    model = fill(plan, read_and_hash)
    identities = (joined(hashes), identity_of(model)) if quantises else ()
    return model, Source(hash_samples(samples), *identities)


def _stored_plan(folder: Path, config: Config, storage: Storage) -> tuple[Transformer, str, Source]:
    """Of a pdecode folder: the model without its values, the type of the stored matrices, and their source."""
    with folders.reading(folder, "model") as manifest:
        stored = manifest["weights"]
        if stored in GROUPS:
            if storage.weights in GROUPS.keys() - {stored} or storage.wide:
                raise SettingError(f"{folder} holds {stored} weights. For {storage.weights}, load the full ones.")
            storage = dataclasses.replace(storage, weights=stored, grouped=manifest.get("grouped", False))
        return restored_plan(manifest, config, for_checkpoint(storage, stored)), stored, restored_source(manifest)


def _from_pdecode(folder: Path, config: Config, storage: Storage) -> tuple[Transformer, Source]:
    plan, stored, source = _stored_plan(folder, config, storage)
    if storage.weights in GROUPS and stored not in GROUPS:
        targets = unquantized_arrays(plan)
        return _fill(plan, lambda name: folders.read_arrays(folder, {name: targets[name]}, on_host=True)[name])
    check_room(plan)
    return with_arrays(plan, folders.read_arrays(folder, named_arrays(plan))), source


def _find_adapter(name: Location) -> Path:
    on_hub = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists()
    folder = find_folder(name, weights=False) if on_hub else folder_at(name).fetch()
    if not folder.is_dir():
        raise CheckpointError(f"The adapter folder {folder} does not exist.")
    if (folder / peft.CONFIG).exists():
        peft.read_settings(folder)
        return find_folder(name, files=ADAPTER_FILES)
    if folders.kind_of(folder) == "model":
        raise CheckpointError(f"{folder} is a whole model, not an adapter. Load it as the model.")
    folders.verify(folder, "adapter")
    return folder


def _with_adapter(lm: LanguageModel, folder: Path) -> LanguageModel:
    if (folder / peft.CONFIG).exists():
        return peft.with_peft(lm, folder)
    with folders.reading(folder, "adapter") as manifest:
        if has_lora(lm.model) or not is_base_of(lm, manifest):
            raise CheckpointError(f"The adapter {folder} was trained on {manifest['base']['name']}, not on {lm.name}.")
        plan = Adaptation(**manifest["adaptation"]).attach(lm.model)
    return lm.replace(model=with_arrays(plan, folders.read_arrays(folder, adapter_arrays(plan))))
