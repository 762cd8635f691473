"""Tiny drafters with random weights in each published format, and what each must guess, in NumPy float64.

Nothing here comes from pdecode, and nothing is cached. Each format states the layers that it means by hand.
"""

import json
from dataclasses import dataclass

import numpy as np
import tiny
from oracle import Weights
from safetensors.numpy import save_file

LAYERS, REDUCED, RANK, THETA = 7, 96, 8, 500.0
TARGET = Weights(tiny.weights("llama", num_hidden_layers=LAYERS))
_ONE = tiny.CONFIGS["llama"] | {"num_hidden_layers": 1, "rope_theta": THETA}
_TWO = _ONE | {"model_type": "qwen3", "num_hidden_layers": 2}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
_MARKOV = {"markov_rank": RANK, "markov_head_type": "vanilla", "enable_confidence_head": True}


@dataclass
class Format:
    config: dict
    states: tuple = ()  # indices into `Weights.states`
    has: tuple = ()  # the optional tensors
    rules: tuple = ()

    @property
    def own(self):
        return self.config.get("transformer_layer_config", self.config)

    def write(self, folder, without=(), **changes):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | changes))
        save_file({n: x for n, x in self.tensors().items() if n not in without}, folder / "model.safetensors")
        return folder

    def tensors(self):
        vocab, rng = self.config.get("draft_vocab_size") or tiny.VOCAB, np.random.RandomState(5)
        family = "qwen3" if "q_norm" in self.has else "llama"
        shapes = {n.removeprefix("model."): s for n, s in tiny.shapes(family, self.own).items() if "layers." in n}
        sizes = ({"fc": (64, 64 * len(self.states))} if self.states else {}) | {"norm": (64,)} | self.sizes()
        optional = {"embed_tokens": (tiny.VOCAB, 64), "lm_head": (vocab, 64), "input_norm": (64 * len(self.states),)}
        optional |= {f"fc_norm.{at}": (64,) for at in range(len(self.states))}
        optional |= {"markov_head.markov_w1": (tiny.VOCAB, RANK), "markov_head.markov_w2": (vocab, RANK)}
        sizes |= {name: size for name, size in optional.items() if name.partition(".")[0] in self.has}
        shapes |= {f"{name}.weight": size for name, size in sizes.items()}
        if "confidence_head" in self.has:
            inputs = 64 + RANK * ("markov_head" in self.has)
            shapes |= {"confidence_head.proj.weight": (1, inputs), "confidence_head.proj.bias": (1,)}
        tensors = {n: rng.normal(len(s) == 1, 0.2, s).astype(np.float32) for n, s in shapes.items()}
        if vocab < tiny.VOCAB:
            ids = np.sort(rng.permutation(tiny.VOCAB)[:vocab])
            tensors |= {"d2t": ids - np.arange(vocab), "t2d": np.isin(np.arange(tiny.VOCAB), ids)}
        return {n.replace("layers.0", "midlayer") if "midlayer" in self.has else n: x for n, x in tensors.items()}

    def ids(self):
        return np.flatnonzero(self.tensors().get("t2d", np.ones(tiny.VOCAB)))

    def fused(self, w, tokens):
        if not self.states:
            return TARGET.norm(TARGET.states(tokens)[-1], "norm")
        parts = [TARGET.states(tokens)[at] for at in self.states]
        x = np.hstack([w.norm(x, f"fc_norm.{at}") for at, x in enumerate(parts)] if "fc_norm.0" in w else parts)
        return w.linear(w.norm(x, "input_norm") if "input_norm" in w else x, "fc")

    def window(self, layer, count):
        """[count, count] whether a key is near enough."""
        slides = self.own.get("layer_types", ["full"] * 2)[layer] == "sliding_attention"
        return np.subtract.outer(range(count), range(count)) < (self.own["sliding_window"] if slides else count)


class Eagle(Format):
    def sizes(self):
        wide = {f"layers.0.self_attn.{part}_proj": (rows, 128) for part, rows in zip("qkv", (64, 32, 32))}
        return wide | {"layers.0.hidden_norm": (64,)}

    def guess(self, text, path):
        """The logits after the drafts in `path`, and no trust."""
        w = Weights({name.replace("midlayer", "layers.0"): x for name, x in self.tensors().items()})
        states, tokens = self.fused(w, text[:-1]), [*text[1:], *path]
        share = self.own.get("partial_rotary_factor", 1)
        while True:
            count = len(states)
            embedded = (w if "embed_tokens" in w else TARGET)["embed_tokens"][tokens[:count]]
            normed = w.norm(states, "layers.0.hidden_norm")
            pair = np.hstack([w.norm(embedded, "layers.0.input_layernorm"), normed])
            x = w.attention("layers.0", pair, np.tri(count) * self.window(0, count), THETA, share)
            x += normed if "normed residual" in self.rules else states
            x = (x + w.mlp("layers.0", x))[-1]
            if count == len(tokens):
                return (w if "lm_head" in w else TARGET).linear(w.norm(x, "norm"), "lm_head"), None
            states = np.vstack([states, w.norm(x, "norm") if "normed feedback" in self.rules else x])


