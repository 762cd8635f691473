"""The certified head against the dense one."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import Bench, benchmark, encoded, print_table

import pdecode
from pdecode.bench.methods import Entrant, compare
from pdecode.devices.tuning import seconds_of
from pdecode.head import CertifiedHead, DenseHead, Head
from pdecode.head.timing import picked_tokens
from pdecode.models import ForwardBatch, Transformer
from pdecode.models.memory import bytes_per_device

_TEMPERATURES = 0.0, 0.7
_BETWEEN_USES = 2**28  # bytes, which push a copy of the head out of the processor's cache


def alone(model: Transformer, heads: dict[str, Head], hidden: np.ndarray, temperature: float, room: int) -> list[str]:
    """Returns each head's speed over the dense one's, and the share of its tokens that are the same.

    Between two tokens a model's layers push its head out of the cache. Here copies of the head take turns instead.
    """
    count = min(4 * room // model.output.weight.nbytes + 1, len(hidden))
    models, states = [jax.tree.map(jnp.copy, model) for _ in range(count)], jax.device_put(list(hidden[:, None, None]))
    copies = {name: [jax.tree.map(jnp.copy, x) for _ in models] for name, x in {"dense": DenseHead(), **heads}.items()}
    heat = jnp.float32(temperature)

    def run(own: list[Head]) -> list[jax.Array]:
        return [picked_tokens(models[at % count], own[at % count], x, heat, at) for at, x in enumerate(states)]

    tokens = {name: np.array(run(own)) for name, own in copies.items()}
    seconds = seconds_of({name: lambda own=own: run(own) for name, own in copies.items()})
    return [f"{seconds['dense'] / seconds[x]:.2f}x, {(tokens[x] == tokens['dense']).mean():.0%}" for x in heads]


def with_vocabulary(model: Transformer, size: int) -> Transformer:
    """Returns the model with more tokens. Each new row of its head lies halfway between two of its own."""
    own = np.float32(model.output.weight)
    first, second = np.random.default_rng(0).integers(len(own), size=(2, size - len(own)))
    weight = jnp.asarray(np.concatenate([own, (own[first] + own[second]) / 2]), model.output.weight.dtype)
    config = model.config.replace(vocab_size=size)
    return model.replace(embedding=model.embedding.replace(weight=weight), head=None, config=config)


def share_in_doubt(model: Transformer, head: CertifiedHead, hidden: np.ndarray) -> float:
    first_stage = head.replace(bound=head.coarse or head.bound)
    return float((first_stage.bounds(model, hidden)[1] >= model.logits(hidden).max(1, keepdims=True)).mean())


@benchmark
def head(bench: Bench, vocabulary: int = 150_000) -> None:
    """The certified head against the dense one: in whole decodes, alone, and alone with a larger vocabulary."""
    lm = bench.load()
    room = lm.model.config.max_model_len - 96
    prompts = [tokens[-room:] for tokens in encoded(lm, (prompt[-3 * room :] for prompt in bench.prompts()))]
    default, rows = pdecode.certified_head(lm, measure=False), []
    for temperature in _TEMPERATURES:
        options = {"method": pdecode.Autoregressive(), "max_new_tokens": bench.size(96, 8), "seed": 0}
        options["sampling"] = pdecode.Sampling(temperature)
        entrants = {"dense": Entrant(lm, **options), "certified": Entrant(lm, head=default, **options)}
        dense, certified = compare(entrants, prompts).values()
        results = entrants["certified"].measurement.results
        fallbacks = np.average([x.stats.head_fallback_rate for x in results], weights=[len(x.tokens) for x in results])
        ratio = certified["tokens_per_second"] / dense["tokens_per_second"]
        rows.append((temperature, f"{ratio:.2f}x", f"{certified['matched']}/{len(prompts)}", f"{fallbacks:.2%}"))
    print_table(["temperature", "a whole decode", "same outputs", "fallbacks"], rows)

    def last_states(text: list[int]) -> np.ndarray:
        batch = ForwardBatch.chain(np.array([text]), np.zeros(1, np.int32))
        return np.asarray(lm.model.forward(None, batch).hidden[0, -16:])

    hidden = np.concatenate([last_states(prompt + x.tokens) for prompt, x in zip(prompts[:8], results)])
    for model in (lm.model, with_vocabulary(lm.model, bench.size(vocabulary, 2 * lm.model.config.vocab_size))):
        heads = {"default": default if model is lm.model else pdecode.certified_head(model, measure=False)}
        heads["int8 alone"] = heads["default"].replace(coarse=None)
        for bound in bench.size(("int4", "clusters"), ()) if model is lm.model else ():
            heads[bound] = pdecode.certified_head(model, bound, measure=False)
        light = model.located().without_layers()
        speeds = [alone(light, heads, hidden, heat, bench.size(_BETWEEN_USES, 0)) for heat in _TEMPERATURES]
        sizes = [f"{bytes_per_device(x) / 1e6:.1f} MB" for x in heads.values()]
        doubts = [f"{share_in_doubt(light, x, hidden):.3%}" for x in heads.values()]
        headings = f"{model.config.vocab_size} tokens", "in doubt", "greedy", "at 0.7", "index"
        print_table(headings, zip(heads, doubts, *speeds, sizes))
