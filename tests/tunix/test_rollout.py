"""The rollout engine inside Tunix itself, against Tunix's own sampler. `make test-tunix` runs this."""

import dataclasses
import functools
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import tiny
import transformers
from compiles import lowered
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import pdecode
from pdecode.integrations.tunix import PdecodeRollout

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Tunix's own, by the hundred
SIZES = {"num_layers": 2, "embed_dim": 64, "hidden_dim": 96, "num_heads": 4, "head_dim": 16, "num_kv_heads": 2}
DENSE = SIZES | {"vocab_size": 276, "rope_theta": 10_000, "norm_eps": 1e-5}
GEMMA = SIZES | {"num_embed": 276, "num_layers": 6, "sliding_window_size": 5, "param_dtype": jnp.float32}
MODELS = {
    "llama": ("llama3", "Llama3", DENSE),
    "qwen2": ("qwen2", "Qwen2", DENSE | {"use_tied_embedding": True}),
    "qwen3": ("qwen3", "Qwen3", DENSE),
    "qwen3 experts": ("qwen3", "Qwen3", DENSE | {"num_experts": 4, "num_experts_per_tok": 2}),
    "gemma": ("gemma3", "Gemma3", GEMMA | {"global_scale_factor": 8.0, "global_base_frequency": 500}),
    "gemma, joined": ("gemma3", "Gemma3", GEMMA | {"num_layers": 1, "num_kv_heads": 4}),
}
PROMPTS = ["the tide", "a", "true or not,<|im_end|> in the end"]  # which is also the padding token
GREEDY = RolloutConfig(max_tokens_to_generate=12, max_prompt_length=32, top_p=None, return_logprobs=True)


def mesh_of(*shape):
    return jax.sharding.Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), ("fsdp", "tp"))


def shaken(model, kind, size):
    """Tunix's first weights give nearly even logits, and a new LoRA changes nothing."""
    rng = np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda x: x + rng.normal(0, size, x.shape).astype(x.dtype), nnx.state(model, kind)))
    return model


def actor_of(name, lora=False):
    family, kind, sizes = MODELS[name]
    module = importlib.import_module(f"tunix.models.{family}.model")
    model = shaken(getattr(module, kind)(module.ModelConfig(**sizes), rngs=nnx.Rngs(0)), nnx.Param, 0.2)
    if lora:
        provider = qwix.LoraProvider(module_path=".*(_proj|_einsum)", rank=4, alpha=6.0)
        model = shaken(
            qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(1)), nnx.LoRAParam, 0.1
        )
    return model


def check_against_vanilla(ours, actor):
    config = actor.config
    vanilla = VanillaRollout(actor, tiny.make_tokenizer(), CacheConfig(64, config.num_layers, config.num_kv_heads, 16))
    # A hidden padding token takes a place in Tunix's sliding window, and none in ours.
    prompts = [x.replace("<|im_end|>", "") for x in PROMPTS] if hasattr(config, "sliding_window_size") else PROMPTS
    found, expected = ours.generate(prompts, GREEDY), vanilla.generate(prompts, GREEDY)
    assert [x.tolist() for x in found.tokens] == [x.tolist() for x in expected.tokens] and found.text == expected.text
    np.testing.assert_array_equal(found.left_padded_prompt_tokens, expected.left_padded_prompt_tokens)
    np.testing.assert_allclose(np.concatenate(found.logprobs), np.concatenate(expected.logprobs), atol=2e-3)
    return np.concatenate(found.logprobs).sum()


@pytest.mark.parametrize(
    ("name", "lora"), [("qwen2", False), ("qwen3 experts", False), ("gemma", False), ("gemma, joined", True)]
)
def test_families(name, lora):
    actor = actor_of(name, lora)
    check_against_vanilla(PdecodeRollout(actor, tiny.make_tokenizer(), method=pdecode.Autoregressive()), actor)


@pytest.mark.parametrize(("name", "lora", "shape"), [("llama", False, (2, 2)), ("qwen3", True, (1, 1))])
def test_in_the_grpo_learner(name, lora, shape):
    mesh, method, seen = mesh_of(*shape), pdecode.Recycling(4), []
    with mesh:
        actor = actor_of(name, lora)
    cluster = rl_cluster.RLCluster(
        actor=actor,
        reference=None,
        tokenizer=tiny.make_tokenizer(),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=functools.partial(PdecodeRollout, method=method),
            rollout_config=dataclasses.replace(GREEDY, top_p=1.0, temperature=1.5),
            training_config=rl_cluster.RLTrainingConfig(
                actor_optimizer=optax.sgd(0.3), eval_every_n_steps=100, max_steps=2
            ),
        ),
    )

    def reward(prompts, completions, **_):
        seen.append(list(completions))
        return [sum(text.encode()) % 5 for text in completions]

    learner = GRPOLearner(cluster, reward_fns=reward, algo_config=GRPOConfig(num_generations=4, beta=0.0))
    with jax.set_mesh(mesh):
        before = check_against_vanilla(cluster.rollout, cluster.actor_trainer.model)
        cluster.rollout.generate(PROMPTS, GREEDY)  # the first to start from drafting tables
        learner.train([{"prompts": np.array(PROMPTS[:2])}] * 2)
        with lowered() as programs:
            cluster.rollout.generate(PROMPTS, GREEDY)
        assert abs(check_against_vanilla(cluster.rollout, cluster.actor_trainer.model) - before) > 0.1
    assert programs == [] and [len(set(step)) for step in seen] == [8, 8]


