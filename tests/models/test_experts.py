"""Mixtures of experts: the operation against NumPy, the families against transformers, and what is built on them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny

import pdecode
from pdecode import native
from pdecode.decoding.methods.choice import choose_method
from pdecode.devices import Device
from pdecode.models import named_arrays
from pdecode.models.config import MoEConfig
from pdecode.models.layers.mlp import MLP
from pdecode.models.layers.moe import MoE, Router
from pdecode.ops import Backend, ForwardContext, Linear, quantization

FULL = pytest.mark.full
COUNT, WIDTH, INNER = 6, 64, 64
KINDS = "float32", "bfloat16", "int8", "int4"
PROMPT = list(range(10, 50))


def random_experts(rng, kind):
    """The first expert is everybody's favourite, and nobody chooses the last, which holds NaN."""

    def matrix(outs, ins):
        weight = np.float32(rng.normal(size=(COUNT * outs, ins)) / ins**0.5)
        values, scale = {"int8": quantization.by_rows, "int4": lambda x: quantization.by_groups(x, "int4")}.get(
            kind, lambda x: (x.astype(kind), None)
        )(jnp.asarray(weight))
        whole = Linear(values, ("experts", "width"), scale)
        part = "weight" if scale is None else "scale"
        spoiled = whole.replace(**{part: getattr(whole, part).at[-outs:].set(np.nan)})
        return spoiled, np.float64(whole.dense()).reshape(COUNT, outs, ins)

    router = np.float32(rng.normal(size=(COUNT, WIDTH)) / 8)
    router[0, 0], router[-1, 0] = 2, -9
    (gate, up, down), dense = zip(matrix(INNER, WIDTH), matrix(INNER, WIDTH), matrix(WIDTH, INNER))
    return MoE(Router(router), MLP(up, down, gate, "silu"), MoEConfig(COUNT, 2, INNER, renormalize=False)), dense


@pytest.mark.parametrize(
    "kernels, tokens, kind",
    [
        *((*way, kind) for way in [("auto", 1), ("auto", 37), ("xla", 3), ("xla", 37)] for kind in KINDS),
        *[("tpu-interpret", 3, "int8"), ("gpu-interpret", 77, "float32"), ("gpu-interpret", 1, "int4")],
    ],
)
def test_each_token_goes_through_its_own_experts(kernels, tokens, kind):
    rng = np.random.default_rng(tokens)
    experts, (gate, up, down) = random_experts(rng, kind)
    x, real = np.float32(rng.normal(size=(tokens, WIDTH))), np.arange(tokens) != 1
    x[:, 0], expected = 2, np.zeros(x.shape)
    in_integers = (kernels, kind) == ("auto", "int4") and native.available()
    read = oracle.in_bytes if in_integers else np.asarray
    for token in np.flatnonzero(real):
        shares = oracle.softmax(np.float64(experts.router.weight) @ x[token])
        for chosen in np.argsort(-shares)[:2]:
            opened, inner = gate[chosen] @ read(x[token]), up[chosen] @ read(x[token])
            expected[token] += shares[chosen] * down[chosen] @ read(opened / (1 + np.exp(-opened)) * inner)
    context = ForwardContext("float32", Backend(kernels, Device.default()), None, real[None])
    run = jax.jit(lambda experts, x: experts(context, x)[0])
    errors = np.sort(np.abs(run(experts, x[None])[0] - expected).max(1))
    # A value that lies halfway between two steps may be rounded either way. Few tokens have one.
    assert errors[-1 - in_integers * (tokens // 16)] < 1e-4 and errors[-1] < 0.02
    assert "interpret" not in kernels or "expert_linear" in str(run.trace(experts, x[None]).jaxpr)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.write(tmp_path_factory.mktemp(name), name) for name in tiny.EXPERT_FAMILIES}


def scores(lm):
    return np.asarray(pdecode.score(lm.model, tiny.PROBE[None], [40]))


def test_experts_that_are_stored_fused(folders, tmp_path):
    tensors = tiny.weights("mixtral")
    for block in (f"model.layers.{layer}." for layer in range(2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{block}block_sparse_moe.experts.{index}.{name}.weight") for index in range(4)])
            for name in ("w1", "w3", "w2")
        )
        tensors[f"{block}mlp.gate.weight"] = tensors.pop(f"{block}block_sparse_moe.gate.weight")
        tensors |= {
            f"{block}mlp.experts.gate_up_proj": np.concatenate([gate, up], 1),
            f"{block}mlp.experts.down_proj": down,
        }
    ours, theirs = (
        named_arrays(pdecode.load(x).model) for x in (tiny.write(tmp_path, "mixtral", tensors), folders["mixtral"])
    )
    np.testing.assert_equal(jax.device_get(ours), jax.device_get(theirs))


@FULL
def test_a_quantised_model_is_stored_and_restored_on_a_mesh(folders, tmp_path):
    small = pdecode.load(folders["qwen3_moe"], weights="int4")
    pdecode.save(small, tmp_path / "small")
    np.testing.assert_allclose(scores(pdecode.load(tmp_path / "small", mesh="model=2")), scores(small), atol=1e-3)


@pytest.mark.parametrize(
    "changes, mesh, message",
    [
        ({"num_experts_per_tok": 5}, None, "choose 5 of only 4 experts"),
        ({"hidden_act": "gelu"}, None, "Experts with the activation 'gelu'"),
        ({"num_local_experts": 5}, None, "block_sparse_moe"),
        ({}, "model=8", "must divide this model's 4 experts"),
    ],
)
def test_what_cannot_be_run_is_refused(changes, mesh, message, tmp_path):
    tiny.write(tmp_path, "mixtral", tokenizer=False)
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["mixtral"] | changes))
    with pytest.raises((pdecode.CheckpointError, pdecode.SettingError), match=message):
        pdecode.load(tmp_path, mesh=mesh)