class Block(Format):
    def sizes(self):
        return {"hidden_norm": (64,)}

    def guess(self, text, path):
        w, size, known = Weights(self.tensors()), self.config["block_size"], len(text) - 1
        context = w.norm(self.fused(w, text[:-1]), "hidden_norm")
        x = (w if "embed_tokens" in w else TARGET)["embed_tokens"][[text[-1], *[tiny.MASK] * (size - 1)]]
        for number in range(2):
            layer, mask = f"layers.{number}", self.window(number, known + size)
            mask &= np.tri(known + size, dtype=bool) | (f"causal {number}" not in self.rules)
            x = x + w.attention(layer, np.vstack([context, w.norm(x, f"{layer}.input_layernorm")]), mask, THETA)[known:]
            x = x + w.mlp(layer, x)
        hidden = w.norm(x, "norm")[len(path) + ("shifted" not in self.rules)]
        logits = w.linear(hidden, "lm_head") if "lm_head" in w else TARGET.linear(hidden, "lm_head")[self.ids()]
        if "markov_head.markov_w1" in w:
            before = w["markov_head.markov_w1"][[*text, *path][-1]]
            logits, hidden = logits + w.linear(before, "markov_head.markov_w2"), np.append(hidden, before)
        if "confidence_head.proj" not in w:
            return logits, None
        return logits, 1 / (1 + np.exp(-w.linear(hidden, "confidence_head.proj")[0]))


class Small(Format):
    def write(self, folder, **changes):
        return tiny.write(folder, "llama", seed=3, **self.config | changes)

    def ids(self):
        return np.arange(self.config["vocab_size"])

    def guess(self, text, path):
        path = [self.config["pard_token"]] * len(path) if "pard_token" in self.config else path
        return Weights(tiny.weights("llama", 3, **self.config)).logits([*text, *path])[-1], None


def _speculators(kind, layer, **settings):
    return {"speculators_model_type": kind, "transformer_layer_config": layer, "draft_vocab_size": REDUCED, **settings}


def _deepspec(kind, layer, **settings):
    return layer | {"model_type": "qwen3", "architectures": [kind], "num_target_layers": LAYERS, **settings}


_SPECFORGE = _ONE | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": REDUCED}
_NVIDIA = _SPECFORGE | {"draft_vocab_size": None}
_BLOCK, _OWN = {"block_size": 4, "mask_token_id": tiny.MASK}, ("q_norm", "embed_tokens", "lm_head")
FORMATS = {
    "small model": Small({"vocab_size": tiny.VOCAB + 8}),
    "PARD": Small({"vocab_size": tiny.VOCAB, "pard_token": 300, "spd_type": "pard"}),
    "SafeAILab EAGLE-3": Eagle(
        _SPECFORGE | {"architectures": ["LlamaForCausalLM"]}, (2, 3, 4), ("midlayer", "lm_head")
    ),
    "SpecForge EAGLE-3": Eagle(
        _SPECFORGE
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}, "fc_norm": True, "norm_output": False},
        (1, 3, 6),
        ("midlayer", "lm_head", "fc_norm"),
    ),
    "SpecForge EAGLE-3.1": Eagle(
        _SPECFORGE | {"norm_output": True}, (2, 3, 4), ("midlayer", "lm_head"), ("normed feedback",)
    ),
    "NVIDIA EAGLE-3": Eagle(
        _NVIDIA | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [4, 6, LAYERS], "norm_before_fc": True}},
        (4, 6, LAYERS),
        ("midlayer", "input_norm"),
    ),
    "NVIDIA EAGLE-3 on the final state": Eagle(
        _NVIDIA | {"eagle_config": {"use_aux_hidden_state": False}, "partial_rotary_factor": 0.5}, (), ("midlayer",)
    ),
    "speculators EAGLE-3": Eagle(
        _speculators("eagle3", _ONE | _SLIDING | {"model_type": "qwen3", "layer_types": ["sliding_attention"]})
        | {"eagle_aux_hidden_state_layer_ids": [1, 2, 5], "norm_before_fc": True}
        | {"norm_before_residual": True, "norm_output": True},
        (1, 2, 5),
        (*_OWN, "input_norm"),
        ("normed residual", "normed feedback"),
    ),
    "DeepSpec EAGLE-3": Eagle(
        _deepspec("Qwen3Eagle3Model", _ONE, target_layer_ids=[0, 1, 2, 4, 5]), (1, 2, 3, 5, 6), _OWN
    ),
    "z-lab DFlash": Block(
        _deepspec("DFlashDraftModel", _TWO, block_size=5)
        | {"dflash_config": {"target_layer_ids": [1, 4], "mask_token_id": tiny.MASK}},
        (2, 5),
        ("q_norm",),
    ),
    "speculators DFlash": Block(
        _speculators("dflash", _TWO | _SLIDING, aux_hidden_state_layer_ids=[1, 4], **_BLOCK),
        (1, 4),
        ("q_norm",),
        ("causal 0",),
    ),
    "DeepSpec DFlash": Block(
        _deepspec(
            "Qwen3DSparkModel", _TWO, target_layer_ids=[1, 4], markov_rank=0, enable_confidence_head=False, **_BLOCK
        ),
        (2, 5),
        _OWN,
        ("shifted",),
    ),
    "DeepSpec DSpark": Block(
        _deepspec(
            "Qwen3DSparkModel", _TWO, target_layer_ids=[-1, 3], confidence_head_with_markov=True, **_BLOCK, **_MARKOV
        ),
        (0, 4),
        (*_OWN, "markov_head", "confidence_head"),
        ("shifted",),
    ),
    "speculators DSpark": Block(
        _speculators("dspark", _TWO | _SLIDING, aux_hidden_state_layer_ids=[2, 6], markov_rank=RANK, **_BLOCK)
        | {"sliding_window_non_causal": True},
        (2, 6),
        (*_OWN, "markov_head", "confidence_head"),
        ("shifted",),
    ),
}
