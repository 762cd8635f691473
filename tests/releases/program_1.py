"""A user's program, written against commit 098e1d3. It changes only to take the steps in CHANGELOG.md.

`python program_1.py CAUSAL_MODEL DIFFUSION_MODEL` works in the current folder, and prints what it found as JSON.
"""

import contextlib
import dataclasses
import io
import json
import shlex
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import pdecode
from pdecode.cli import main

CAUSAL, DIFFUSION = sys.argv[1:]
PLAIN, found = pdecode.Autoregressive(), {}
WARM = pdecode.Sampling(temperature=1.2, top_k=40, top_p=0.95, min_p=0.01, repetition_penalty=1.1, presence_penalty=0.1)
SHORT = {"max_new_tokens": 10, "seed": 7, "sampling": WARM}


@dataclasses.dataclass(frozen=True)
class Echo(pdecode.Drafter):
    """Its field and its helper have names that a later base class might want."""

    reads: int = 2

    def draft(self, rows):
        return rows.read(jnp.maximum(rows.lengths - 4, 0), self.reads) % rows.text.shape[1]

    def propose(self, state: pdecode.State) -> pdecode.Tree:
        chain = pdecode.Tree.chain(jnp.concatenate([state.rows.newest(), self.draft(state.rows)], 1))
        return pdecode.Tree(chain.tokens, chain.parents, chain.blocks)

    def observe(self, state: pdecode.State, verdict: pdecode.Verdict) -> pdecode.State:
        tree, estimates, hidden, last, before = verdict[:5]
        assert estimates.shape[:2] == hidden.shape[:2] == tree.tokens.shape and last.shape == before.lengths.shape
        return state.replace(scratch=state.scratch, memory=state.memory)


def text_interface(lm):
    methods = [Echo(), pdecode.Jacobi(window=2), pdecode.Lookahead(window=2, ngram=3, guesses=2), None]
    found["methods"] = [pdecode.generate(lm, "Tides", method=method, **SHORT).tokens for method in methods]

    cache, memory = pdecode.PromptCache(entries=2), pdecode.DraftMemory()
    reuse = {"method": pdecode.Recycling(width=4), "cache": cache, "memory": memory, "logprobs": "raw"}
    chat = [{"role": "user", "content": "Why does the sea have tides, and a lake none?"}]
    first, again = (pdecode.generate(lm, chat, system="Be brief.", **reuse, **SHORT) for _ in range(2))
    assert isinstance(first, pdecode.Result) and isinstance(first.stats, pdecode.Stats) and first.trace_html()
    assert first.stats.tokens_per_pass >= 1 and len(first.logprobs) == len(first.commits) == first.stats.new_tokens
    found["reuse"] = [again.text, again.finish_reason, again.seed, again.stats.prompt_tokens, again.stats.cached_tokens]
    assert {"text", "tokens", "reasoning", "valid", "points", "notes", "stats"} <= first.to_dict().keys()

    options = pdecode.Options(
        method=PLAIN,
        sampling=WARM,
        max_new_tokens=10,
        stop=["\x7f\x7f"],
        stop_tokens=[5],
        seed=3,
        template_args={"opening": "Well"},
        thinking=None,
    )
    pieces = list(pdecode.stream(lm, "Tides", **vars(options)))
    assert all(isinstance(p, pdecode.Piece) and (p.point, p.preview, p.reasoning) == (None, "", "") for p in pieces)
    found["stream"] = ["".join(piece.text for piece in pieces), pieces[-1].result.tokens]

    constraints = [
        pdecode.JsonSchema(schema={"enum": ["yes", "no"]}),
        pdecode.Grammar(grammar='word: "a" | "b" word', start="word"),
        pdecode.Regex(pattern=r"\d{3}"),
    ]
    batch = pdecode.generate_batch(
        lm,
        ["a", [5, 6], chat],
        seeds=[1, 2, 3],
        n=2,
        batch_size=2,
        method=PLAIN,
        sampling=WARM,
        max_new_tokens=[9, 8, 7],
        constraint=constraints,
        close_in_time=True,
    )
    found["batch"] = [[result.text, result.valid] for result in batch]

    skeleton = pdecode.Skeleton("always", 10, 2, True, "List: {question}", point_prompt="{question} {outline} {number}")
    outlined = pdecode.generate(lm, "Tides", skeleton=skeleton, method=PLAIN, **SHORT | {"max_new_tokens": 900})
    assert all(isinstance(point, pdecode.Point) for point in outlined.points)
    found["skeleton"] = [outlined.text, [[p.title, p.text, p.tokens, p.finish_reason] for p in outlined.points]]

    head = pdecode.certified_head(lm, bound="int8", epsilon=0.0, budget=64, index="index", measure=False)
    found["certified"] = pdecode.generate(lm, "Tides", head=head, method=PLAIN, raw=True, **SHORT).tokens


