"""Reads the `config.json` of published drafters: EAGLE-3, DFlash and DSpark, as each of their makers writes it.

pdecode numbers a target's state by the layer that it comes after. speculators counts one higher.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.tensors import Tensor
from pdecode.loading.families import read_config, reading_config
from pdecode.loading.families.keys import Json, layer_windows, require, size
from pdecode.loading.families.llama import llama
from pdecode.models import ModelConfig, Placement, Transformer
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.dspark import DSpark
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.drafts.plans import VOCAB_AXES, reader_parts
from pdecode.models.drafts.reader import Reader

_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"


class Published(NamedTuple):
    hf: Json
    tensors: Mapping[str, Tensor]
    target: Transformer
    placement: Placement


def reader_of(hf: Json) -> Callable[[Published], Reader] | None:
    """Returns what makes the plan of this kind of drafter; None for an ordinary model."""
    if "speculators_model_type" in hf or "transformer_layer_config" in hf:
        if (kind := hf.get("speculators_model_type")) not in ("eagle3", "dflash", "dspark"):
            raise CheckpointError(f"Its speculators_model_type must be eagle3, dflash or dspark, not {kind!r}.")
        return _eagle if kind == "eagle3" else _block
    classes = str(hf.get("architectures")).lower()
    if "dflash_config" in hf or "dflash" in classes or "dspark" in classes:
        return _block
    return _eagle if "draft_vocab_size" in hf or "eagle" in classes else None


@reading_config()
def planned(given: Published, make_plan: Callable[[Published], Reader]) -> Reader:
    """Returns the drafter without its values. With no tensors, it checks what the config alone can show."""
    if given.hf.get("quantization_config"):
        raise CheckpointError("A quantised drafter is not supported. Name the original, with draft_weights='int8'.")
    return make_plan(given)


def _eagle(given: Published) -> Eagle:
    count, width, norm = given.target.config.num_layers, given.target.config.hidden_size, given.placement.norm
    config, nested = _layer_config(given.hf), given.hf.get("eagle_config") or {}
    hf = {**nested, **given.hf}
    if config.num_layers != 1:
        raise CheckpointError(f"An EAGLE-3 of {config.num_layers} layers is not supported; published ones have one.")
    if not (fuses := hf.get("use_aux_hidden_state", True)):
        layers = [count - 1]
    elif listed := given.hf.get(_EAGLE_LAYERS):
        layers = _target_layers(listed, count, first=0)
    elif listed := nested.get(_EAGLE_LAYERS) or hf.get("target_layer_ids"):
        # Some of NVIDIA's count as speculators does. It shows where they name the last layer's output.
        layers = _target_layers(listed, count, first=0 if count in nested.get(_EAGLE_LAYERS, ()) else -1)
    else:
        layers = _target_layers([2, count // 2, count - 3], count, first=0)
    parts = _parts(given, config, layers, is_eagle=True)
    parts["fusion"] = parts["fusion"] if fuses else None
    return Eagle(
        **parts,
        joint_norm=norm(config, len(layers) * width) if hf.get("norm_before_fc") else None,
        part_norms=(norm(config, width),) * len(layers) if hf.get("fc_norm") else (),
        normed_residual=bool(hf.get("norm_before_residual")),
        normed_feedback=bool(hf.get("norm_output")),
    )


def _block(given: Published) -> DFlash:
    speculators, count = "speculators_model_type" in given.hf, given.target.config.num_layers
    hf, config = {**given.hf, **(given.hf.get("dflash_config") or {})}, _layer_config(given.hf, head_norms=True)
    if hf.get("projector_type") not in (None, "dspark"):
        raise CheckpointError(f"A block drafter with the projector {hf['projector_type']!r} is not supported.")
    dspark = "dspark" in str([hf.get(key) for key in ("architectures", "speculators_model_type")]).lower()
    if speculators:
        layers = _target_layers(hf["aux_hidden_state_layer_ids"], count, first=0)
    else:
        spread = [round(1 + at * (count - 4) / max(config.num_layers - 1, 1)) for at in range(config.num_layers)]
        layers = _target_layers(hf.get("target_layer_ids") or (spread if spread[1:] else [count // 2]), count, first=-1)
    if (mask := hf["mask_token_id"]) not in range(config.vocab_size):
        raise CheckpointError(f"Its mask_token_id, {mask!r}, is not in its vocabulary.")
    config = config.replace(mask_token=mask)

    causal = next((hf[key] for key in ("is_causal", "causal") if hf.get(key) is not None), None)
    by_default = (window is not None and not hf.get("sliding_window_non_causal") for window in config.windows)
    parts = _parts(given, config, layers, is_eagle=False)
    parts |= {
        "slots": size(hf, "block_size"),
        "shifted": bool(hf.get("sample_from_anchor", dspark)),
        "ordered": tuple(default if causal is None else bool(causal) for default in by_default),
    }
    draft = DSpark(**parts, **_markov(hf, config, given.placement, speculators)) if dspark else DFlash(**parts)
    if not draft.depth:
        raise CheckpointError("Its block_size leaves no slot for a draft.")
    return draft


def _markov(hf: Json, config: ModelConfig, placement: Placement, speculators: bool) -> dict[str, Any]:
    """speculators leaves out what equals its defaults, which turn everything on."""
    parts, rank = {}, hf.get("markov_rank", 256 * speculators)
    if rank:
        require(hf, markov_head_type="vanilla")
        parts["markov_in"] = placement.linear(VOCAB_AXES, (config.vocab_size, size(hf, "markov_rank", rank)))
        parts["markov_out"] = placement.linear(VOCAB_AXES, (size(hf, "draft_vocab_size", config.vocab_size), rank))
    if hf.get("enable_confidence_head", speculators or hf.get("confidence_head_alpha")):
        inputs = config.hidden_size + rank * bool(hf.get("confidence_head_with_markov", speculators))
        parts["confidence"] = placement.linear(("width", "width"), (1, inputs), bias=True)
    return parts


def _layer_config(hf: Json, head_norms: bool = False) -> ModelConfig:
    own = hf.get("transformer_layer_config") or hf
    kind = own.get("model_type", "llama")
    if kind not in ("llama", "qwen3"):
        raise CheckpointError(f"A drafter's layers must be Llama's or Qwen3's, not {kind!r}.")
    # SafeAILab's and SpecForge's layer is Llama's, whatever the config was copied from.
    is_qwens = kind == "qwen3" and "llama" not in str(hf.get("architectures")).lower()
    config = read_config({"head_dim": 128, **own} if is_qwens else own, {}, lambda given: llama(given, "partial"))
    windows = layer_windows(own, own.get("sliding_window"), [False] * config.num_layers)
    return config.replace(windows=windows, attention={"qk_norm": is_qwens or head_norms})


def _target_layers(ids: Sequence[Any], count: int, first: int) -> list[int]:
    """`first` is the id of the embeddings."""
    if wrong := [x for x in ids if type(x) is not int or not 0 <= x - first <= count]:
        raise CheckpointError(f"It reads the target's layer {wrong[0]!r}, and the target has {count} layers.")
    return [x - first - 1 if x > first else -count - 1 for x in ids]


def _parts(given: Published, config: ModelConfig, layers: Sequence[int], is_eagle: bool) -> dict[str, Any]:
    """An EAGLE-3 reads two inputs, and has a head of its own unless it drafts from the whole vocabulary."""
    hf, tensors, target, placement = given.hf, given.tensors, given.target.config, given.placement
    declared = {
        "vocabulary size": (config.vocab_size, target.vocab_size),
        "width": (size(hf, "target_hidden_size", config.hidden_size), target.hidden_size),
        "number of layers": (size(hf, "num_target_layers", target.num_layers), target.num_layers),
    }
    check_made_for(declared)
    vocab, alone = size(hf, "draft_vocab_size", config.vocab_size), config.hidden_size != target.hidden_size
    parts = reader_parts(config, target, layers, placement, vocab, inputs=2 if is_eagle else 1)
    if alone or "embed_tokens.weight" in tensors:
        parts["embedding"] = placement.linear(VOCAB_AXES, (config.vocab_size, config.hidden_size))
    if alone or "lm_head.weight" in tensors or (is_eagle and vocab != target.vocab_size):
        parts["head"] = placement.linear(VOCAB_AXES, (vocab, config.hidden_size))
    return parts


def check_made_for(sizes: Mapping[str, tuple[int, int]]) -> None:
    """Each pair is what the drafter expects of its target, and what this target has."""
    for name, (expected, found) in sizes.items():
        if expected != found:
            raise CheckpointError(f"It was made for a target whose {name} is {expected}, and this one's is {found}.")
