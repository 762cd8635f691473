"""A model without its values. This one description gives names, shapes, shardings and the targets for restoring."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.models.config import ModelConfig
from pdecode.models.layers.decoder import DecoderLayer, pools_of
from pdecode.models.layers.inputs import Conditioning, LayerInputs
from pdecode.models.layers.mlp import MLP
from pdecode.models.names import named_arrays, with_arrays
from pdecode.models.placement import Placement
from pdecode.models.transformer import Transformer
from pdecode.ops import quantization


def abstract_model(config: ModelConfig, placement: Placement) -> Transformer:
    """Returns the model with a `jax.ShapeDtypeStruct` for each array."""
    (vocab, width), linear, norm = (config.vocab_size, config.hidden_size), placement.linear, placement.norm(config)
    embedding, extra = linear(("vocab", "width"), (vocab, width)), config.num_layers * config.per_layer_input_size
    inputs = linear(("vocab", "width"), (vocab, extra)), linear(("mlp", "width"), (extra, width))
    layers = tuple(DecoderLayer.abstract(placement, config, index) for index in range(config.num_layers))
    return Transformer(
        embedding=embedding,
        layers=layers,
        final_norm=norm,
        head=None if config.tied else embedding,
        positions=linear(("context", "width"), (config.max_model_len, width)) if config.learned_positions else None,
        layer_inputs=LayerInputs(*inputs, placement.norm(config, config.per_layer_input_size)) if extra else None,
        conditioning=Conditioning(norm, MLP.abstract(placement, config)) if config.canvas else None,
        classifier=placement.array((config.num_labels, width)) if config.num_labels else None,
        config=config,
        own_pools=pools_of(layers[: config.num_layers - config.num_kv_shared_layers]),
        dtype=placement.dtype,
        fp8_cache=placement.fp8_cache,
        kernels=placement.kernels,
        target=placement.target,
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random_matrix(key: Array, shape: tuple[int, int], kind: str, grouped: bool) -> tuple[Array, Array | None]:
    """It is one program, so that no float32 copies pile up beside a model that nearly fills the device."""
    weight = jax.random.normal(key, shape) / math.sqrt(shape[1])
    if grouped:
        return quantization.by_groups(weight, kind)
    return quantization.by_rows(weight) if kind == "int8" else (weight.astype(kind), None)


def random_model(config: ModelConfig, placement: Placement, seed: int = 0) -> Transformer:
    """Returns random weights of ordinary size, made on the device, for benchmarks that cannot download."""
    plan = abstract_model(config, placement)
    targets, arrays = named_arrays(plan), dict[str, Any]()
    for index, (name, target) in enumerate(targets.items()):
        if name not in arrays and target.ndim == 2:
            key, scale = jax.random.fold_in(jax.random.key(seed), index), name.removesuffix("weight") + "scale"
            shape, grouped = quantization.full_shape(target), scale in targets and targets[scale].ndim == 2
            arrays[name], arrays[scale] = _random_matrix(key, shape, quantization.kind_of(target), grouped)
        elif name not in arrays:
            offset = config.norm.offset if name.endswith("_norm.weight") else 0
            arrays[name] = jnp.full(target.shape, 0 if name.endswith("bias") else 1 - offset, jnp.float32)
        arrays[name] = jax.device_put(arrays[name], target.sharding)
    return with_arrays(plan, arrays)
