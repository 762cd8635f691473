"""The experts that sampling used, and their replay: against a router in NumPy."""

import jax
import numpy as np
import pytest
import tiny
from engines import FREE, METHOD, PLAIN, ROWS
from marks import slow

import pdecode
from pdecode import SettingError

PROMPT, OPTIONS = tiny.words(0, 21), {"max_new_tokens": 20, "seed": 0, "logprobs": True, **FREE}


@pytest.fixture(scope="module")
def moe_folder(made):
    return made("routed", lambda path: tiny.write(path, "qwen3_moe"))


@pytest.fixture(scope="module")
def moe(moe_folder):
    return pdecode.load(moe_folder, routing=True)


def with_experts_renumbered(lm):
    """Returns the model with its routers' rows rolled, so that they now prefer other experts."""
    return lm.with_weights({name: np.roll(x, 1, 0) for name, x in lm.model.arrays("router").items()})


def scored(lm, tokens, **options):
    return np.asarray(pdecode.score(lm, [tokens], [len(tokens)], **options))[0, len(PROMPT) :]


@pytest.mark.full
def test_they_are_the_experts_of_transformers(moe_folder, moe):
    import torch
    from transformers import AutoModelForCausalLM

    result = pdecode.generate(moe, PROMPT, method=METHOD, **OPTIONS)
    model = AutoModelForCausalLM.from_pretrained(moe_folder)
    routers = model(torch.tensor([PROMPT + result.tokens[:-1]]), output_router_logits=True).router_logits
    logits = np.stack([own.detach().numpy() for own in routers], 1)
    best = -np.sort(-logits)[..., : result.routing.shape[2]]
    np.testing.assert_allclose(np.take_along_axis(logits, result.routing, 2), best, atol=1e-3)


@pytest.mark.parametrize("mesh", [None, *slow("data=2,model=2")])
def test_every_way_to_sample_gives_the_routing_that_replays_its_scores(moe_folder, mesh):
    moe = pdecode.load(moe_folder, routing=True, mesh=mesh)
    first, second = pdecode.generate_batch(moe, [PROMPT], n=2, method=METHOD, **OPTIONS)
    assert first.routing.shape == (40, 2, moe.model.config.moe.top_k) and (second.stats.cached_tokens or mesh)
    for result in (first, second):
        assert result.routing.min() >= 0
        replayed = scored(moe, PROMPT + result.tokens, routing=[result.routing])
        np.testing.assert_allclose(replayed, result.logprobs, atol=1e-3)
    prompts = pdecode.encode(moe, [PROMPT, PROMPT[:5]])
    out = pdecode.decode(moe, *prompts, 0, n=2, method=METHOD, max_new_tokens=9, **FREE)
    assert (np.asarray(out.routing) >= 0).all((2, 3)).sum(1).tolist() == [29, 29, 13, 13]
    np.testing.assert_allclose(pdecode.score(moe, *prompts, outputs=out, routing=out.routing), out.logprobs, atol=1e-3)


def test_a_replay_overrules_the_router_and_leaves_it_a_gradient(moe):
    result, changed = pdecode.generate(moe, PROMPT, method=PLAIN, **OPTIONS), with_experts_renumbered(moe)
    text, count = PROMPT + result.tokens, moe.model.config.moe.num_experts
    own = scored(changed, text)
    assert np.abs(scored(changed, text, routing=[result.routing]) - own).max() > 0.1
    np.testing.assert_allclose(scored(changed, text, routing=[0 * result.routing - 1]), own, atol=1e-4)

    # With the experts rolled too, the model is the same but for their numbers.
    rolled = {name: np.roll(x, len(x) // count, 0) for name, x in moe.model.arrays("experts.").items()}
    same = scored(moe.with_weights(rolled), text, routing=[(result.routing + 1) % count])
    np.testing.assert_allclose(same, result.logprobs, atol=1e-3)

    def total(routers):
        return pdecode.score(changed.model.with_arrays(routers), [text], [41], routing=[result.routing]).sum()

    assert all(np.abs(x).max() > 0 for x in jax.grad(total)(changed.model.arrays("router")).values())


def test_a_token_keeps_its_experts_when_the_weights_change_under_it(moe):
    talk, changed = pdecode.Conversation(moe, "hi"), with_experts_renumbered(moe)
    with pdecode.Engine(moe, ROWS, method=PLAIN) as engine:
        talk.append(before := engine.submit(talk, **OPTIONS).result(), {"role": "user", "content": "more"})
        expected = engine.submit(talk, **OPTIONS).result()
        engine.pause()
        request = engine.submit(talk, **OPTIONS | {"max_new_tokens": 200})
        engine._send(lambda driver: (driver.resume(), driver.core.step(), driver.pause(None)))
        engine.update_weights(changed.model)
        engine.resume()
        result = request.result()
        again = engine.submit(talk, **OPTIONS).result()
    old = len(talk.tokens) + result.weight_versions.count(0) - 1
    assert old >= len(talk.tokens) and (result.routing[:old] == expected.routing[:old]).all()
    assert (again.routing[:9] != before.routing[:9]).any() and result.routing.min() >= 0
    talk.append(again)
    assert (talk.routing[: len(before.routing)] == before.routing).all() and len(talk.routing) == len(talk.tokens) - 1


def test_routing_that_does_not_fit_is_refused(folder, lm, moe):
    with pytest.raises(SettingError, match="experts"):
        pdecode.load(folder, routing=True)
    good = np.zeros((1, 3, 2, moe.model.config.moe.top_k), int)
    for model, routing, cause in (
        (lm, good, "experts"),
        (moe, good[0], "shape"),
        (moe, good + 99, "99"),
        (moe, [None], "load"),
    ):
        with pytest.raises(SettingError, match=cause):
            pdecode.score(model, [[5, 6, 7]], [3], routing=routing)