@pytest.fixture(scope="module")
def rollout():
    return PdecodeRollout(actor_of("llama"), tiny.make_tokenizer(), method=pdecode.Recycling(4))


def test_drafting_tables_outlast_an_update(rollout):
    rollout.memory.tables.clear()
    passes = []
    for _ in range(2):
        rollout.generate(PROMPTS, GREEDY)
        passes.append(sum(stats.forward_passes for stats in rollout.stats))
        rollout.update_params(nnx.state(rollout.model(), nnx.Param))
    assert passes[1] < 0.7 * passes[0]


def test_samples_and_their_logprobs(rollout):
    config = dataclasses.replace(GREEDY, top_p=0.8, top_k=30, temperature=0.6, num_logprobs=3, seed=jax.random.key(4))
    first, second = (rollout.generate(None, config, prompt_token_ids=[np.array([5, 6])] * 3) for _ in range(2))
    assert len({tuple(x) for x in first.tokens + second.tokens}) > 3
    text = np.array([[5, 6, *first.tokens[0]]])
    logits, _ = rollout.model()(text, np.arange(text.size)[None], None, np.tri(text.size, dtype=bool)[None])
    tempered, raw = (np.asarray(jax.nn.log_softmax(logits[0, 1:-1] / heat)) for heat in (0.6, 1))
    np.testing.assert_allclose(first.logprobs[0], tempered[range(len(raw)), first.tokens[0]], atol=2e-3)
    np.testing.assert_array_equal(first.topk_token_ids[0], np.argsort(-raw)[:, :3])
    scored = rollout.get_per_token_logps(first.left_padded_prompt_tokens[:1], first.tokens[0][None])
    np.testing.assert_allclose(scored[0], raw[range(len(raw)), first.tokens[0]], atol=2e-3)


def test_a_resumed_run_does_not_repeat_the_seeds_of_its_first_steps():
    def first_samples(trained):
        rollout = PdecodeRollout(actor_of("llama"), tiny.make_tokenizer(), method=pdecode.Recycling(4))
        rollout.update_params(jax.tree.map(lambda x: x * (1 + 0.01 * trained), nnx.state(rollout.model(), nnx.Param)))
        config = dataclasses.replace(GREEDY, top_p=1.0, temperature=1e4)  # so that the noise alone chooses
        return [x.tolist() for x in rollout.generate(None, config, prompt_token_ids=[np.array([5, 6])] * 3).tokens]

    assert first_samples(False) == first_samples(False) != first_samples(True)


def test_an_end_token_is_left_out(rollout):
    tokens = rollout.generate(PROMPTS, GREEDY).tokens[0].tolist()
    ended = rollout.generate(PROMPTS, dataclasses.replace(GREEDY, eos_tokens=[tokens[5]]))
    assert ended.tokens[0].tolist() == tokens[: tokens.index(tokens[5])] and len(ended.logprobs[0]) == len(
        ended.tokens[0]
    )


def test_the_manuals_page(monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tiny.make_tokenizer())
    [code] = re.findall(
        r"^```python\n(.*?)^```", (tiny.ROOT / "docs/guides/tunix.md").read_text(), re.MULTILINE | re.DOTALL
    )
    exec(code, names := {})
    assert names["cluster"].global_steps == 2 and len(names["cluster"].rollout.stats) == 8


def test_what_it_refuses(rollout):
    with pytest.raises(pdecode.SettingError, match="return_logits"):
        rollout.generate(PROMPTS, dataclasses.replace(GREEDY, return_logits=True))
    with pytest.raises(pdecode.CheckpointError, match="not Linear"):
        PdecodeRollout(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), tiny.make_tokenizer())


def test_its_benchmark_runs(tmp_path, capsys, monkeypatch):
    import harness

    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n' * 16)
    rope = importlib.import_module("tunix.models.llama3.model").apply_rope
    monkeypatch.setattr(rope, "__defaults__", rope.__defaults__)  # The benchmark changes them.
    harness.main(["tunix", "--toy", "--steps", "1", "--data", str(tmp_path / "a.jsonl")])
    assert "16 of 16 greedy answers are the same" in capsys.readouterr().out
