"""A rollout engine for Google's Tunix: `ClusterConfig(rollout_engine=PdecodeRollout)`."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, SingleDeviceSharding
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.generate.utils import left_pad_prompt_tokens
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from pdecode.api import encode, generate_batch
from pdecode.decoding.method import Method
from pdecode.decoding.scoring import score
from pdecode.errors import SettingError
from pdecode.integrations.tunix_weights import arrays_of, config_of
from pdecode.loading.families import read_config
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.placement import choose_placement, for_checkpoint
from pdecode.loading.stored.identity import Source, sample_hash_of
from pdecode.models import Transformer, abstract_model
from pdecode.models.adapter import with_additions
from pdecode.reuse import DraftMemory
from pdecode.sampling import Sampling
from pdecode.sampling.noise import row_keys, row_seed, seed_of
from pdecode.sharding import make_mesh, move
from pdecode.text.results import Result, Stats

_REFUSED = "beam_size", "return_logits", "return_routed_experts", "store_routed_experts"


class PdecodeRollout(BaseRollout):
    """Decodes with a copy of the actor's weights. Give settings with `functools.partial`.

    `batch_size` limits the rows that are decoded at once, which are otherwise all of a call's. `stats` holds those of
    the last call's rows, and `memory` the drafting tables, which go from step to step.
    """

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None = None,
        rollout_config: RolloutConfig | None = None,
        *,
        method: Method | None = None,
        batch_size: int | None = None,
        kernels: str = "auto",
    ) -> None:
        self._actor, self._method, self._batch_size = rollout_actor, method, batch_size
        self._tokenizer = tokenizer if isinstance(tokenizer, TokenizerAdapter) else TokenizerAdapter(tokenizer)
        self.memory, self.stats, self._drawn, self._lock = DraftMemory(), list[Stats](), 0, threading.Lock()
        devices = jax.local_devices()[:1] if mesh is None or mesh.empty else list(mesh.devices.flat)
        self._alone = SingleDeviceSharding(devices[0])
        hf, params = config_of(rollout_actor), nnx.state(rollout_actor, nnx.Param)
        stored = rollout_actor.embedder.input_embedding.dtype.name  # type: ignore[attr-defined]
        dtype = _arithmetic(rollout_actor, stored, rollout_config, devices[0])
        placement = for_checkpoint(choose_placement(dtype, "auto", kernels, _own_mesh(mesh, len(devices))), stored)
        with jax.set_mesh(None):
            self._final_norm = nnx.clone(rollout_actor.final_norm)  # type: ignore[attr-defined]
            self._copy_final_norm(params)
            loras = dict(arrays_of(nnx.state(rollout_actor, nnx.LoRAParam), rollout_actor))
            layout = {name: {"shape": x.shape, "dtype": dtype} for name, x in loras.items()}
            model = self._filled(with_additions(abstract_model(read_config(hf, {}), placement), layout), params)
            source = Source(sample_hash_of(model.arrays()))
            self.lm = LanguageModel(model, None, type(rollout_actor).__name__, hf, {}, source)

    def generate(
        self, prompts: list[str] | None, rollout_config: RolloutConfig, *, prompt_token_ids: Any = None, **_: Any
    ) -> RolloutOutput:
        if refused := [name for name in _REFUSED if getattr(rollout_config, name, None)]:
            raise SettingError(f"pdecode's rollouts cannot honour RolloutConfig's {refused[0]}.")
        if (prompts is None) == (prompt_token_ids is None):
            raise SettingError("Give either prompts or prompt_token_ids.")
        rows = list(prompt_token_ids) if prompts is None else list(map(self._encode, prompts))
        results = self._decode(rows if prompts is None else list(map(self._unpadded, rows)), rollout_config)
        # As in Tunix's own sampler, the end token is left out.
        counts = [len(result.tokens) - (result.finish_reason == "stop") for result in results]

        def column(name: str, dtype: Any) -> list[np.ndarray]:
            return [np.array(getattr(result, name), dtype)[:count] for result, count in zip(results, counts)]

        padded, lengths, _ = left_pad_prompt_tokens(rows, rollout_config.max_prompt_length, self.pad_id())
        tokens, tops = column("tokens", np.int32), column("top_logprobs", np.float32) if results[0].top_logprobs else []
        return RolloutOutput(
            text=[self._tokenizer.decode(own.tolist()) for own in tokens],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=column("logprobs", np.float32) if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
            topk_token_ids=[top[..., 0].astype(np.int32) for top in tops] or None,
            topk_logprobs=[top[..., 1] for top in tops] or None,
        )

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> jax.Array:
        """Prompts are padded on the left, and completions on the right."""
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        texts = [[*self._unpadded(row), *rest] for row, rest in zip(prompts, completions)]
        tokens, lengths = encode(self.lm, texts, width=prompts.shape[1] + completions.shape[1])
        places = lengths[:, None] + np.arange(-completions.shape[1], 0)
        with jax.set_mesh(None):
            return jnp.take_along_axis(score(self.lm.model, tokens, lengths), places, 1)

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        with self._lock, jax.set_mesh(None):
            self._copy_final_norm(params)
            self.lm = self.lm.with_weights(self._filled(self.lm.model, params))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        """Returns a view of the actor.

        Its last norm is a copy: Tunix sends no updates to a model that shares every array.
        """
        view: Any = nnx.clone(self._actor)
        view.final_norm = nnx.clone(self._final_norm)
        return view

    def _copy_final_norm(self, params: Any) -> None:
        if "final_norm" in params:
            nnx.update(self._final_norm, jax.tree.map(jnp.copy, params["final_norm"]))

    def _filled(self, model: Transformer, params: Any) -> Transformer:
        targets, arrays = model.arrays(), {}
        for name, array in arrays_of(params, self._actor):
            arrays[name] = move(array.astype(targets[name].dtype), targets[name].sharding or self._alone)
        return model.with_arrays(arrays)

    def _encode(self, prompt: str) -> list[int]:
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(start + self._tokenizer.encode(prompt))

    def _unpadded(self, prompt: Any) -> np.ndarray:
        """Tunix's trainer and sampler hide the padding token wherever it stands, be it a chat template's own."""
        return np.asarray(prompt)[np.asarray(prompt) != self.pad_id()]

    def _decode(self, rows: Sequence[Any], config: RolloutConfig) -> list[Result]:
        """Tunix gives every call the same seed, so each row that was ever asked for gets its own from that.

        A run that is resumed counts its rows from 0 again, and Tunix does not tell a rollout engine the step. So the
        seeds also depend on the weights, which training has moved since.
        """
        with self._lock, jax.set_mesh(None):
            seed = seed_of(row_keys(0 if config.seed is None else config.seed, 1)[0])
            seed ^= int(sample_hash_of(self.lm.model.arrays())[:16], 16)
            seeds = [row_seed(seed, self._drawn + row) for row in range(len(rows))]
            self._drawn += len(rows)
            results = generate_batch(
                self.lm,
                rows,
                seeds=seeds,
                batch_size=self._batch_size or len(rows),
                method=self._method,
                memory=self.memory,
                sampling=None if config.top_p is None else Sampling(config.temperature, config.top_k, config.top_p),
                max_new_tokens=config.max_tokens_to_generate,
                stop_tokens=config.eos_tokens or [self.eos_id()],
                logprobs=config.return_logprobs and "tempered",
                top_logprobs=config.num_logprobs if config.return_logprobs and config.num_logprobs > 1 else 0,
            )
        self.stats = [result.stats for result in results]
        return results


def _own_mesh(mesh: Mesh | None, devices: int) -> Mesh | None:
    """Tunix's `tp` axis splits the model, and all the others split the rows."""
    if mesh is None or devices == 1:
        return None
    grid = np.moveaxis(mesh.devices, mesh.axis_names.index("tp"), -1) if "tp" in mesh.axis_names else mesh.devices
    return make_mesh(Mesh(grid.reshape(-1, mesh.shape.get("tp", 1)), ("data", "model")))


def _arithmetic(actor: Any, stored: str, config: RolloutConfig | None, device: Any) -> str:
    """Returns the type that is asked for, or else the actor's. A CPU is faster in float32."""
    if (dtype := getattr(config, "data_type", None)) is None:
        dtype = "float32" if device.platform == "cpu" else getattr(actor.config, "dtype", stored)
    return jnp.dtype(dtype).name
