"""`pdecode.load`: a hub name, a Hugging Face folder or a pdecode folder becomes a model on the devices."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from jax.sharding import Mesh

from pallas_kernels.launch import round_up
from pdecode.background import in_background
from pdecode.checks import check_choice
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.invariance import with_invariance
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.methods.recycling import Recycling
from pdecode.errors import CheckpointError, SettingError, prefixed
from pdecode.loading import peft
from pdecode.loading.checkpoint.files import ADAPTER_FILES, read_json, read_model_config
from pdecode.loading.checkpoint.hub import find_folder, pinned
from pdecode.loading.checkpoint.judging import Judged, expected_plan, judge_draft, judge_model
from pdecode.loading.checkpoint.tensors import FLOAT_TYPES, Tensor, list_tensors
from pdecode.loading.checkpoint.weights import fill, match_model
from pdecode.loading.drafters import bundled, formats, reading
from pdecode.loading.families import family_of, read_config
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.placement import check_room, choose_placement, for_checkpoint
from pdecode.loading.quantization.readers import Codes
from pdecode.loading.quantization.schemes import scheme_of
from pdecode.loading.storage import Location, folder_at, is_url
from pdecode.loading.stored import folders
from pdecode.loading.stored.description import is_base_of, matrix_type, restored_plan, restored_source
from pdecode.loading.stored.identity import Source, hash_array, hash_samples, identity_of, joined, sample
from pdecode.loading.tokenizer import load_tokenizer, with_its_end_token
from pdecode.loading.tokenizer_class import import_class_for
from pdecode.models import Draft, ModelConfig, Placement, Transformer, abstract_model, unquantized_arrays
from pdecode.models.adapter import Adaptation, adapter_arrays, has_lora
from pdecode.models.names import named_arrays, with_arrays
from pdecode.models.placement import with_fp8_inputs
from pdecode.ops import GROUPS, Backend
from pdecode.program_cache import ahead
from pdecode.sharding import axis_size, make_mesh


def load(
    name: Location,
    dtype: Any = "auto",
    mesh: Mesh | str | None = None,
    adapter: Location | None = None,
    *,
    weights: str = "auto",
    activations: str = "auto",
    cache_dtype: str = "auto",
    kernels: str = "auto",
    invariant: bool | None = None,
    draft: Location | None = None,
    draft_weights: str = "auto",
    long_context: bool = False,
    routing: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | None = None,
) -> LanguageModel:
    """Loads a model and its tokenizer. Code that comes with a model is never run.

    Args:
        name: A hub name, or the path or URL of a Hugging Face folder or a pdecode folder.
        dtype: The type of the arithmetic: "float32", "bfloat16", or "auto", which is bfloat16 on TPUs and on GPUs from
            Ampere. Logits are always float32.
        mesh: A `jax.sharding.Mesh`, or a string such as "data=2,model=4". The axes are `data`, `model` and `tree`.
        adapter: A folder from `train`, or a LoRA that PEFT wrote.
        weights: "int8" or "int4" quantises the matrices as they are read. "float32" keeps them wide, for training. With
            "auto" and the CPU kernels, bfloat16 weights stay so under float32 arithmetic, which loses nothing.
        activations: "fp8" rounds each token to fp8 before it meets a checkpoint's fp8 weights, at every batch size.
            That is lossy, and lets a GPU from Ada on multiply twice as fast. Experts are left out.
        cache_dtype: "fp8" rounds keys and values to one byte each, which is lossy. "auto" is the arithmetic's type.
        kernels: "auto", or one back end, which then runs or fails: "xla", "native", "tpu", "jax-tpu", "mosaic",
            "triton", "cudnn", or "gpu" for the first of Mosaic and Triton that fits. "tpu-interpret", "gpu-interpret"
            (Triton's kernels) and "mosaic-interpret" run the kernels slowly on any device.
        invariant: True makes a token's logits the same bits in any batch, tree or chunk, and refuses a model or a
            device that cannot promise it. False allows any back end. By default an accelerator is invariant where its
            tuning shows that this costs under 5%. The CPU's kernels are invariant in any case.
        draft: A smaller model with the same tokens, a drafter that was trained for this one, or "native" for the
            model's own multi-token prediction (MTP) head. It cannot change the output.
        draft_weights: The draft's own `weights`.
        long_context: Makes a model with LongRoPE encode every text as it does long ones, and lifts its context.
        routing: Makes a model with experts record which of them each token was sent to, for `score` to replay.
        revision: The hub's, as in transformers. Like the next two, it applies to `name` alone.
        subfolder: A folder inside the repository.
        token: The hub's access token.

    Returns:
        The model with its tokenizer.

    Raises:
        CheckpointError: Something cannot be found, is damaged or is not supported. That is told from the configuration
            and the index, before weights are fetched, wherever it can be.
        SettingError: An argument is out of range, or the weights cannot fit in memory.
    """
    name = pinned(name, revision, subfolder, token)
    placement = choose_placement(dtype, weights, kernels, make_mesh(mesh), cache_dtype=cache_dtype)
    check_choice("activations", activations, ("auto", "fp8"))
    check_choice("draft_weights", draft_weights, ("auto", *GROUPS))
    check_choice("invariant", invariant, (None, True, False))
    check_choice("long_context", long_context, (True, False))
    check_choice("routing", routing, (True, False))
    in_background(Backend(kernels, placement.device).summary)  # On a CPU, this builds its kernels.
    folder, extras = find_folder(name, weights=False), {"adapter": adapter, "drafter": draft}
    importing = in_background(import_class_for, folder)
    if (kind := str(folders.kind_of(folder))) in extras and extras[kind] is None:
        with folders.reading(folder, kind) as manifest:
            name, extras[kind] = manifest["base"]["name"], name
    elif adapter is None and (folder / peft.CONFIG).exists() and not (folder / "config.json").exists():
        name, extras["adapter"] = peft.base_of(folder), name
    adapter, draft = extras.values()
    if draft is None and draft_weights != "auto":
        raise SettingError("draft_weights needs a draft.")
    adapter_folder = None if adapter is None else find_adapter(adapter)
    target = judge_model(name, placement, long_context)
    if activations == "fp8" and scheme_of(target.hf) is None:
        with_fp8_inputs(target.plan)  # This refuses it before any weights are fetched.
    if routing and not (target.plan.config.num_moe_layers and target.plan.config.autoregressive):
        raise SettingError("routing=True needs a causal model with experts.")
    draft_storage = choose_placement(placement.dtype, draft_weights, kernels, placement.mesh)
    if draft is not None:
        with _serving(draft, name):
            judge_draft(draft, target, draft_storage)
    ahead.start(target.plan)
    importing.result()
    lm = _read(target, placement)
    lm = lm if adapter_folder is None else _with_adapter(lm, adapter_folder)
    lm = lm.replace(model=with_fp8_inputs(lm.model)) if activations == "fp8" else lm
    lm = lm.replace(model=with_invariance(lm.model, invariant))
    lm = lm.replace(model=lm.model.with_routing()) if routing else lm
    if draft is not None:
        with _serving(draft, lm.name):
            lm = lm.replace(model=lm.model.replace(draft=_read_draft(lm, draft, target, draft_storage)))
        check_room(lm.model)
    for note in lm.notes:
        warnings.warn(note, stacklevel=2)
    return lm


def _serving(draft: Location, target: Location) -> contextlib.AbstractContextManager[None]:
    return prefixed(f"The draft {draft} cannot serve {target}.", CheckpointError)


def _read(judged: Judged, placement: Placement) -> LanguageModel:
    (name, folder, hf, generation, _), config = judged, judged.plan.config
    if own := folders.kind_of(folder):
        folders.verify(folder := find_folder(name), "model")
    tokenizer = load_tokenizer(folder, family_of(hf).tokenizer)
    config = with_its_end_token(config, tokenizer)
    if own:
        model, source = _from_pdecode(folder, config, placement)
    else:
        config, checkpoint = match_model(family_of(hf), config, list_tensors(find_folder(name)), scheme_of(hf))
        placement = for_checkpoint(placement, checkpoint.matrix_type)
        plan = placement.with_quantization(abstract_model(config, placement), checkpoint.quantization)
        model, source = _fill(plan, checkpoint.read)
    label = str(folder_at(name)) if is_url(name) or Path(name).expanduser().is_dir() else cast(str, name)
    return LanguageModel(model, tokenizer, label, hf, generation, source)


def _read_draft(lm: LanguageModel, name: Location, target: Judged, placement: Placement) -> Draft:
    if name == bundled.NATIVE:
        tensors = {} if folders.kind_of(folder := find_folder(target.name)) else list_tensors(folder)
        return bundled.native_head(lm, tensors, for_checkpoint(placement, matrix_type(lm.model.without_layers())))
    if folders.kind_of(folder := find_folder(name, weights=False)) == "drafter":
        return reading.read_trained(find_folder(name), lm, for_checkpoint(placement, "bfloat16"))
    read = formats.reader_of(hf := read_model_config(folder))
    if read is None and not bundled.is_assistant(hf):
        return reading.small_model(lm, _read(judge_model(name, placement), placement))
    tensors = list_tensors(find_folder(name))
    placement = for_checkpoint(placement, _type_of_matrices(tensors))
    if read is None:
        return bundled.assistant(lm, hf, tensors, placement)
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    return reading.read_published(formats.Published(hf, tensors, lm.model, placement), read)


class Needs(NamedTuple):
    config: ModelConfig
    parts: dict[str, int]  # bytes on each device
    largest_batch: int | None


def memory_needed(folder: Path, rows: int, context: int, placement: Placement) -> Needs:
    """Works out the memory for `generate_batch`, whose automatic method has tables and narrows as rows are added.

    No weights are read.
    """
    hf = read_model_config(folder)
    config = read_config(hf, {})
    if context > config.max_model_len:
        raise SettingError(f"The context of {context} tokens is past the model's, {config.max_model_len}.")
    stored = folders.kind_of(folder)
    plan = _stored_plan(folder, config, placement)[0] if stored else expected_plan(hf, config, placement)
    decoder = Decoder.assemble(plan, Recycling(1) if config.autoregressive else None, None, rows)
    footprint, shape = Footprint.of(decoder), Shape.fitting(decoder.method, 1, context - 1)
    rows = rows if rows == 1 else round_up(rows, axis_size(placement.mesh, "data"))
    return Needs(config, footprint.parts(rows, shape), footprint.largest_batch(shape))


def stored_type(name: Location) -> str:
    """Returns the narrowest arithmetic type that holds a checkpoint's matrices exactly."""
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


def _stored_plan(folder: Path, config: ModelConfig, placement: Placement) -> tuple[Transformer, str, Source]:
    """Returns a pdecode folder's model without its values, the type of its stored matrices, and their source."""
    with folders.reading(folder, "model") as manifest:
        stored = manifest["weights"]
        if stored in GROUPS:
            if placement.weights in GROUPS.keys() - {stored} or placement.wide:
                raise SettingError(f"{folder} holds {stored} weights. For {placement.weights}, load the full ones.")
            placement = dataclasses.replace(placement, weights=stored, grouped=manifest.get("grouped", False))
        return restored_plan(manifest, config, for_checkpoint(placement, stored)), stored, restored_source(manifest)


def _from_pdecode(folder: Path, config: ModelConfig, placement: Placement) -> tuple[Transformer, Source]:
    plan, stored, source = _stored_plan(folder, config, placement)
    if placement.weights in GROUPS and stored not in GROUPS:
        targets, arrays = unquantized_arrays(plan), folders.StoredArrays(folder)
        return _fill(plan, lambda name: arrays.read(name, targets[name].shape))
    check_room(plan)
    return with_arrays(plan, folders.read_arrays(folder, named_arrays(plan))), source


def find_adapter(name: Location) -> Path:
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
