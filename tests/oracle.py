"""The tiny Llama and its sampling in NumPy float64, with no cache and nothing from pdecode."""

import numpy as np
import tiny

WEIGHTS = {name: array.astype(np.float64) for name, array in tiny.weights("llama").items()}


def logits(tokens):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * WEIGHTS[f"model.{name}.weight"]

    def linear(x, name):
        return x @ WEIGHTS[f"model.{name}.weight"].T

    def heads(x):
        return x.reshape(len(tokens), -1, 16).swapaxes(0, 1)

    def rotate(x):
        turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * np.outer(range(len(tokens)), 1e4 ** (-np.arange(8) / 8)))
        return np.concatenate([turned.real, turned.imag], -1)

    x = WEIGHTS["model.embed_tokens.weight"][list(tokens)]
    for layer in ("layers.0", "layers.1"):
        q, k, v = (heads(linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{p}_proj")) for p in "qkv")
        scores = np.where(np.tri(len(tokens)), rotate(q) @ rotate(k).repeat(2, 0).swapaxes(1, 2) / 4, -np.inf)
        x = x + linear((softmax(scores) @ v.repeat(2, 0)).swapaxes(0, 1).reshape(x.shape), f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{p}_proj") for p in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return norm(x, "norm") @ WEIGHTS["lm_head.weight"].T


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def greedy(prompt, count, repetition=1.0, presence=0.0):
    text = list(prompt)
    for _ in range(count):
        scores, seen = logits(text)[-1], list(set(text))
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
        scores[list(set(text[len(prompt) :]))] -= presence
        text.append(int(scores.argmax()))
    return text[len(prompt) :]


def warped(scores, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution that is sampled, by sorting."""
    order = np.argsort(-scores)
    probabilities = softmax(scores[order][: top_k or None] / temperature)
    probabilities *= (np.cumsum(probabilities) - probabilities < top_p) & (probabilities >= min_p * probabilities[0])
    result = np.zeros(len(scores))
    result[order[: len(probabilities)]] = probabilities / probabilities.sum()
    return result