@FULL
def test_drafts_heads_constraints_and_batches_change_no_token(folders):
    lm = pdecode.load(folders["granitemoe"], draft=folders["qwen3_moe"])
    options = {"max_new_tokens": 16, "sampling": pdecode.Sampling(0.8), "seed": 3, "stop_tokens": []}
    plain = pdecode.generate(lm, PROMPT, method=pdecode.Autoregressive(), **options).tokens
    head = pdecode.certified_head(lm, measure=False)
    assert pdecode.generate(lm, PROMPT, method=pdecode.Speculative(4), head=head, **options).tokens == plain
    pure = pdecode.decode(
        lm.model, [PROMPT], [40], method=pdecode.Lookahead(3, 3, 2), max_new_tokens=16, stop_tokens=[]
    )
    [batched, _] = pdecode.generate_batch(
        lm, [PROMPT, [5]], method=pdecode.Recycling(4), max_new_tokens=16, stop_tokens=[]
    )
    assert pure.tokens[0].tolist() == batched.tokens
    assert pdecode.generate(lm, "a", constraint=pdecode.Regex("(true,|10;){3}"), method=pdecode.Jacobi(3)).valid


@FULL
def test_an_adapter_trains_through_the_experts(folders, tmp_path):
    lm = pdecode.load(folders["granitemoe"])
    pdecode.train(lm, tiny.alphabet_rows(), tmp_path / "adapter", steps=3, gated=True)
    adapted = pdecode.load(tmp_path / "adapter")
    assert np.abs(np.float32(adapted.model.layers[0].mixer.query.lora.up)).max() > 0
    assert (
        pdecode.generate(adapted, "a", max_new_tokens=12).tokens == pdecode.generate(lm, "a", max_new_tokens=12).tokens
    )


def test_the_automatic_width_knows_that_wider_passes_read_more_experts(folders, lm):
    sparse, dense = (
        x.model.replace(target=Device.named("h100"), dtype="bfloat16") for x in (pdecode.load(folders["mixtral"]), lm)
    )
    assert dense.pass_cost(2) < 1.01 and 1.2 < sparse.pass_cost(2) == pytest.approx(sparse.pass_cost(8), rel=0.02)
    assert choose_method(sparse, 1) != choose_method(dense, 1)


@pytest.mark.long
def test_the_real_granite_gives_transformers_greedy_tokens():
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    name, questions = "ibm-granite/granite-3.1-1b-a400m-instruct", ["Why is ice slippery?", "Name three knots."]
    lm, theirs = pdecode.load(name, "float32"), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for question in questions:
        prompt = lm.tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        ids = torch.tensor([prompt := prompt["input_ids"]])
        expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=48, do_sample=False)
        for method in (pdecode.Autoregressive(), pdecode.Jacobi(3)):
            assert (
                pdecode.generate(lm, prompt, method=method, max_new_tokens=48).tokens
                == expected[0, len(prompt) :].tolist()
            )
