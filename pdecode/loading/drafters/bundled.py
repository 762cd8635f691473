"""Reads the drafters that come with a model: Qwen3.5's head, and Gemma 4's assistants."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pdecode.errors import CheckpointError, SettingError
from pdecode.loading.checkpoint.tensors import Tensor, check_tensor
from pdecode.loading.checkpoint.weights import Checkpoint, check_no_surplus, fill
from pdecode.loading.drafters.formats import check_made_for
from pdecode.loading.families import FAMILIES, family_of, reading_config, text_part
from pdecode.loading.families.gemma import gemma4_layers
from pdecode.loading.families.keys import Json, require, size
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.quantization.schemes import scheme_of
from pdecode.models import Draft, ModelConfig, Placement
from pdecode.models.drafts.assistant import Assistant
from pdecode.models.drafts.mtp import MTPHead
from pdecode.models.drafts.plans import VOCAB_AXES
from pdecode.models.layers.decoder import DecoderLayer
from pdecode.sharding import place

NATIVE = "native"
_HEAD_NAMES = {"fusion": "fc", "token_norm": "pre_fc_norm_embedding", "state_norm": "pre_fc_norm_hidden"}
_ASSISTANT_NAMES = {
    "fusion": "/pre_projection",
    "feedback": "/post_projection",
    "centroids": "/masked_embedding.centroids",
}
_ORDERING = "masked_embedding.token_ordering"


def check_has_a_head(hf: Json, tensors: Collection[str] | None) -> None:
    """Judges by the config, and by the names of the `tensors` if they are known."""
    if not (kind := str(text_part(hf).get("model_type"))).startswith(("qwen3_5", "qwen3_next")):
        hint = "Name its assistant's checkpoint" if kind.startswith("gemma4") else "Name a smaller model or a drafter"
        raise SettingError(f"draft='native' needs Qwen3.5 or Qwen3-Next, which have a head for drafts. {hint} instead.")
    require(text_part(hf), mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    if tensors is not None and not any(name.startswith("mtp.") for name in tensors):
        raise CheckpointError("The checkpoint has no mtp tensors. transformers and pdecode drop them when they save.")


def native_head(lm: LanguageModel, tensors: Mapping[str, Tensor], placement: Placement) -> Draft:
    check_has_a_head(lm.config, tensors)
    own = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    target, family = lm.model.config, family_of(lm.config)
    config = target.replace(windows=(None,), ropes=target.ropes[:1], recurrence={"layers": ()})
    norm, layers = placement.norm(config), (DecoderLayer.abstract(placement, config),)
    fusion = placement.linear(("width", "states"), (config.hidden_size, 2 * config.hidden_size))
    plan = MTPHead(fusion, norm, layers, norm, config, (-1,), token_norm=norm, normed_feedback=True)
    family = dataclasses.replace(family, names={**family.names, **_HEAD_NAMES}, prefixes=("mtp.",))
    checkpoint = Checkpoint(family.as_stored_in(own), plan, own, scheme_of(lm.config))
    check_no_surplus([name.removeprefix("mtp.") for name in own.keys() - checkpoint.used], ())
    plan = placement.with_quantization(plan, checkpoint.quantization)
    return fill(plan, checkpoint.read).replace(joint_norm=lm.model.final_norm)


def is_assistant(hf: Json) -> bool:
    return hf.get("model_type") == "gemma4_assistant"


def assistant(lm: LanguageModel, hf: Json, tensors: Mapping[str, Tensor], placement: Placement) -> Draft:
    plan, family = assistant_plan(hf, lm.model.config, placement), FAMILIES["gemma4_text"]
    head = "/lm_head" if "lm_head.weight" in tensors else family.names["embedding"]
    family = dataclasses.replace(family, names={**family.names, **_ASSISTANT_NAMES, "head": head})
    checkpoint = Checkpoint(family, plan, tensors, scheme_of(hf))
    check_no_surplus(tensors, {*checkpoint.used, "model.embed_tokens.weight", _ORDERING})
    plan = placement.with_quantization(plan, checkpoint.quantization)
    draft = fill(plan, checkpoint.read).replace(joint_norm=lm.model.final_norm)
    if plan.centroids is None:
        return draft
    check_tensor(tensors, _ORDERING, (plan.config.vocab_size,), ("int32", "int64"))
    ids, count = tensors[_ORDERING].read(), plan.centroids.weight.shape[0]
    if len(ids) % count or not np.array_equal(np.sort(ids), np.arange(len(ids))):
        raise CheckpointError(f"Its {_ORDERING} must deal all the tokens out evenly to its {count} clusters.")
    return draft.replace(clusters=place(np.int32(ids).reshape(count, -1), lm.model.final_norm.weight.sharding))


@reading_config()
def assistant_plan(hf: Json, target: ModelConfig, placement: Placement) -> Any:
    text = {"hidden_size_per_layer_input": 0, **hf["text_config"]}
    require(text, hidden_size_per_layer_input=0, enable_moe_block=False, use_double_wide_mlp=False)
    config = gemma4_layers(text)
    if not target.attention.value_norm:
        raise CheckpointError("It reads the keys and values of a Gemma 4 model.")
    sliding = next(filter(None, target.windows), None)
    windows = tuple(window and sliding for window in config.windows)
    config = config.replace(windows=windows, num_kv_shared_layers=config.num_layers)
    sizes: Any = {"vocabulary size": (config.vocab_size, target.vocab_size)}
    sizes["width"] = size(hf, "backbone_hidden_size", 1536), target.hidden_size
    for kind, window in (("full", None), ("sliding", sliding)):
        both = (x.attention.for_window(window) for x in (config, target))
        sizes[f"{kind} layers' key heads and head size"] = tuple((x.num_kv_heads, x.head_dim) for x in both)
    check_made_for(sizes)
    count, ordered = size(hf, "num_centroids", 2048), hf.get("use_ordered_embeddings")
    return Assistant(
        fusion=placement.linear(("width", "states"), (config.hidden_size, 2 * target.hidden_size)),
        state_norm=None,
        layers=tuple(DecoderLayer.abstract(placement, config, index) for index in range(config.num_layers)),
        final_norm=placement.norm(config),
        config=config,
        target_layers=(-1,),
        head=placement.linear(VOCAB_AXES, (config.vocab_size, config.hidden_size)),
        feedback=placement.linear(("states", "width"), (target.hidden_size, config.hidden_size)),
        centroids=placement.linear(VOCAB_AXES, (count, config.hidden_size)) if ordered else None,
        searched=min(size(hf, "centroid_intermediate_top_k", 32), count),
    )
