"""LoRAs by themselves: new ones for a model, and those that a user hands to an engine."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdecode.checks import check_integer, check_number
from pdecode.errors import CheckpointError, SettingError, failures_named
from pdecode.loading import peft
from pdecode.loading.families import FAMILIES
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.load import find_adapter
from pdecode.models import PagedModel, Transformer, transformer_of
from pdecode.models.adapter import adaptable, adapter_arrays, has_lora
from pdecode.models.bank import Loras
from pdecode.models.names import with_linears
from pdecode.ops import Lora, full_shape


def add_lora(
    model: Transformer, rank: int = 8, key: Any = 0, *, alpha: float | None = None, targets: Sequence[str] | None = None
) -> Transformer:
    """Adds a float32 LoRA, which changes nothing until it is trained. `model.arrays("lora")` are its arrays.

    Args:
        model: What `load` returns, or its `model`.
        rank: The rank of each addition.
        key: A seed or a JAX key, for the random half of the LoRA.
        alpha: Each addition is scaled by `alpha / rank`, as in PEFT. The default is the rank. Any other adds an array
            `lora.scaling` to each, which has no gradient. Keep it out of weight decay.
        targets: The linear layers that get one, by their own names, as in `["query", "value"]`, or by Hugging Face's,
            as in `["q_proj", "v_proj"]`. The default is "all-linear", which is all but the experts'.

    Returns:
        The model with the LoRA.

    Raises:
        SettingError: The model has a LoRA already, or a target is unknown.
    """
    model = transformer_of(model, "add_lora")
    rank = check_integer("rank", rank, 1, model.config.hidden_size)
    alpha = rank if alpha is None else alpha
    check_number("alpha", alpha, 0, above=True)
    if has_lora(model):
        raise SettingError("This model already has a LoRA. Train that one, or merge it with save(to='hf').")
    linears, wanted = adaptable(model), _targeted(model, targets)
    with failures_named(SettingError, "key must be a seed or a JAX key"):
        keys = jax.random.split(jax.random.key(key) if isinstance(key, int) else key, len(linears))
    adapted = {}
    for (name, matrix), own in zip(linears.items(), keys):
        if name in wanted:
            outs, ins = full_shape(matrix.weight)
            down, up = jax.random.normal(own, (rank, ins)) / math.sqrt(ins), jnp.zeros((outs, rank), jnp.float32)
            scale = None if alpha == rank else jnp.full(1, alpha / rank, jnp.float32)
            adapted[name] = matrix.replace(lora=_beside(model.final_norm.weight, Lora(down, up, scale)))
    return with_linears(model, adapted)


def _beside(replicated: Any, tree: Any) -> Any:
    placed = not isinstance(replicated, jax.core.Tracer) and replicated.committed
    return jax.device_put(tree, replicated.sharding) if placed else tree


def _targeted(model: Transformer, targets: Any) -> set[str]:
    """Returns the linear layers that the targets name. As in PEFT, a target may be any end of a module's name."""
    kinds, wanted = {name: name.split(".", 2)[2] for name in adaptable(model)}, set[str]()
    if targets is None or (isinstance(targets, str) and targets == "all-linear"):
        return set(kinds)
    for target in (targets if isinstance(targets, list | tuple | set) else [targets]) or [""]:
        named = {name for name, kind in kinds.items() if kind == str(target)}
        named = named or {name for name, module in _modules(model) if f".{module}".endswith(f".{target}")}
        if not named:
            raise SettingError(
                f"Each of targets must be one of {', '.join(sorted(set(kinds.values())))}, or such a module's name "
                f"in Hugging Face's model, not {target!r:.60}."
            )
        wanted |= named
    return wanted


def _modules(model: Transformer) -> Iterator[tuple[str, str]]:
    """Yields each linear layer with its module's names. A model does not know its family, so any that fits counts."""
    recurrent, names = model.config.recurrence.layers, list(adaptable(model))
    for family in (x for x in FAMILIES.values() if bool(x.recurrent_names) == bool(recurrent)):
        try:
            tensors = [family.tensor(f"{name}.weight", recurrent)[0] for name in names]
        except KeyError:
            continue
        yield from zip(names, (tensor.removesuffix(".weight") for tensor in tensors))


def read_loras(lm: LanguageModel, source: Any) -> Loras:
    """Returns copies on the host of the LoRAs in a PEFT folder, in a model, or in what `arrays("lora")` returns."""
    if isinstance(source, str | os.PathLike):
        if not ((folder := find_adapter(source)) / peft.CONFIG).exists():
            raise CheckpointError(f"{source} is a block adapter, which serves all requests. Give it to load(adapter=).")
        source = peft.lora_arrays(lm, folder)
    elif isinstance(model := getattr(source, "model", source), PagedModel):
        source = adapter_arrays(model)
    if not isinstance(source, Mapping) or not source:
        raise SettingError(
            f"An adapter is a PEFT folder, a model with a LoRA, or its arrays('lora'), not {source!r:.60}."
        )
    linears = adaptable(lm.model)
    with failures_named(SettingError, "An adapter's values must be arrays of numbers"):
        arrays = {str(name): np.array(array, np.float32) for name, array in jax.device_get(dict(source)).items()}
    for name in arrays:
        module, _, part = name.partition(".lora.")
        if module not in linears or part not in ("down", "up", "scaling"):
            raise CheckpointError(f"{name!r:.80} is no LoRA's array of this model, as layers.0.query.lora.down is.")
    modules = dict.fromkeys(name.partition(".lora.")[0] for name in arrays)
    return {module: _checked(module, full_shape(linears[module].weight), arrays) for module in modules}


def _checked(module: str, shape: tuple[int, ...], arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    down, up, scale = (arrays.get(f"{module}.lora.{part}") for part in ("down", "up", "scaling"))
    if down is None or up is None:
        raise CheckpointError(f"The adapter needs both {module}.lora.down and {module}.lora.up.")
    (outs, ins), rank = shape, len(down) if down.ndim else 0
    if not rank or (down.shape, up.shape) != ((rank, ins), (outs, rank)) or (scale is not None and scale.size != 1):
        raise CheckpointError(
            f"The LoRA of {module} has the shapes {down.shape} and {up.shape}. This model needs (rank, {ins}) and "
            f"({outs}, rank), and at most one scaling."
        )
    up = up if scale is None else up * scale
    if not (np.isfinite(down).all() and np.isfinite(up).all()):  # On an accelerator it would spoil other rows.
        raise CheckpointError(f"The LoRA of {module} holds a NaN or an infinity.")
    return down, up
