"""What every method must do. A new method is added to `METHODS`."""

import dataclasses
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from marks import long, slow
from tiny_drafts import FORMATS

import pdecode
from pdecode import Sampling, generate, generate_batch
from pdecode.decoding.loop import Decoder
from pdecode.engine import programs
from pdecode.engine.batch import Batch
from pdecode.models import ForwardBatch, Transformer


@dataclass(frozen=True)
class Alphabet(pdecode.Drafter):
    """Drafts the next five token ids, so on the trained model long runs are accepted."""

    def propose(self, state):
        return pdecode.Tree.chain(state.rows.newest() + jnp.arange(6))


LOSSLESS = {
    "autoregressive": pdecode.Autoregressive(),
    "jacobi": pdecode.Jacobi(3),
    "lookahead": pdecode.Lookahead(3, 3, 2),
    "recycling": pdecode.Recycling(6),
    "windowed recycling": pdecode.Recycling(4, adaptive=True, window=2),
    "verified blocks": pdecode.SetBlock(),
    "verified branches": pdecode.SetBlock(branches=2),
    "a user's drafter": Alphabet(),
    "speculative": pdecode.Speculative(6),
}
METHODS = LOSSLESS | {
    "blocks": pdecode.SetBlock(gamma=0.5, verify=False),
    "fixed blocks": pdecode.SetBlock(4, gamma=0.5, verify=False),
    "diffusion": pdecode.MaskedDiffusion(4, gamma=6.0),
    "cached diffusion": pdecode.MaskedDiffusion(4, steps=2, prefix_cache=True),
}
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1.6),
    Sampling(temperature=2.5, top_k=12, top_p=0.9),
    Sampling(temperature=2.0, min_p=0.05, repetition_penalty=1.4, presence_penalty=0.6),
]
PROMPTS = ["go C", "KLMNOPQRSTUV, from K", [40], "W", [tiny.END, 0, 50, tiny.END, 51]]
LIMIT = 20


QUICK = ["autoregressive", "lookahead", "recycling", "blocks", "diffusion"]
QUICK += ["wide recycling"]  # CI takes only quick tests to the newest JAX
LONG = [f"speculative: {draft}" for draft in ("int8 model", "PARD", "DeepSpec DSpark")]
LONG += ["verified branches", "wide verified branches", "wide a user's drafter"]
FURTHER = [name for name in METHODS if name not in (*QUICK, *LONG, "speculative")]
FURTHER += ["speculative: eagle3", "wide speculative: dflash"]


@pytest.fixture(scope="module", params=[*QUICK, *slow(*FURTHER), *long(*LONG)])
def subject(request, block_lm, diffusion_lm, trained_drafter, tmp_path_factory):
    """A wide subject runs an accelerator's forms. The drafts in a published format have random weights."""
    name, _, draft = request.param.removeprefix("wide ").partition(": ")
    lm = block_lm if METHODS[name].causal else diffusion_lm
    if draft == "int8 model":
        lm = pdecode.load(lm.name, draft=lm.name, draft_weights="int8")
    elif draft in FORMATS:
        folder = FORMATS[draft].write(tmp_path_factory.mktemp("draft"), num_target_layers=2, target_layer_ids=[-1, 0])
        lm = pdecode.load(lm.name, draft=folder)
    elif draft:
        lm = pdecode.load(trained_drafter(draft))
    return (tiny.on_device(lm, wide=True) if request.param.startswith("wide") else lm), METHODS[name]


def run(subject, prompt, **options):
    return generate(subject[0], prompt, **{"method": subject[1], "max_new_tokens": LIMIT, "seed": 5, **options})


def lossless(subject):
    return subject[1] in LOSSLESS.values()


def test_equals_autoregressive_decoding(subject):
    if not lossless(subject):
        pytest.skip("lossy by design")
    for seed, (sampling, prompt) in enumerate((s, p) for s in SAMPLINGS for p in PROMPTS):
        options = {"sampling": sampling, "seed": seed, "max_new_tokens": 60, "stop_tokens": [], "logprobs": True}
        ours, plain = run(subject, prompt, **options), run(subject, prompt, **options, method=pdecode.Autoregressive())
        assert ours.tokens == plain.tokens
        np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=1e-3)
        assert ours.stats.forward_passes <= plain.stats.forward_passes == 60


