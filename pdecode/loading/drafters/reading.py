"""Gives a draft its weights, and refuses one that does not fit its target. Also writes a trained drafter."""

import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.tensors import Tensor, check_tensor
from pdecode.loading.checkpoint.weights import check_no_surplus, fill
from pdecode.loading.drafters.formats import Published, check_made_for, planned
from pdecode.loading.families import FAMILIES
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.stored import folders
from pdecode.loading.stored.description import describe_base, is_base_of
from pdecode.models import AttentionConfig, MLPConfig, ModelConfig, Placement, named_arrays, unquantized_arrays
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.drafts.pard import Pard
from pdecode.models.drafts.plans import Design, with_the_targets_head
from pdecode.models.drafts.reader import Reader
from pdecode.models.drafts.small_model import SmallModel

_NAMES = {  # beside Llama's
    "fusion": "fc",
    "state_norm": "hidden_norm",
    "joint_norm": "input_norm",
    "part_norms": "fc_norm",
    "markov_in": "markov_head.markov_w1",
    "markov_out": "markov_head.markov_w2",
    "confidence": "confidence_head.proj",
}
_FOR_TRAINING = "d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight"


def small_model(lm: LanguageModel, small: LanguageModel) -> Any:
    if not small.model.config.autoregressive:
        raise CheckpointError("It is a diffusion model, and a draft must be causal.")
    _check_same_tokens(lm, small)
    if (mask := small.config.get("pard_token")) is None and small.config.get("spd_type") is None:
        return SmallModel(small.model)
    if small.config.get("spd_type", "pard") != "pard":
        raise CheckpointError(f"Its spd_type, {small.config['spd_type']!r}, is not supported; 'pard' is.")
    if mask not in range(small.model.config.vocab_size):
        raise CheckpointError(f"Its pard_token, {mask!r}, is not in its vocabulary.")
    config = small.model.config.replace(mask_token=mask)
    return Pard(small.model.replace(config=config, mask_embedding=None, mask_offsets=None))


def _check_same_tokens(lm: LanguageModel, small: LanguageModel) -> None:
    """Models of one family pad their vocabularies differently, and name their spare special tokens differently."""
    sizes = small.model.config.vocab_size, lm.model.config.vocab_size
    if lm.tokenizer is None or small.tokenizer is None:
        if sizes[0] != sizes[1]:
            raise CheckpointError(f"Its vocabulary has {sizes[0]} tokens, and the target's has {sizes[1]}.")
        return
    ours, theirs = (x.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False) for x in (small, lm))
    added = {*small.tokenizer.added_tokens_decoder, *lm.tokenizer.added_tokens_decoder}
    if different := sorted((at, token) for token, at in ours.items() ^ theirs.items() if at not in added):
        raise CheckpointError(
            f"Its vocabulary is another: only one has {different[0][1]!r} as token {different[0][0]}."
        )
    if sizes[0] < min(len(theirs), sizes[1]):
        raise CheckpointError(f"Its vocabulary has {sizes[0]} tokens, and the target's tokenizer has {len(theirs)}.")


def published_name(name: str, is_eagle: bool, layer: str) -> str:
    """Returns the tensor that holds one of a drafter's arrays. `layer` is the prefix of its first layer's."""
    module, _, rest = name.partition(".")
    if module == "state_norm" and is_eagle:
        return f"{layer}{_NAMES[module]}.{rest}"
    if module in _NAMES:
        return f"{_NAMES[module]}.{rest}"
    return FAMILIES["llama"].tensor(name)[0].removeprefix("model.").replace("layers.0.", layer)


def read_published(given: Published, make_plan: Callable[[Published], Reader]) -> Any:
    plan, tensors = planned(given, make_plan), given.tensors
    layer = "midlayer." if any(name.startswith("midlayer.") for name in tensors) else "layers.0."
    source = functools.partial(published_name, is_eagle=isinstance(plan, Eagle), layer=layer)
    wanted = {name: x for name, x in unquantized_arrays(plan).items() if name != "vocabulary"}
    for name, array in wanted.items():
        check_tensor(tensors, source(name), array.shape)
    check_no_surplus(tensors, {*map(source, wanted), *_FOR_TRAINING})
    ids: Any = plan.vocabulary and _target_ids(tensors, plan.vocabulary.shape, plan.config.vocab_size)
    draft = fill(plan, lambda name: ids if name == "vocabulary" else tensors[source(name)].read())
    draft = draft if draft.fusion else draft.replace(joint_norm=given.target.final_norm)
    return with_the_targets_head(draft, given.target)


def _target_ids(tensors: Mapping[str, Tensor], shape: tuple[int, ...], vocab: int) -> np.ndarray:
    """`d2t` holds offsets."""
    if "d2t" not in tensors or tensors["d2t"].shape != shape:
        raise CheckpointError(f"The checkpoint lacks the tensor d2t, of shape {shape}, for its reduced vocabulary.")
    ids = np.arange(shape[0]) + tensors["d2t"].read()
    if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= vocab:
        raise CheckpointError("Its tensor d2t names tokens that the target's vocabulary lacks.")
    return ids


def write_trained(lm: LanguageModel, design: Design, staging: Path, **facts: Any) -> None:
    draft: Any = lm.model.draft
    config = lm.model.config
    base = describe_base(lm) | {"vocab": config.vocab_size, "width": config.hidden_size, "layers": config.num_layers}
    facts |= {"base": base, "design": vars(design) | {"config": design.config.stored()}, "agreement": draft.agreement}
    folders.write(staging, "drafter", facts, named_arrays(draft.replace(head=None)))


def read_trained(folder: Path, lm: LanguageModel, placement: Placement) -> Any:
    folders.verify(folder, "drafter")
    with folders.reading(folder, "drafter") as manifest:
        base, target, stored = manifest["base"], lm.model.config, manifest["design"]
        expected = target.vocab_size, target.hidden_size, target.num_layers
        sizes = zip((base["vocab"], base["width"], base["layers"]), expected)
        check_made_for(dict(zip(("vocabulary size", "width", "number of layers"), sizes)))
        config = ModelConfig(0, 0, 0, (), (), AttentionConfig(0, 0, 0, 1), MLPConfig(0)).with_stored(stored["config"])
        stored |= {"config": config, "target_layers": tuple(stored["target_layers"])}
        plan = Design(**stored).plan(target, placement).replace(agreement=manifest["agreement"])
        fits = is_base_of(lm, manifest)
    if not fits:
        warnings.warn(
            f"The drafter {folder} was trained for other weights ({base['name']}), and may guess badly.", stacklevel=4
        )
    wanted, arrays = unquantized_arrays(plan), folders.StoredArrays(folder)
    return with_the_targets_head(fill(plan, lambda name: arrays.read(name, wanted[name].shape)), lm.model)