def pure_interface(lm):
    tokens, lengths = np.array([[40, 41, 42], [50, 0, 0]]), np.array([3, 1])
    options = {"method": Echo(), "max_new_tokens": 6, "stop_tokens": [5], "sampling": WARM, "limits": [6, 4]}
    decoded = jax.jit(lambda model, key: pdecode.decode(model, tokens, lengths, key, **options))(
        lm.model, jax.random.key(1)
    )
    ids, sizes, logprobs, status, passes, commits, memory = decoded[:7]
    assert isinstance(decoded, pdecode.Decoded) and (commits.max(1) == passes).all()
    state = pdecode.init(lm.model, tokens, lengths, key=1, head=None, logprobs="raw", memory=memory, **options)
    while not state.done:
        state = pdecode.step(lm.model, state)
    assert (state.result().tokens == ids).all()
    scored = pdecode.score(lm.model, np.concatenate([tokens[:1], ids[:1]], 1), 3 + sizes[:1])
    assert np.allclose(scored[0, 3:], logprobs[0], atol=1e-3)
    found["pure"] = [ids.tolist(), [pdecode.Status(int(code)).name for code in status]]


def stored_things(lm):
    settings = pdecode.Training(
        steps=2,
        learning_rate=1e-9,
        warmup=0.0,
        rank=1,
        gated=True,
        block_size=4,
        block_sizes=(2, 4),
        all_masked=0.5,
        mask_token=3,
        max_length=64,
        answer_tokens=4,
        validation=0.0,
        save_every=1,
    )
    rows = [{"prompt": "a", "completion": "bc"}, {"prompt": "d", "completion": "ef"}]
    trained = pdecode.train(lm, rows, "adapter", report=lambda entry: None, **vars(settings))
    assert isinstance(trained, pdecode.TrainingResult) and trained.history
    adapted = pdecode.load(CAUSAL, dtype="float32", mesh=None, adapter="adapter", weights="auto", kernels="auto")
    verified = pdecode.SetBlock(block_size=4, gamma=0.1, verify=True, branches=1)
    found["blocks"] = [pdecode.generate(adapted, "Tides", method=verified, **SHORT).tokens]
    unverified = pdecode.SetBlock(verify=False, threshold=0.5, in_order=True)
    found["blocks"].append(pdecode.generate(adapted, "Tides", method=unverified, **SHORT).tokens)

    pdecode.save(trained.lm.replace(model=lm.model), "saved", to="orbax", overwrite=False)
    saved = pdecode.load("saved")
    assert isinstance(saved, pdecode.LanguageModel) and isinstance(saved.model, pdecode.Transformer) and saved.name
    found["arrays"] = [list(saved.model.arrays()), saved.model.config.vocab_size, saved.tokenizer.encode("the")]

    Path("in.csv").write_text("topic,note\nsea,1\nsky,2\nsun,3\n")
    job = {"template": "On {topic}", "keep": ["note"], "file_format": "csv", "host": 0, "hosts": 1, "method": PLAIN}
    pdecode.run_batch(saved, "in.csv", "out.jsonl", batch_size=2, limit=2, **job, **SHORT)
    summary = pdecode.run_batch(saved, "in.csv", "out.jsonl", batch_size=2, retry_failed=True, **job, **SHORT)
    assert isinstance(summary, pdecode.BatchSummary) and summary.seconds > 0
    records = sorted([r["row"], r["note"], r["tokens"]] for r in pdecode.read_records("out.jsonl"))
    found["job"] = [summary.rows, summary.resumed, summary.failed, summary.written, summary.new_tokens, records]


def diffusion():
    lm = pdecode.load(DIFFUSION)
    methods = pdecode.MaskedDiffusion(block_size=4, steps=2, prefix_cache=True), pdecode.MaskedDiffusion(4, gamma=1.0)
    found["diffusion"] = [pdecode.generate(lm, "Tides", method=method, **SHORT).tokens for method in methods]
    found["infill"] = pdecode.generate(lm, "Tides", method=methods[1], infill="a[MASK]b", seed=0).tokens


