"""A whole GRPO loop (arXiv 2402.03300): a LoRA learns to answer in capital letters. Nothing is compiled twice."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pdecode

PROMPTS = ["Name a river.", "Greet me.", "What is snow?", "Name a bird.", "Say thanks.", "What is the sea?"]
STEPS, PROMPTS_A_STEP, SAMPLES, TEMPERATURE = 20, 2, 8, 1.0

lm = pdecode.load("HuggingFaceTB/SmolLM2-135M-Instruct", weights="float32")
model = pdecode.add_lora(lm.model, rank=8, key=jax.random.key(0))
optimiser = optax.adam(2e-3)


def reward(text: str) -> float:
    return sum(letter.isupper() for letter in text) / max(len(text), 8)


@jax.jit
def roll_out(model, tokens, lengths, key):
    sampling = pdecode.Sampling(temperature=TEMPERATURE)
    options = {"n": SAMPLES, "max_new_tokens": 12, "logprobs": "tempered"}
    return pdecode.decode(model, tokens, lengths, key, sampling=sampling, **options)


@jax.jit
def learn(model, state, tokens, lengths, out, rewards):
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    advantages = advantages.reshape(-1, 1) * (jnp.arange(out.tokens.shape[1]) < out.lengths[:, None])

    def loss(lora):
        logprobs = pdecode.score(model.with_arrays(lora), tokens, lengths, temperature=TEMPERATURE, outputs=out)
        ratio = jnp.exp(logprobs - out.logprobs)
        gains = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        return -(gains.sum(1) / out.lengths).mean(), jnp.abs(logprobs - out.logprobs).max()

    gradient, gap = jax.grad(loss, has_aux=True)(lora := model.arrays("lora"))
    updates, state = optimiser.update(gradient, state)
    return optax.apply_updates(lora, updates), state, gap


state, history = optimiser.init(model.arrays("lora")), []
all_tokens, all_lengths = pdecode.encode(lm, PROMPTS, system="Be brief.")
for step in range(STEPS):
    chosen = np.random.default_rng(step).choice(len(PROMPTS), PROMPTS_A_STEP, replace=False)
    tokens, lengths = all_tokens[chosen], all_lengths[chosen]
    out = roll_out(model, tokens, lengths, jax.random.key(step))
    texts = [
        lm.tokenizer.decode(row[:count], skip_special_tokens=True)
        for row, count in zip(out.tokens.tolist(), out.lengths)
    ]
    rewards = np.reshape([reward(text) for text in texts], (-1, SAMPLES))
    lora, state, gap = learn(model, state, tokens, lengths, out, rewards)
    model = model.with_arrays(lora)
    history.append(rewards.mean())
    print(f"step {step}: reward {history[-1]:.2f}; sampling and scoring agree within {gap:.0e}; {texts[0]!r}")

print(repr(pdecode.generate(lm.with_weights(model), "Name a tree.", system="Be brief.", max_new_tokens=12).text))
