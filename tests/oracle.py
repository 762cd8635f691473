"""The tiny Llama and its sampling in NumPy float64, with no cache and nothing from pdecode."""

import numpy as np
import tiny


class Weights:
    """The parts of a Llama or Qwen3 layer with heads of 16, on tensors under Hugging Face's names."""

    def __init__(self, tensors):
        self.tensors = {name.removeprefix("model."): array for name, array in tensors.items()}

    def __getitem__(self, name):
        return self.tensors[f"{name}.weight"].astype(np.float64)

    def __contains__(self, name):
        return f"{name}.weight" in self.tensors

    def norm(self, x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * self[name]

    def linear(self, x, name):
        return x @ self[name].T + self.tensors.get(f"{name}.bias", 0)

    def cached(self, x):
        return x

    def attention(self, layer, x, mask, theta=1e4, share=1):
        """Row i of `x` stands at position i. That `share` of each head is rotated."""

        def heads(part):
            y = self.linear(x, f"{layer}.self_attn.{part}_proj").reshape(len(x), -1, 16).swapaxes(0, 1)
            return self.norm(y, name) if (name := f"{layer}.self_attn.{part}_norm") in self else y

        def rotate(y):
            n = int(8 * share)
            angles = np.outer(range(len(x)), theta ** (-np.arange(n) / n))
            turned = (y[..., :n] + 1j * y[..., n : 2 * n]) * np.exp(1j * angles)
            return np.concatenate([turned.real, turned.imag, y[..., 2 * n :]], -1)

        q, k, v = map(heads, "qkv")
        scores = np.where(mask, rotate(q) @ self.cached(rotate(k)).repeat(2, 0).swapaxes(1, 2) / 4, -np.inf)
        mixed = (softmax(scores) @ self.cached(v).repeat(2, 0)).swapaxes(0, 1).reshape(len(x), -1)
        return self.linear(mixed, f"{layer}.self_attn.o_proj")

    def mlp(self, layer, x):
        x = self.norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (self.linear(x, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        return self.linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")

    def states(self, tokens):
        """The residual stream as it enters each layer, and after the last."""
        states = [self["embed_tokens"][list(tokens)]]
        while f"{(layer := f'layers.{len(states) - 1}')}.input_layernorm" in self:
            x = states[-1] + self.attention(
                layer, self.norm(states[-1], f"{layer}.input_layernorm"), np.tri(len(tokens))
            )
            states.append(x + self.mlp(layer, x))
        return states

    def logits(self, tokens):
        return self.linear(self.norm(self.states(tokens)[-1], "norm"), "lm_head")


logits = Weights(tiny.weights("llama")).logits


def in_bytes(x):
    """Each block of 32 columns in 127 steps of its largest size, as the CPU's integer products read it."""
    blocks = np.float64(x).reshape(*x.shape[:-1], -1, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.round(blocks / np.where(step > 0, step, 1)) * step).reshape(x.shape)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def greedy(prompt, count, repetition=1.0, presence=0.0, frequency=0.0, bias=(), allows=lambda output: True):
    """`allows` says whether an output may stand."""
    text = list(prompt)
    for _ in range(count):
        scores, seen, output = logits(text)[-1], list(set(text)), text[len(prompt) :]
        scores[list(dict(bias))] += list(dict(bias).values())
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
        scores[list(set(output))] -= presence
        scores -= frequency * np.bincount(np.array(output, int), minlength=len(scores))
        text.append(next(token for token in np.argsort(-scores).tolist() if allows([*output, token])))
    return text[len(prompt) :]


def logprobs(tokens):
    """[n, V] after each token."""
    return np.log(softmax(logits(tokens)))


def warped(scores, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution that is sampled, by sorting."""
    order = np.argsort(-scores)
    probabilities = softmax(scores[order][: top_k or None] / temperature)
    probabilities *= (np.cumsum(probabilities) - probabilities < top_p) & (probabilities >= min_p * probabilities[0])
    result = np.zeros(len(scores))
    result[order[: len(probabilities)]] = probabilities / probabilities.sum()
    return result
