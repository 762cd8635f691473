"""transformers and llama.cpp as greedy decoders that time themselves. They need torch, gguf and llama-cpp-python."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pdecode
from pdecode.models import named_arrays

DTYPES = ("float32", "bfloat16")  # which is faster in PyTorch depends on the processor
_GGUF_NAMES = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "output": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}


class Run(NamedTuple):
    tokens: list[int]
    first: int  # how many of them the prefill gave
    prefill_seconds: float
    decode_seconds: float
    passes: int = 0  # of the target; 0: one for each token


class Transformers:
    def __init__(self, name: str, dtype: str, lookup: bool = False, assistant: str | None = None) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(os.cpu_count() or 1)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        self._options = {"prompt_lookup_num_tokens": 10} if lookup else {}
        if assistant is not None:
            self._options["assistant_model"] = AutoModelForCausalLM.from_pretrained(assistant, dtype=self.model.dtype)
        self._chunks: list[tuple[float, int]] = []

    def put(self, tokens: Any) -> None:
        """transformers streams the prompt first, then each pass's tokens."""
        self._chunks.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        self._chunks.append((time.perf_counter(), 0))

    def __call__(self, prompt: list[int], limit: int) -> Run:
        import torch

        self._chunks, ids = [], torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "streamer": self, **self._options}
        tokens = self.model.generate(ids, max_new_tokens=limit, **options)[0, len(prompt) :].tolist()
        (start, _), (first, count), (end, _) = self._chunks[0], self._chunks[1], self._chunks[-1]
        return Run(tokens, count, first - start, end - first, len(self._chunks) - 2)


