"""DiffusionGemma, against transformers' model and its sampler."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import passes
import pytest
import tiny
from reference_logits import COLUMNS, READ, transformers_class

import pdecode
from pdecode.models import ForwardBatch
from pdecode.sampling import noise

pytestmark = pytest.mark.filterwarnings("ignore:.* is multimodal")
PROMPT = tiny.PROBE[:READ].tolist()
ASKED = {"max_denoising_steps": 9, "t_max": 0.3, "t_min": 0.05, "stability_threshold": 1, "confidence_threshold": 0.3}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return pdecode.load(tiny.write(tmp_path_factory.mktemp("gemma"), "diffusion_gemma"))


def test_transformers_logits_of_a_canvas_at_first_and_given_its_prediction(gemma):
    @jax.jit
    def twice(model):
        cache, text = passes.empty_cache(model), jnp.array(tiny.PROBE[None])
        cache = model.commit(
            cache, model.forward(cache, ForwardBatch.chain(text[:, :READ], cache.lengths)).new_kv, jnp.array([READ])
        )
        batch = ForwardBatch.chain(text[:, READ : READ + 8], cache.lengths)._replace(mask=jnp.ones((1, 8, 8), bool))

        def denoise(expected, _):
            logits = model.logits(model.forward(cache, batch._replace(expected=expected)).hidden)
            return model.blend(jax.nn.softmax(logits)), logits

        return jax.lax.scan(denoise, jnp.zeros((1, 8, 64)), length=2)[1].reshape(16, -1)

    expected = np.load(tiny.ROOT / "tests" / "data" / "transformers_logits.npz")["canvas"]
    np.testing.assert_allclose(np.asarray(twice(gemma.model))[:, COLUMNS], expected, atol=1e-3)


@pytest.mark.full
def test_transformers_tokens_and_passes_given_the_same_noise(tmp_path, monkeypatch):
    import torch
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

    tensors = tiny.weights("diffusion_gemma")
    tensors["model.decoder.self_conditioning.down_proj.weight"] *= 0.05  # or each pass multiplies the rounding
    tiny.write(tmp_path, "diffusion_gemma", tensors)
    model = transformers_class("diffusion_gemma").from_pretrained(tmp_path, attn_implementation="eager")
    (tmp_path / "generation_config.json").write_text(json.dumps(ASKED | {"sampler_config": {"entropy_bound": 0.5}}))
    gemma = pdecode.load(tmp_path)
    at = {"canvas": -1, "turn": 0, "passes": 0}

    def places():
        at["turn"] += 1
        return noise.seed_words(7) ^ noise.mix(jnp.uint32(at["turn"])), 8 * at["canvas"] + jnp.arange(8)

    def random_canvas(sampler, batch_size, device):
        if not at.pop("sampled", False):
            at.update(canvas=at["canvas"] + 1, turn=0)
        return torch.tensor(np.int64(noise.hashed(*places(), jnp.zeros(1, int))).T % tiny.VOCAB)

    def sample(probabilities, num_samples):
        at.update(sampled=True, passes=at["passes"] + 1)
        return (probabilities.log() + torch.tensor(np.array(noise.gumbel(*places(), jnp.arange(tiny.VOCAB))))).argmax(1)

    monkeypatch.setattr(theirs.EntropyBoundSampler, "initialize_canvas", random_canvas)
    monkeypatch.setattr(torch, "multinomial", sample)
    settings = ASKED | {"sampler_config": theirs.EntropyBoundSamplerConfig(0.5), "max_new_tokens": 40}
    model.generation_config.eos_token_id = None
    expected = model.generate(torch.tensor([PROMPT]), **settings).sequences[0, READ:].tolist()
    [result, _] = pdecode.generate_batch(gemma, [PROMPT, [5]], seed=7, max_new_tokens=37, stop_tokens=[])
    assert result.tokens == expected[:37] and result.stats.forward_passes == at["passes"] + 5 < 5 * 10
    pure = pdecode.decode(gemma, [PROMPT], [READ], 7, max_new_tokens=37, stop_tokens=[])
    assert pure.tokens[0].tolist() == result.tokens


@pytest.mark.full
def test_a_constraint_holds(gemma):
    result = pdecode.generate(gemma, "a", constraint=pdecode.Regex("(true,|10;){6}"), seed=0)
    assert result.valid and result.finish_reason == "stop"


def test_what_reads_it_from_left_to_right_is_refused(gemma, lm):
    with pytest.raises(pdecode.SettingError, match="It can run: CanvasDiffusion"):
        pdecode.generate(gemma, "a", method=pdecode.Jacobi())
    with pytest.raises(pdecode.SettingError, match="diffusion model"):
        pdecode.score(gemma, [PROMPT], [READ])
    with pytest.raises(pdecode.SettingError, match="cannot run CanvasDiffusion"):
        pdecode.generate(lm, "a", method=pdecode.CanvasDiffusion())
