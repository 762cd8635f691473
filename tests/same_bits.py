"""Every way of getting a token's log-probability, beside plain decoding of one request."""

import jax
import numpy as np

import pdecode

METHODS = [pdecode.Jacobi(3), pdecode.Lookahead(3, 3, 2), pdecode.Recycling(8), pdecode.Recycling(12, adaptive=True)]


def differing(lm, prompts, count, methods=METHODS, sampling=None):
    """For each way, how many of the prompts' `count` new tokens get another log-probability, or are other tokens.

    Also how often the engine preempted, and how many tokens came from the prefix cache.
    """
    options = {"max_new_tokens": count, "stop_tokens": [], "logprobs": "tempered", "sampling": sampling}
    plain, seeds = pdecode.Autoregressive(), range(len(prompts))

    def one_by_one(method, **more):
        return [pdecode.generate(lm, x, method=method, seed=seed, **options, **more) for x, seed in zip(prompts, seeds)]

    def together(method, **more):
        with pdecode.Engine(lm, len(prompts), method=method, **more) as engine:
            requests = [engine.submit(x, seed=seed, **options) for x, seed in zip(prompts, seeds)]
            return [request.result() for request in requests], engine.metrics()["preemptions"]

    alone, cache = one_by_one(plain), pdecode.PromptCache(2 * len(prompts))
    ways = {repr(method): one_by_one(method) for method in methods}
    ways |= {"in a batch": together(plain)[0], "drafted in a batch": together(methods[-1])[0]}
    # This cache holds the prompts and a little more.
    page = lm.model.cache_layout.page_size
    tight = page * max(sum(len(x) // page + 1 for x in prompts) + 1, (max(map(len, prompts)) + count) // page + 2)
    ways["preempted"], preemptions = together(plain, cache_tokens=tight)
    for prompt in prompts:
        pdecode.generate(lm, prompt[:-3], method=plain, max_new_tokens=1, cache=cache)
    ways["after a cached prefix"] = one_by_one(plain, cache=cache)
    cached = sum(x.stats.cached_tokens for x in ways["after a cached prefix"])
    found = {name: [(x.tokens, x.logprobs) for x in results] for name, results in ways.items()}

    tokens = np.array([prompt + [0] * (max(map(len, prompts)) - len(prompt)) for prompt in prompts])
    lengths, keys = [*map(len, prompts)], jax.vmap(jax.random.key)(np.array(seeds))
    pure = pdecode.decode(lm, tokens, lengths, keys, method=methods[0], **options)
    scores = pdecode.score(lm, tokens, lengths, temperature=sampling.temperature if sampling else 1.0, outputs=pure)
    found |= {
        name: [*zip(pure.tokens.tolist(), x.tolist())] for name, x in (("decode", pure.logprobs), ("score", scores))
    }
    expected = np.array([(x.tokens, x.logprobs) for x in alone])
    return {name: int((np.array(own) != expected).any(1).sum()) for name, own in found.items()}, preemptions, cached