def errors(lm):
    broken = lm.replace(model=jax.tree.map(lambda x: x * jnp.nan, lm.model))
    for kind, mistake in {
        pdecode.SettingError: lambda: pdecode.MaskedDiffusion(threshold=7),
        pdecode.PromptError: lambda: pdecode.generate(lm, ""),
        pdecode.CheckpointError: lambda: pdecode.load(CAUSAL, adapter="absent"),
        pdecode.ConstraintError: lambda: pdecode.Regex("("),
        pdecode.DataError: lambda: list(pdecode.read_records("absent.jsonl")),
        pdecode.DecodingError: lambda: pdecode.generate(broken, "Tides", method=PLAIN, **SHORT),
    }.items():
        try:
            mistake()
        except pdecode.PdecodeError as error:
            found[kind.__name__] = isinstance(error, kind)


def command(line):
    sys.argv = ["pdecode", *shlex.split(line)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main()
        except SystemExit as ended:
            return ended.code, output.getvalue()


def command_line():
    storage = "--dtype float32 --weights auto --mesh data=1"
    model = f"--model {CAUSAL} {storage} --kernels auto"
    decoding = (
        f"{model} --adapter adapter --method autoregressive --max-new-tokens 10 --temperature 1.2 --top-k 40 "
        "--top-p 0.95 --min-p 0.01 --repetition-penalty 1.1 --presence-penalty 0.1 --seed 7 --head dense --logprobs "
        "--close-in-time"
    )
    Path("word.lark").write_text('start: "a" | "b" start')
    Path("rows.txt").write_text("sea\nsky\n")
    Path("rows.jsonl").write_text('{"prompt": "a", "completion": "bc"}\n')
    choices = ["--stop xyz --raw", "--system Hm --no-thinking", "--json-schema '{\"enum\": [1]}'", "--regex a+b"]
    choices += ["--grammar word.lark", "--skeleton auto"]
    job = "--batch-size 2 --template 'On {prompt}' --keep prompt --limit 2 --retry-failed --format lines"
    found["generate"], found["jobs"] = [], []
    for number, choice in enumerate(choices):
        found["generate"].append(
            json.loads(command(f"generate 'What is 2 + 2?' {decoding} {choice} --json")[1])["text"]
        )
        code = command(f"batch rows.txt job{number} {decoding} {choice} {job} --host 0 --hosts 1")[0]
        found["jobs"].append([code, sorted(record["text"] for record in pdecode.read_records(f"job{number}"))])
    training = (
        "--steps 1 --batch-size 1 --accumulate 1 --learning-rate 0.01 --rank 1 --no-gated --block-size 4 --anchored "
        "--all-masked 0.5 --copies 1 --mask-token 3 --max-length 64 --answer-tokens 4 --validation 0 --remat "
        "--save-every 1 --seed 0"
    )
    timing = "--method autoregressive --head dense --max-new-tokens 4 --temperature 1 --top-k 9 --top-p 0.9 --raw"
    lines = [
        f"generate Tides {decoding} --trace",
        f"generate Tides {decoding} --thinking",  # refused: this model has no thinking mode
        f"generate Tides --model {DIFFUSION} --method masked-diffusion:block_size=4,gamma=1 --infill a[MASK]b",
        f"convert {CAUSAL} converted --to hf {storage}",
        f"convert {CAUSAL} with-adapter --to orbax --adapter adapter",
        f"train rows.jsonl --out second --model {CAUSAL} {storage} {training}",
        f"bench {model} --adapter adapter --prompts rows.txt {timing} --json",
        "bench --shape smollm2-135m --width 1 --context 9",
        f"info {model} --context 128 --batch-size 2 --json",
        "batch --distributed --help",  # without --help it would look for a cluster
    ]
    found["exit codes"] = [command(line)[0] for line in lines]


pdecode.enable_compilation_cache()
assert pdecode.kernels(backend="xla")["attention"] == "xla" and pdecode.__version__
language_model = pdecode.load(CAUSAL)
assert pdecode.Sampling.from_model(language_model) == pdecode.Sampling()
text_interface(language_model)
pure_interface(language_model)
stored_things(language_model)
diffusion()
errors(language_model)
command_line()
print(json.dumps(found))
