"""Sampling rollouts inside a jitted training step. The weights change at every call, and nothing is compiled twice."""

import jax
import jax.numpy as jnp
import numpy as np

import pdecode

lm = pdecode.load("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = np.array([lm.tokenizer.encode("The best thing about the sea is")] * 4)
rows, size = prompt.shape
traces = []


@jax.jit
def update(model: pdecode.Transformer, key: jax.Array) -> tuple[pdecode.Transformer, jax.Array, jax.Array]:
    traces.append(1)
    sampling = pdecode.Sampling(temperature=1.0)
    out = pdecode.decode(model, prompt, np.full(rows, size), key, sampling=sampling, max_new_tokens=8)
    reward = (out.tokens % 2 == 0).mean(1)  # a stand-in for your own

    def objective(norm: jax.Array) -> tuple[jax.Array, jax.Array]:
        tuned = model.replace(final_norm=model.final_norm.replace(weight=norm))
        logprobs = pdecode.score(tuned, jnp.concatenate([prompt, out.tokens], 1), size + out.lengths)[:, size:]
        return ((reward - reward.mean()) * logprobs.sum(1)).mean(), logprobs

    gradient, scored = jax.grad(objective, has_aux=True)(model.final_norm.weight)
    norm = model.final_norm.replace(weight=model.final_norm.weight + 0.01 * gradient)
    return model.replace(final_norm=norm), reward.mean(), jnp.abs(scored - out.logprobs).max()


model = lm.model
for step in range(3):
    model, reward, gap = update(model, jax.random.key(step))
    print(f"step {step}: reward {reward:.2f}; decode and score agree within {gap:.0e}; traced {len(traces)} time")
