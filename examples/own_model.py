"""A transformer of your own, in Flax NNX, under pdecode. Only its attention and four attributes are pdecode's."""

import jax
import jax.numpy as jnp
import transformers
from flax import nnx

import pdecode


def rotated(x, positions):
    """Applies rotary position embeddings to `x` [B, T, heads, D]."""
    half = x.shape[-1] // 2
    angles = positions[:, :, None, None] / 10_000 ** (jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, size, heads, spec, rngs):
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(size, rngs=rngs), nnx.RMSNorm(size, rngs=rngs)
        self.query = nnx.LinearGeneral(size, (heads, spec.head_dim), rngs=rngs)
        self.key = nnx.LinearGeneral(size, (spec.num_kv_heads, spec.head_dim), rngs=rngs)
        self.value = nnx.LinearGeneral(size, (spec.num_kv_heads, spec.head_dim), rngs=rngs)
        self.output = nnx.LinearGeneral((heads, spec.head_dim), size, axis=(-2, -1), rngs=rngs)
        self.up, self.down = nnx.Linear(size, 4 * size, rngs=rngs), nnx.Linear(4 * size, size, rngs=rngs)

    def __call__(self, x, positions, cache):
        normed = self.attention_norm(x)
        queries, keys = rotated(self.query(normed), positions), rotated(self.key(normed), positions)
        mixed, cache = pdecode.paged_attention(queries, keys, self.value(normed), cache)
        x += self.output(mixed)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)))), cache


class Decoder(nnx.Module):
    """It meets `pdecode.Model`. Its first layer has a sliding window, and its second sees the whole text."""

    def __init__(self, vocab_size, rngs, hidden_size=64, window=24):
        self.vocab_size, self.hidden_size, self.max_model_len = vocab_size, hidden_size, 512
        self.cache_specs = pdecode.CacheSpec(2, 16, window), pdecode.CacheSpec(2, 16)
        self.embedding = nnx.Embed(vocab_size, hidden_size, rngs=rngs)
        self.blocks = nnx.List([Block(hidden_size, 4, spec, rngs) for spec in self.cache_specs])
        self.norm, self.head = nnx.RMSNorm(hidden_size, rngs=rngs), nnx.Linear(hidden_size, vocab_size, rngs=rngs)

    def __call__(self, tokens, positions, caches):
        x, updated = self.embedding(tokens), []
        for block, cache in zip(self.blocks, caches):
            x, cache = block(x, positions, cache)
            updated.append(cache)
        return self.norm(x), updated

    def logits(self, hidden):
        return self.head(hidden)


def sharded(model, mesh):
    """Splits the heads, the MLP and the vocabulary over the mesh's `model` axis, and copies the rest to each device."""
    columns, rows = jax.P(None, "model"), jax.P("model")
    specs = dict.fromkeys(("query", "key", "value", "up", "head"), columns) | {"output": rows, "down": rows}

    def place(path, array):
        module, name = jax.tree_util.keystr(path, simple=True, separator=" ").split()[-3:-1]
        return jax.device_put(array, jax.NamedSharding(mesh, specs[module] if name == "kernel" else jax.P()))

    return jax.tree.map_with_path(place, model)


def main(tokenizer):
    model = Decoder(len(tokenizer), nnx.Rngs(0))  # Its weights are random, so only the form of its text makes sense.
    shards = min(jax.device_count(), 2)
    model = sharded(model, jax.make_mesh((1, shards), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2))
    method = pdecode.Recycling(4)

    @jax.jit
    def roll_out(model, tokens, lengths):
        return pdecode.decode(model, tokens, lengths, method=method, max_new_tokens=12).tokens

    lm = pdecode.LanguageModel(model, tokenizer)
    print(roll_out(model, *pdecode.encode(lm, ["Name a river."])))
    print(pdecode.generate(lm, "When?", method=method, constraint=pdecode.Regex(r"[0-9]{4}-[0-9]{2}")).text)
    with pdecode.Engine(lm, batch_size=2, method=method) as engine:
        print(engine.submit("Is it so?", constraint=pdecode.Choice(["yes", "no"])).result().text)


if __name__ == "__main__":
    main(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
