"""LoRAs with random values, and the weights that they amount to."""

import numpy as np

import pdecode


def with_a_lora(lm, seed, rank=4, spread=0.2, **settings):
    model, rng = pdecode.add_lora(lm.model, rank, seed, **settings), np.random.default_rng(seed)
    ups = {name: rng.normal(0, spread, x.shape).astype(np.float32) for name, x in model.arrays("lora.up").items()}
    return lm.with_weights(model).with_weights(ups)


def merged(lm, adapted):
    """Returns the base model with the LoRA added to its weights by NumPy."""
    arrays, weights = {name: np.asarray(x) for name, x in adapted.model.arrays().items()}, {}
    for module in {name.partition(".lora.")[0] for name in arrays if ".lora." in name}:
        change = arrays.get(f"{module}.lora.scaling", 1) * arrays[f"{module}.lora.up"] @ arrays[f"{module}.lora.down"]
        weights[f"{module}.weight"] = arrays[f"{module}.weight"] + change
    return lm.with_weights(weights)