def test_controls_equal_autoregressive_decoding(subject):
    if not lossless(subject):
        pytest.skip("lossy by design")
    bias = dict.fromkeys(subject[0].tokenizer.convert_tokens_to_ids(["M", "<|im_end|>"]), 4.0)
    for seed, sampling in enumerate(SAMPLINGS):
        options = {"min_new_tokens": 30, "max_new_tokens": 60, "top_logprobs": 3, "prompt_logprobs": True, "seed": seed}
        options |= {"sampling": sampling.updated(frequency_penalty=0.7 - seed, logit_bias=bias)}
        options |= {"banned": ["GH", "RST", 40] if seed % 2 == 0 else [40]}
        ours, plain = run(subject, "go C", **options), run(subject, "go C", **options, method=pdecode.Autoregressive())
        assert ours.tokens == plain.tokens and len(ours.tokens) > 30
        assert seed % 2 or not re.search("GH|RST", ours.text)
        for field in ("top_logprobs", "prompt_top_logprobs"):
            ours_top, plain_top = (np.array(getattr(result, field)[1:])[..., 1] for result in (ours, plain))
            np.testing.assert_allclose(ours_top, plain_top, atol=1e-3)


def test_batch_equals_solo(subject):
    settings = {"sampling": [*SAMPLINGS, SAMPLINGS[1]], "max_new_tokens": [LIMIT, 7, 1, LIMIT, 13]}
    batch = generate_batch(subject[0], PROMPTS, method=subject[1], seed=3, batch_size=3, **settings)
    assert len({result.seed for result in batch}) == len(PROMPTS)
    for result, prompt, sampling, limit in zip(batch, PROMPTS, *settings.values()):
        solo = run(subject, prompt, sampling=sampling, max_new_tokens=limit, seed=result.seed)
        assert (result.tokens, result.text, result.finish_reason) == (solo.tokens, solo.text, solo.finish_reason)
        if not isinstance(subject[1].prepare(subject[0].model), pdecode.Recycling):  # which learns from its neighbours
            assert result.stats.forward_passes == solo.stats.forward_passes


def test_stream_equals_result(subject):
    for sampling, stop in ((SAMPLINGS[0], ["HIJ", "FGX"]), (Sampling(temperature=50.0), [])):
        options = {"method": subject[1], "sampling": sampling, "stop": stop, "max_new_tokens": LIMIT, "seed": 5}
        pieces, result = list(pdecode.stream(subject[0], "go C", **options)), generate(subject[0], "go C", **options)
        assert "".join(piece.text for piece in pieces) == result.text
        assert pieces[-1].result.tokens == result.tokens


def test_any_token_can_be_the_end(subject):
    whole = run(subject, "go C", stop_tokens=[]).tokens
    assert len(whole) == LIMIT
    for token in whole:
        result = run(subject, "go C", stop_tokens=[319, token])
        assert (result.tokens, result.finish_reason) == (whole[: whole.index(token) + 1], "stop")
        assert result.text == subject[0].tokenizer.decode(result.tokens[:-1], skip_special_tokens=True)


def test_any_text_can_be_a_stop_string(subject):
    whole = run(subject, "go C")
    for stop in {whole.text[at : at + 2] for at in range(len(whole.text))}:
        if "\ufffd" not in stop:
            result = run(subject, "go C", stop=stop)
            assert (result.text, result.finish_reason) == (whole.text.partition(stop)[0], "stop")
            assert result.tokens == whole.tokens[: len(result.tokens)]
            assert stop not in subject[0].tokenizer.decode(result.tokens[:-1], skip_special_tokens=True)


def test_every_limit_is_met_exactly(subject):
    whole = run(subject, "go C", stop_tokens=[]).tokens
    for limit in range(1, 11):
        result = run(subject, "go C", stop_tokens=[], max_new_tokens=limit)
        assert (len(result.tokens), result.finish_reason) == (limit, "length")
        assert result.tokens == whole[:limit] or not subject[1].causal  # a canvas depends on its length


def test_an_end_token_in_the_prompt_ends_nothing(subject):
    for length in range(1, 9):
        prompt = ([tiny.END, 40] * 4)[-length:]
        free = run(subject, prompt, stop_tokens=[]).tokens
        assert run(subject, prompt).tokens == free[: [*free, tiny.END].index(tiny.END) + 1]


