"""Asynchronous GRPO (arXiv 2402.03300) over two turns and a tool: a LoRA learns to look a number up and to report it.

The engine plays the next episodes while the trainer learns from the last ones, and takes new weights as they come.
"""

import argparse
import asyncio
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pdecode

SYSTEM = 'First reply "lookup" and the name. Then reply with the number alone.'
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"]
TURN = {"sampling": pdecode.Sampling(temperature=1.0), "max_new_tokens": 8, "logprobs": "tempered"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--groups", type=int, default=2, help="questions in a step")
parser.add_argument("--samples", type=int, default=8, help="episodes for each question")
parser.add_argument("--width", type=int, default=96, help="the most tokens of an episode")
parser.add_argument("--seed", type=int, default=0)
settings = parser.parse_args()

base = pdecode.load(settings.model)
lm = base.with_weights(pdecode.add_lora(base, rank=8, key=settings.seed, alpha=16))
optimiser, rng = optax.adam(1e-3), random.Random(settings.seed)


async def episode(engine, name, rooms, seed):
    """Returns the conversation and its reward.

    The tool looks up the first name that the model mentions. A model with a format for calls would take `tools=`.
    """
    talk = pdecode.Conversation(lm, f"Which room is {name} in?", system=SYSTEM)
    call = await engine.submit(talk, seed=seed, **TURN)
    asked = next((word for word in re.findall(r"\w+", call.text) if word in rooms), None)
    talk.append(call, {"role": "tool", "content": f"Room {rooms[asked]}." if asked else "Unknown name."})
    talk.append(answer := await engine.submit(talk, seed=seed + 1, **TURN))
    is_right = re.findall(r"\d+", answer.text) == [str(rooms[name])]
    ended = [turn.finish_reason == "stop" for turn in (call, answer)]
    return talk, 0.2 * (asked == name) + is_right * (0.4 + 0.2 * sum(ended))


async def play(engine):
    episodes = []
    for name in rng.sample(NAMES, settings.groups):
        rooms = dict(zip(NAMES, rng.sample(range(10, 100), len(NAMES))))
        episodes += [episode(engine, name, rooms, rng.getrandbits(32)) for _ in range(settings.samples)]
    return zip(*await asyncio.gather(*episodes))


@jax.jit(donate_argnames=("lora", "state"))
def learn(model, lora, state, tokens, lengths, mask, sampled, advantages):
    def loss(lora):
        logprobs, entropies = pdecode.score(model.with_arrays(lora), tokens, lengths, entropies=True)
        ratio = jnp.exp(mask * (logprobs - sampled))  # It corrects for the age of the weights that sampled a token.
        gains = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        return -(mask * gains).sum() / mask.sum(), (mask * entropies).sum() / mask.sum()

    gradient, entropy = jax.grad(loss, has_aux=True)(lora)
    updates, state = optimiser.update(gradient, state)
    return optax.apply_updates(lora, updates), state, entropy


def train_on(engine, lora, state, talks, rewards):
    def padded(rows):
        return np.array([np.pad(row, (0, settings.width - len(row))) for row in rows], np.float32)

    rewards = np.reshape(rewards, (settings.groups, settings.samples))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    mask, sampled = padded(talk.mask for talk in talks), padded(talk.logprobs for talk in talks)
    texts = pdecode.encode(lm, talks, width=settings.width)
    lora, state, entropy = learn(lm.model, lora, state, *texts, mask, sampled, advantages.reshape(-1, 1))
    return lora, state, entropy, engine.update_weights(lora)


async def main():
    lora = jax.tree.map(jnp.copy, lm.model.arrays("lora"))
    state = optimiser.init(lora)
    with pdecode.Engine(lm, settings.groups * settings.samples) as engine:
        talks, rewards = await play(engine)
        for _ in range(settings.steps):
            training = asyncio.to_thread(train_on, engine, lora, state, talks, rewards)
            (lora, state, entropy, version), played = await asyncio.gather(training, play(engine))
            made_by = sorted({own for talk in talks for own in talk.weight_versions if own >= 0})
            turns = [message["content"] for message in talks[0].messages]
            print(f"version {version}: reward {np.mean(rewards):.2f}, entropy {entropy:.2f}, from {made_by}; {turns}")
            talks, rewards = played
    return lm.with_weights(lora)


trained = asyncio.run(main())  # pdecode.save(trained, "my-lora", to="peft") writes it for PEFT, vLLM and SGLang.
