"""Applies a LoRA folder that PEFT wrote.

A LoRA on a layer's matrix stays beside it, so narrow weights stay narrow. Whatever else the adapter changes is merged.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdecode.errors import CheckpointError, failures_named, prefixed
from pdecode.loading.checkpoint.files import ADAPTER_FILES, read_json
from pdecode.loading.checkpoint.tensors import Tensor, check_tensor, list_tensors
from pdecode.loading.checkpoint.weights import check_no_surplus, fill
from pdecode.loading.families import family_of
from pdecode.loading.families.family import Family, Source
from pdecode.loading.families.keys import Json
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.stored.identity import hash_samples, sample
from pdecode.loading.tokenizer import load_tokenizer, with_its_end_token
from pdecode.models import Placement, Transformer, abstract_model
from pdecode.models.adapter import adaptable, has_lora
from pdecode.models.names import named_arrays, named_linears, with_arrays, with_linears
from pdecode.ops import Linear, Lora, gathered, quantization
from pdecode.sharding import place

CONFIG = "adapter_config.json"
_REFUSED = (
    "target_parameters layer_replication alora_invocation_tokens trainable_token_indices lora_bias use_qalora "
    "arrow_config use_bdlora".split()
)
_WRAPPING = re.compile(
    r"^base_model\.model\.|\.(base_layer|modules_to_save(\.default)?)(?=\.)|(?<=magnitude_vector)\.weight$"
)
_HARMLESS_STARTS = True, False, None, "gaussian", "eva", "orthogonal"  # the others alter the base model's weights


def read_settings(folder: Path) -> Json:
    settings = read_json(folder / CONFIG)
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(f"A PEFT adapter of type {settings.get('peft_type')!r} is not supported; LORA is.")
    refused = [key for key in _REFUSED if settings.get(key)]
    refused += ["init_lora_weights"] * (settings.get("init_lora_weights") not in _HARMLESS_STARTS)
    if refused:
        raise CheckpointError(f"{CONFIG} sets {refused[0]} to {settings[refused[0]]!r}, which is not supported.")
    return settings


def base_of(folder: Path) -> str:
    if not isinstance(name := read_settings(folder).get("base_model_name_or_path"), str) or not name:
        raise CheckpointError(
            f"{folder} holds an adapter that names no base model. Load that, with this as the adapter."
        )
    return name


class _Change(NamedTuple):
    """To the rows that one array has in one tensor."""

    replacement: np.ndarray | None
    lora: Lora | None
    lengths: np.ndarray | None  # DoRA's: [out, 1] of the rows, or [1, in] of an embedding's columns

    @property
    def plain_lora(self) -> Lora | None:
        """Its LoRA if it has nothing else, in which case that can stay beside a layer's matrix."""
        return self.lora if self.replacement is None and self.lengths is None else None

    def applied(self, old: np.ndarray) -> np.ndarray:
        new = old if self.replacement is None else self.replacement
        new = new if self.lora is None else new.astype(np.float32) + self.lora.up @ self.lora.down
        if self.lengths is None:
            return new
        return new * (self.lengths / np.linalg.norm(new, axis=int(self.lengths.shape[1] == 1), keepdims=True))


class _Adapter:
    def __init__(self, folder: Path, family: Family, tied: bool) -> None:
        self._settings, self.used = read_settings(folder), set[str]()
        self.tensors, self._full_names = dict[str, Tensor](), dict[str, str]()
        stored = list_tensors(folder, ADAPTER_FILES)
        # PEFT may also write a saved module as it was before training. Its trained copy comes last here, and so wins.
        for name in sorted((x for x in stored if ".original_module." not in x), key=lambda x: ".modules_to_save." in x):
            tensor, name = stored[name], _WRAPPING.sub("", name)
            head = next((head for head in family.heads if name.startswith(f"{head}.")), None)
            prefix = head or max((x for x in family.prefixes if name.startswith(x)), key=len, default="")
            own = (family.heads[0] if head else family.prefixes[0]) + name.removeprefix(prefix)
            self.tensors[own], self._full_names[own] = tensor, name
        ends = family.vocabulary_tensors
        copied = tuple(f"{module}.weight" for module in self._settings.get("modules_to_save") or ())
        for one, other in (ends, ends[::-1]) if tied else ():  # a tied weight is written once, unless PEFT copied it
            if one in self.tensors and not one.endswith(copied):
                self.tensors.setdefault(other, self.tensors[one])

    def change(self, source: Source, tensor: str) -> _Change:
        module, lora, lengths = tensor.removesuffix(".weight"), None, None
        if len(source.shape) == 2:
            outs, width = source.shape
            if (name := f"{module}.lora_A.weight") in self.tensors:
                down = self._read(name, *self.tensors[name].shape[:1], width)
                up = source.own(self._read(f"{module}.lora_B.weight", outs, len(down)))
                lora = Lora(down, np.float32(up) * self._scale(name, len(down)))  # type: ignore[arg-type]
                if self._settings.get("use_dora"):
                    magnitudes = self._read(f"{module}.lora_magnitude_vector", outs)
                    lengths = source.own(magnitudes).astype(np.float32)[:, None]
            elif (name := f"{module}.lora_embedding_A") in self.tensors:
                up = self._read(name, *self.tensors[name].shape[:1], outs).T
                down = self._read(f"{module}.lora_embedding_B", width, up.shape[1]).T
                lora = Lora(down, np.float32(up) * self._scale(name, len(down)))  # type: ignore[arg-type]
                if self._settings.get("use_dora"):
                    lengths = self._read(f"{module}.lora_magnitude_vector", width).astype(np.float32)[None]
        whole = source.of_stored(self._read(tensor, *source.stored_shape)) if tensor in self.tensors else None
        return _Change(whole, lora and lora.replace(down=np.float32(lora.down)), lengths)  # type: ignore[arg-type]

    def _read(self, name: str, *shape: int) -> np.ndarray:
        check_tensor(self.tensors, name, shape)
        self.used.add(name)
        return self.tensors[name].read()

    def _scale(self, name: str, rank: int) -> float:
        module, settings = self._full_names[name].rpartition(".lora_")[0], self._settings
        with failures_named(CheckpointError, f"{CONFIG} has a bad lora_alpha or alpha_pattern"):
            patterns = (settings.get("alpha_pattern") or {}).items()
            own = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module))
            alpha = np.asarray_chkfinite(float(next(own, settings.get("lora_alpha", 8))))
            return float(alpha) / rank ** (0.5 if settings.get("use_rslora") else 1)


