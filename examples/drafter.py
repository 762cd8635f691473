"""A new drafter: prompt lookup. It proposes what followed the newest token's last occurrence."""

from dataclasses import dataclass

import jax.numpy as jnp

import pdecode


@dataclass(frozen=True)
class Lookup(pdecode.Drafter):
    length: int = 3

    def propose(self, state: pdecode.State) -> pdecode.Tree:
        rows = state.rows
        newest, places = rows.newest(), jnp.arange(rows.text.shape[1])
        earlier = (rows.text == newest) & (places < rows.lengths[:, None] - 1)
        followers = rows.read(jnp.where(earlier, places, 0).max(1) + 1, self.length)
        return pdecode.Tree.chain(jnp.concatenate([newest, followers], 1))


lm = pdecode.load("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = "Repeat this sentence: The quick brown fox jumps over the lazy dog."
ours, plain = (pdecode.generate(lm, prompt, method=m, max_new_tokens=24) for m in (Lookup(), pdecode.Autoregressive()))
assert ours.tokens == plain.tokens  # whatever a drafter proposes, the verifier keeps the output the same
print(ours.text)
print(f"{ours.stats.forward_passes} passes instead of {plain.stats.forward_passes}")
