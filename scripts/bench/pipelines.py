"""pdecode inside other programs: a gradient's memory, Tunix's sampler, and lm-evaluation-harness."""

import functools
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import Bench, benchmark, print_table

import pdecode


def problems(bench: Bench) -> list[dict[str, Any]]:
    lines = bench.given("JSON lines with a `prompt` and a `completion`, such as GSM8K's").read_text().split("\n")
    return [json.loads(line) for line in lines if line]


@benchmark
def gradient(bench: Bench) -> None:
    """The memory of the gradient of `score`, with respect to every weight."""
    lm, length = bench.load(weights="float32"), bench.size(1024, 8)
    arguments = (
        lm.model,
        np.random.default_rng(0).integers(0, lm.model.config.vocab_size, (8, length)),
        np.full(8, length),
    )
    compiled = jax.jit(jax.grad(lambda *given: pdecode.score(*given).sum())).lower(*arguments).compile()
    start = time.perf_counter()
    jax.block_until_ready(compiled(*arguments))
    temporaries, peak = (
        compiled.memory_analysis().temp_size_in_bytes,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    print_table(
        ["temporaries, GB", "the process's peak, GB", "seconds"],
        [(temporaries / 1e9, peak / 1e6, time.perf_counter() - start)],
    )


def tunix_llama(model: str) -> Any:
    """Tunix's Llama with a checkpoint's weights. Its RoPE is made to follow the config, which Tunix 0.1.8 does not."""
    from flax import nnx
    from tunix.models.llama3 import model as llama

    lm = pdecode.load(model, weights="float32")
    own, arrays = lm.model.config, lm.model.arrays()
    theta = own.ropes[0].theta
    llama.apply_rope.__defaults__ = (theta,)
    sizes = (
        own.num_layers,
        own.vocab_size,
        own.hidden_size,
        own.mlp.intermediate_size,
        own.attention.num_heads,
        own.attention.head_dim,
        own.attention.num_kv_heads,
    )
    actor = llama.Llama3(llama.ModelConfig(*sizes, theta, own.norm.eps, weight_tying=own.tied), rngs=nnx.Rngs(0))
    actor.embedder.input_embedding[...], actor.final_norm.w[...] = (
        arrays["embedding.weight"],
        arrays["final_norm.weight"],
    )
    for number, layer in enumerate(actor.layers):
        parts = {"attention_norm": layer.input_layernorm.w, "mlp_norm": layer.post_attention_layernorm.w}
        parts |= {name: getattr(layer.attn, f"{name[0]}_proj").w for name in ("query", "key", "value", "output")}
        parts |= {name: getattr(layer.mlp, f"{name}_proj").kernel for name in ("gate", "up", "down")}
        for name, part in parts.items():
            part[...] = arrays[f"layers.{number}.{name}.weight"].T.reshape(part.shape)
    return actor, lm.tokenizer


@benchmark
def tunix(bench: Bench, steps: int = 4, prompts: int = 2) -> None:
    """The rollout engine against Tunix's own. It needs the `tunix` extra.

    Each step begins with an update of the weights, and samples new prompts 8 times. The first two are not counted.
    """
    from flax import nnx
    from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout

    from pdecode.integrations.tunix import PdecodeRollout

    actor, tokenizer = tunix_llama(bench.name())
    chats = ([{"role": "user", "content": row["prompt"]}] for row in problems(bench))
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    texts = [text for text in texts if len(tokenizer.encode(text)) < 128]
    config = RolloutConfig(max_tokens_to_generate=64, max_prompt_length=128, temperature=0.9, return_logprobs=True)
    cache = CacheConfig(192, actor.config.num_layers, actor.config.num_kv_heads, actor.config.head_dim)
    engines = {"VanillaRollout": VanillaRollout(actor, tokenizer, cache), "pdecode": PdecodeRollout(actor, tokenizer)}
    seconds, tokens, passes = {name: [] for name in engines}, dict.fromkeys(engines, 0), []
    for step in range(steps + 2):
        batch = [text for text in texts[step * prompts :][:prompts] for _ in range(8)]
        for name, engine in engines.items():
            start = time.perf_counter()
            engine.update_params(nnx.state(actor, nnx.Param), (nnx.Param,))
            output = engine.generate(batch, config)
            if step >= 2:
                seconds[name].append(time.perf_counter() - start)
                tokens[name] += sum(map(len, output.tokens))
        passes += [stats.tokens_per_pass for stats in engines["pdecode"].stats if step >= 2]
    rates = {name: tokens[name] / sum(seconds[name]) for name in engines}
    table = [
        (name, statistics.mean(seconds[name]), tokens[name], rates[name], rates[name] / rates["VanillaRollout"])
        for name in engines
    ]
    print_table(["", "seconds a step", "tokens", "tokens/s", "ratio"], table)
    greedy = RolloutConfig(max_tokens_to_generate=64, max_prompt_length=128, top_p=None)
    outputs = [engine.generate(texts[-16:], greedy).text for engine in engines.values()]
    same = sum(one == other for one, other in zip(*outputs))
    print(f"pdecode: {statistics.mean(passes):.2f} tokens per pass; {same} of 16 greedy answers are the same")


@benchmark
def lm_eval(bench: Bench, count: int = 100) -> None:
    """lm-evaluation-harness on pdecode and on transformers.

    The task has four choices: with which of these lines does the answer to this prompt begin?
    """
    import lm_eval.tasks

    from pdecode.integrations.lm_eval import PdecodeLM

    pairs = [(row["prompt"], row["completion"].partition("\n")[0]) for row in problems(bench)[:count]]
    model = bench.name()
    rng = np.random.default_rng(0)
    questions = []
    for index, (first, _) in enumerate(pairs):
        others = rng.permutation(
            [index, *rng.choice(np.delete(np.arange(len(pairs)), index), 3, replace=False)]
        ).tolist()
        questions.append({"question": first, "options": [pairs[x][1] for x in others], "answer": others.index(index)})
    peer = lm_eval.api.registry.get_model("hf")
    peer = functools.partial(peer, model, dtype="float32", device="cpu")
    models = {
        "transformers, softmax in float64": functools.partial(peer, batch_size=8, softmax_dtype="float64"),
        **{f"transformers, batch {n}": functools.partial(peer, batch_size=n) for n in (1, 8)},
        "pdecode": functools.partial(PdecodeLM, model, dtype="float32"),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))
        task = {"task": "lines", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
        task |= {"dataset_kwargs": {"data_files": {"test": f"{folder}/rows.jsonl"}, "cache_dir": folder}}
        task |= {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "options"}
        task |= {"doc_to_target": "answer", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
        Path(folder, "lines.yaml").write_text(json.dumps(task))
        manager, table, found = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False), [], []
        for name, make in models.items():
            own, seconds = make(), []
            for _ in range(1 + (name == "pdecode")):
                start = time.perf_counter()
                record = lm_eval.simple_evaluate(own, tasks=["lines"], task_manager=manager, bootstrap_iters=0)
                seconds.append(time.perf_counter() - start)
            found.append(np.array([sample["filtered_resps"] for sample in record["samples"]["lines"]], float)[..., 0])
            scores = [f"{record['results']['lines'][f'{metric},none']:.3f}" for metric in ("acc", "acc_norm")]
            table.append([name, seconds[0], seconds[-1], *scores, f"{np.abs(found[-1] - found[0]).max():.1e}"])
    gaps = np.abs(found[-1] - found[1])
    print(f"pdecode against the second: {gaps.max():.1e} at most, and over 1e-3 in {(gaps > 1e-3).mean():.0%}")
    print(f"{len(questions)} questions")
    print_table(["", "seconds", "once compiled", "acc", "acc_norm", "from the first"], table)