def with_peft(lm: LanguageModel, folder: Path) -> LanguageModel:
    if has_lora(lm.model):
        raise CheckpointError(f"{lm.name} already has an adapter.")
    family = family_of(lm.config)
    adapter = _Adapter(folder, family, lm.model.head is None)
    with _fitting(folder, lm):
        model, merged = _changed(_with_its_vocabulary(lm.model, family, adapter.tensors), family, adapter)
    tokenizer = load_tokenizer(folder, family.tokenizer) or lm.tokenizer
    lm = lm.replace(model=model.replace(config=with_its_end_token(model.config, tokenizer)), tokenizer=tokenizer)
    samples = {lm.source.sample_hash + name: row for name, row in merged.items()}
    return lm.replace(source=lm.source._replace(sample_hash=hash_samples(samples))) if merged else lm


def lora_arrays(lm: LanguageModel, folder: Path) -> dict[str, Any]:
    """Returns the arrays of an adapter that has nothing to merge, under the model's own names."""
    family, linears, arrays = family_of(lm.config), adaptable(lm.model), dict[str, Any]()
    adapter = _Adapter(folder, family, lm.model.head is None)
    with _fitting(folder, lm):
        for name, changes in _changes(lm.model, family, adapter):
            module, lora = name.removesuffix(".weight"), changes[0].plain_lora
            if module not in linears or lora is None:
                raise CheckpointError(f"It must be merged into {name}, and so needs load(adapter=).")
            arrays |= {f"{module}.lora.down": lora.down, f"{module}.lora.up": lora.up}
    return arrays


def _fitting(folder: Path, lm: LanguageModel) -> contextlib.AbstractContextManager[None]:
    return prefixed(f"The adapter {folder} does not fit {lm.name}.", CheckpointError)


def _changes(model: Transformer, family: Family, adapter: _Adapter) -> Iterator[tuple[str, list[_Change]]]:
    """Yields each array that the adapter changes, with the change in each of its tensors."""
    for name, source in family.sources(abstract_model(model.config, Placement())).items():
        changes = [adapter.change(source, tensor) for tensor in source.tensors]
        if any(part is not None for change in changes for part in change):
            yield name, changes
    check_no_surplus(adapter.tensors, adapter.used)
    if not adapter.used:
        raise CheckpointError("It changes nothing of the text model.")


def _with_its_vocabulary(model: Transformer, family: Family, tensors: Mapping[str, Tensor]) -> Transformer:
    """Returns the model with the size of the adapter's embeddings, and untied if the adapter changes either of them."""
    names = family.vocabulary_tensors
    sizes = {tensors[name].shape[:1] for name in names if name in tensors} - {(model.config.vocab_size,), ()}
    if sizes and not all(name in tensors for name in names):
        raise CheckpointError("It changes the vocabulary's size, and so must hold both the embedding and the head.")
    touching = [name for name in tensors if name.startswith(tuple(x.removesuffix("weight") for x in names))]
    tied = model.head is None and not touching
    config = model.config.replace(vocab_size=max(sizes, default=[model.config.vocab_size])[0], tied=tied)
    return model.replace(config=config, head=None if tied else model.output)


def _changed(model: Transformer, family: Family, adapter: _Adapter) -> tuple[Transformer, dict[str, np.ndarray]]:
    """Applies the adapter. It also returns a sample of each array into which something was merged."""
    matrices, arrays, everywhere = named_linears(model), named_arrays(model), model.final_norm.weight.sharding
    linears = adaptable(model)
    new_matrices, new_arrays, merged = dict[str, Linear](), dict[str, Any](), {}
    for name, changes in _changes(model, family, adapter):
        module, lora = name.removesuffix(".weight"), changes[0].plain_lora
        if module in linears and lora is not None:
            parts = (place(np.ascontiguousarray(x, model.dtype), everywhere) for x in (lora.down, lora.up))
            new_matrices[module] = matrices[module].replace(lora=Lora(*parts))
            continue
        old = np.split(np.asarray(gathered(matrices.get(module, arrays[name]))), len(changes))
        new = np.concatenate([change.applied(own) for change, own in zip(changes, old)])
        merged[name] = sample(new).copy()
        if module in matrices:
            new_matrices[module] = _refilled(model, module, matrices[module], new)
        else:
            new_arrays[name] = place(new.astype(np.float32), arrays[name].sharding)
    return with_arrays(with_linears(model, new_matrices), new_arrays), merged


def _refilled(model: Transformer, name: str, old: Linear, new: np.ndarray) -> Linear:
    if old.quantization is not None and model.embedding.scale is None:
        raise CheckpointError(f"It would have to be merged into {name}, which the checkpoint has quantised.")
    placement = Placement.of(model, quantization.kind_of(new) if new.dtype == old.weight.dtype else model.dtype)
    plan = placement.quantized_linear(old.axes, new.shape, False, old.quantization)
    return fill(plan, lambda _: new).replace(bias=old.bias)