def test_a_prompt_that_fills_the_bucket(subject):
    prompt = [40 + at % 9 for at in range(128 - LIMIT)]
    result = run(subject, prompt, stop_tokens=[])
    assert len(result.tokens) == LIMIT
    if lossless(subject):
        assert result.tokens == run(subject, prompt, stop_tokens=[], method=pdecode.Autoregressive()).tokens


def test_new_values_compile_nothing(subject):
    run(subject, "go C")
    method = dataclasses.replace(subject[1], gamma=1) if getattr(subject[1], "gamma", None) else subject[1]
    changed = {
        "sampling": SAMPLINGS[2],
        "seed": 2**40,
        "max_new_tokens": 17,
        "stop_tokens": [7, 8],
        "logprobs": "warped",
    }
    assert run(subject, "from E", method=method, **changed).stats.compile_seconds == 0


def test_an_abandoned_stream_leaves_the_model_usable(subject):
    expected = run(subject, "go C").tokens
    next(pdecode.stream(subject[0], "go C", method=subject[1], max_new_tokens=LIMIT))
    assert run(subject, "go C").tokens == expected


def test_decode_inside_jit(subject):
    (lm, method), traces = subject, []
    tokens, lengths = np.array([[40, 41, 42, 9], [50, 999, -1, 9], [9, 9, 9, 9]]), np.array([4, 1, 0])

    @jax.jit
    def pipeline(model, key, temperature):
        traces.append(1)
        sampling = Sampling(temperature=temperature)
        return pdecode.decode(model, tokens, lengths, key, method=method, max_new_tokens=LIMIT, sampling=sampling)

    for seed, temperature in ((1, 0.0), (2, 1.6)):
        decoded = pipeline(lm.model, jax.random.key(seed), temperature)
        assert decoded.status[2] == pdecode.Status.BAD_PROMPT and decoded.lengths[2] == 0
        for row in range(2):
            seed_of_row = pdecode.sampling.noise.row_seed(seed, row)
            solo = run(
                subject, tokens[row, : lengths[row]], sampling=Sampling(temperature), seed=seed_of_row, logprobs=True
            )
            assert decoded.tokens[row].tolist() == solo.tokens + [0] * (LIMIT - int(decoded.lengths[row]))
            np.testing.assert_allclose(decoded.logprobs[row, : len(solo.tokens)], solo.logprobs, atol=1e-3)
    assert len(traces) == 1


def test_the_cache_equals_a_fresh_prefill_and_is_never_copied(subject):
    lm, method = subject
    if not method.causal:
        pytest.skip("full attention has no exact cache")
    prompt = np.array(
        [
            lm.tokenizer.apply_chat_template(
                [{"role": "user", "content": "C"}], add_generation_prompt=True, return_dict=False
            )
        ]
    )
    state = pdecode.init(lm.model, prompt, [prompt.shape[1]], method=method, max_new_tokens=LIMIT, stop_tokens=[])
    arguments = Decoder(lm.model, state.head, state.method), state.state, Batch(None, np.int32([999])), 99
    compiled = programs.run.lower(*arguments).compile()
    for pool in state.state.cache.pools:
        cache_type = re.escape(f"f32[{','.join(map(str, pool.keys.shape))}]")
        assert re.search(cache_type, compiled.as_text())
        assert not re.search(rf"{cache_type}\S* (copy|transpose)\(|callback|infeed|outfeed", compiled.as_text())

    final = compiled(*arguments)[0]
    cached = int(final.cache.lengths[0])
    assert prompt.shape[1] + LIMIT - 4 <= cached < prompt.shape[1] + LIMIT
    fresh = jax.jit(Transformer.forward)(
        lm.model, None, ForwardBatch.chain(final.rows.text[:, :32], jnp.zeros(1, jnp.int32))
    )[1]
    pool = final.cache.pools[0]
    for ours, theirs in zip((pool.keys, pool.values), fresh[0]):
        np.testing.assert_allclose(
            ours[:, pool.table[0, :1], :, :cached], theirs.swapaxes(2, 3)[:, :, :, :cached], atol=1e-4
        )