class LlamaCpp:
    """`kind` is F16, or what llama.cpp's own quantiser makes of that. The files in `folder` are this model's."""

    def __init__(self, lm: pdecode.LanguageModel, kind: str, folder: Path, **options: Any) -> None:
        import llama_cpp

        full, path = folder / "F16.gguf", folder / f"{kind}.gguf"
        if not full.exists():
            write_gguf(lm, full)
        if not path.exists():
            llama_cpp._logger.set_verbose(False)
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if llama_cpp.llama_model_quantize(bytes(full), bytes(path), settings):
                raise RuntimeError(f"llama.cpp could not quantise to {kind}.")
        options |= {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
        self._llama = llama_cpp.Llama(str(path), n_ctx=2048, flash_attn=True, use_mmap=False, verbose=False, **options)
        self.bytes = path.stat().st_size
        self.model, self._config = self._llama.model, lm.model.config

    def best_token(self, context: Any, place: int) -> int:
        import llama_cpp

        logits = llama_cpp.llama_get_logits_ith(context, place)
        return int(np.ctypeslib.as_array(logits, (self._config.vocab_size,)).argmax())

    def _next(self, tokens: list[int]) -> int:
        self._llama.eval(tokens)
        return self.best_token(self._llama.ctx, -1)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """After each token. It needs the option `logits_all`."""
        self._llama.reset()
        self._llama.eval(tokens.tolist())
        return np.array(self._llama.scores[: len(tokens)])

    def __call__(self, prompt: list[int], limit: int) -> Run:
        self._llama.reset()
        start = time.perf_counter()
        tokens, first = [self._next(prompt)], time.perf_counter()
        while len(tokens) < limit and tokens[-1] not in self._config.end_tokens:
            tokens.append(self._next(tokens[-1:]))
        return Run(tokens, 1, first - start, time.perf_counter() - first)


class LlamaCppBatch:
    """Decodes several rows together, as llama.cpp's own batched example does. No end token stops a row."""

    def __init__(self, peer: LlamaCpp, rows: int, context: int, flash: bool) -> None:
        import llama_cpp

        settings = llama_cpp.llama_context_default_params()
        settings.n_seq_max, settings.flash_attn_type = rows, int(flash)
        settings.n_ctx = settings.n_batch = rows * -(-context // 256) * 256
        settings.n_threads = settings.n_threads_batch = os.cpu_count()
        self._peer, self._batch = peer, llama_cpp.llama_batch_init(settings.n_batch, 0, 1)
        self._context = llama_cpp.llama_init_from_model(peer.model, settings)
        weakref.finalize(self, llama_cpp.llama_free, self._context)

    def _next(self, texts: list[list[int]], done: list[int]) -> None:
        """Reads each text from where it is `done`, and adds its best token."""
        import llama_cpp

        batch, at, ends = self._batch, 0, []
        for row, text in enumerate(texts):
            for position in range(done[row], len(text)):
                batch.token[at], batch.pos[at], batch.logits[at] = text[position], position, position == len(text) - 1
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
                at += 1
            ends.append(at - 1)
        batch.n_tokens = at
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode the batch.")
        for row, end in enumerate(ends):
            done[row] = len(texts[row])
            texts[row].append(self._peer.best_token(self._context, end))

    def __call__(self, prompts: list[list[int]], limit: int) -> tuple[float, float]:
        """Returns the seconds of the prefill, and those of the later tokens."""
        import llama_cpp

        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        texts, done, start = [list(prompt) for prompt in prompts], [0] * len(prompts), time.perf_counter()
        self._next(texts, done)
        first = time.perf_counter()
        for _ in range(limit - 1):
            self._next(texts, done)
        return first - start, time.perf_counter() - first


class LlamaServer:
    """llama.cpp's own server, which is where its drafting is. It listens on this host alone."""

    def __init__(self, program: str, model: Path, *options: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        settings = f"--host 127.0.0.1 --port {port} -t {os.cpu_count()} -c 2048 -np 1 -fa on --cache-ram 0"
        command = [program, "--model", str(model), *settings.split(), *options]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def __enter__(self) -> "LlamaServer":
        while self._process.poll() is None:
            with contextlib.suppress(OSError):
                self._ask("health")
                return self
            time.sleep(0.5)
        raise RuntimeError(f"{self._process.args} ended.")

    def __exit__(self, *error: object) -> None:
        self._process.terminate()
        self._process.wait()

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/{path}", data) as reply:
            return json.load(reply)

    def __call__(self, prompt: list[int], limit: int) -> Run:
        options = {"n_predict": limit, "temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
        reply = self._ask("completion", {"prompt": prompt, **options})
        tokens, took = reply["tokens"], reply["timings"]
        passes = len(tokens) - took.get("draft_n_accepted", 0)
        return Run(tokens, 1, took["prompt_ms"] / 1000, took["predicted_ms"] / 1000, passes)


def write_gguf(lm: pdecode.LanguageModel, path: Path) -> None:
    """In F16, for Llama models with SmolLM's tokenizer."""
    import gguf

    config, writer = lm.model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_model_len)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.mlp.intermediate_size)
    writer.add_head_count(config.attention.num_heads)
    writer.add_head_count_kv(config.attention.num_kv_heads)
    writer.add_rope_freq_base(lm.config["rope_theta"])
    writer.add_layer_norm_rms_eps(config.norm.eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(lm.tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_bos_token_id(lm.tokenizer.bos_token_id)
    writer.add_eos_token_id(config.end_tokens[0])
    merges = json.loads(lm.tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(merge) for merge in merges])
    for name, array in named_arrays(lm.model).items():
        *layer, module, _ = name.split(".")
        array = np.asarray(array, np.float32)
        if module in ("query", "key"):  # llama.cpp rotates neighbouring columns, not halves
            array = (
                array.reshape(-1, 2, config.attention.head_dim // 2, config.hidden_size)
                .swapaxes(1, 2)
                .reshape(array.shape)
            )
        theirs = f"{f'blk.{layer[1]}.' if layer else ''}{_GGUF_NAMES[module]}.weight"
        writer.add_tensor(theirs, array.astype(np.float16) if array.ndim == 2 else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
