"""Everything by which one model family differs from another. Each part of a layer has a configuration of its own."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pdecode.models.names import STORED_SETTINGS


@dataclass(frozen=True)
class Rope:
    """The settings of rotary position embeddings.

    Attributes:
        slow_turns: Frequencies that turn fewer times than this in the trained context are divided by `factor`.
        fast_turns: Those that turn more often than this are kept, and the ones between are blended.
        magnitude: Multiplies the rotated queries and keys.
        query_growth: Queries grow by this times log(1 + position // trained_context).
        share: The part of a head's dimensions that turns. "proportional" spaces their frequencies as if all did.
        whole_pairs: Whether YaRN's blend begins and ends at whole pairs of dimensions.
        divisors: LongRoPE's, one for each frequency.
        long_divisors: Those that LongRoPE has for texts past the trained context.
    """

    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0
    trained_context: int = 0
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    magnitude: float = 1.0
    query_growth: float = 0.0
    share: float = 1.0
    whole_pairs: bool = True
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()


@dataclass(frozen=True)
class AttentionConfig:
    """The settings of attention layers.

    Attributes:
        qk_norm: Whether each query and key head has an RMS norm.
        joint_qk_norm: Whether that norm spans all the heads at once.
        value_norm: Whether each value head has an RMS norm without weights.
        sinks: Whether each head has one more score, whose value is zero.
        gated: Whether a sigmoid gate multiplies the result.
        logit_cap: A score s counts as cap * tanh(s / cap).
        full_heads: The KV heads and head size of layers with no window, where they have their own.
        full_values: False if layers with no window make their values with the keys' matrix.
        kind: Names the mixer's class in `layers.decoder.MIXERS`.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    query_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    joint_qk_norm: bool = False
    value_norm: bool = False
    sinks: bool = False
    gated: bool = False
    logit_cap: float | None = None
    full_heads: tuple[int, int] | None = None
    full_values: bool = True
    kind: str = "attention"

    def for_window(self, window: int | None) -> "AttentionConfig":
        """Returns the settings with the heads of the layers that have this window."""
        if window is not None or self.full_heads is None:
            return self
        return dataclasses.replace(self, num_kv_heads=self.full_heads[0], head_dim=self.full_heads[1])


@dataclass(frozen=True)
class RecurrenceConfig:
    """The settings of the layers that keep one state in place of keys and values.

    Attributes:
        layers: The numbers of those layers.
        kernel_size: The taps of their convolution.
        delta: A Gated DeltaNet's key heads, value heads, key size and value size.
        kind: Names the mixer's class in `layers.decoder.MIXERS`.
    """

    layers: tuple[int, ...] = ()
    kernel_size: int = 0
    bias: bool = False
    delta: tuple[int, int, int, int] | None = None
    kind: str = "short_conv"


@dataclass(frozen=True)
class MLPConfig:
    """The settings of dense feed-forward parts."""

    intermediate_size: int
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gated: bool = True
    bias: bool = False
    kv_shared_intermediate_size: int = 0  # Layers that share another's keys and values have this size instead.


@dataclass(frozen=True)
class MoEConfig:
    """The settings of a mixture of experts. A dense model has no experts.

    Attributes:
        top_k: The number of experts that each token chooses.
        renormalize: Whether the routing weights are a softmax over the chosen experts, and not over all.
        dense_layers: The layers that have an MLP instead.
        bias: Whether the experts and their router have biases.
        clamp: The slope of gpt-oss's gate, and the limit of its inputs.
        shared_expert: How an MLP that every token takes as well is joined: under a gate, or after norms on both.
    """

    num_experts: int = 0
    top_k: int = 0
    intermediate_size: int = 0
    renormalize: bool = True
    dense_layers: tuple[int, ...] = ()
    bias: bool = False
    clamp: tuple[float, float] | None = None
    shared_expert: Literal["gated", "normed"] | None = None


@dataclass(frozen=True)
class NormConfig:
    """The settings of norms.

    Attributes:
        centered: Whether they are layer norms, and not RMS norms.
        offset: It is added to every stored weight.
        inputs: Whether what a mixer or a feed-forward part reads is normalised.
        outputs: Whether what they add to the residual stream is normalised.
    """

    eps: float = 1e-6
    centered: bool = False
    offset: float = 0.0
    inputs: bool = True
    outputs: bool = False


@dataclass(frozen=True)
class ModelConfig:
    """The settings of a whole model. A layer's parts copy theirs when it is built, and do not look here again.

    Attributes:
        windows: Each layer's sliding window, or None for full attention.
        ropes: Each layer's rotation, or None where nothing is rotated.
        tied: Whether the head is the embedding.
        residual_scale: Multiplies what mixers and feed-forward parts add to the residual stream.
        logit_scale: It is applied to the final states, so that heads need not know of it.
        num_kv_shared_layers: So many last layers use the keys and values of the last other one with their window.
        per_layer_input_size: The size of an embedding that each layer has to itself.
        layer_multipliers: Whether each layer ends by scaling the residual stream.
        long_context: The `max_model_len` that `lengthened` gives.
        causal: False for masked diffusion models, whose tokens all see each other.
        shifted: Whether a masked slot is predicted by the position before it.
        mask_token: Stands for a token that is not known yet, and is never emitted.
        block_size: The default block of a model that was trained for set block decoding.
        canvas: The number of tokens that it denoises at once, in a model that otherwise reads from left to right.
        denoising: The settings that its checkpoint asks for there.
        num_labels: The scores that it gives a text, if it is a sequence classifier.
    """

    vocab_size: int
    hidden_size: int
    max_model_len: int
    windows: tuple[int | None, ...]
    ropes: tuple[Rope | None, ...]
    attention: AttentionConfig
    mlp: MLPConfig
    norm: NormConfig = NormConfig()
    moe: MoEConfig = MoEConfig()
    recurrence: RecurrenceConfig = RecurrenceConfig()
    tied: bool = False
    learned_positions: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    end_tokens: tuple[int, ...] = ()
    num_kv_shared_layers: int = 0
    per_layer_input_size: int = 0
    layer_multipliers: bool = False
    long_context: int = 0
    causal: bool = True
    shifted: bool = False
    mask_token: int | None = None
    block_size: int | None = None
    canvas: int = 0
    denoising: tuple[tuple[str, float], ...] = ()
    num_labels: int = 0

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def autoregressive(self) -> bool:
        return self.causal and not self.canvas

    @property
    def num_moe_layers(self) -> int:
        return sum(layer not in self.moe.dense_layers for layer in range(self.num_layers) if self.moe.num_experts)

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_layers - self.num_kv_shared_layers

    def replace(self, **changes: Any) -> "ModelConfig":
        """Returns a changed copy. A dict changes some fields of a part, as in `replace(norm={"eps": 1e-5})`."""
        parts = {name: dataclasses.replace(getattr(self, name), **x) for name, x in changes.items() if type(x) is dict}
        return dataclasses.replace(self, **changes | parts)

    def lengthened(self) -> "ModelConfig":
        """Returns the settings under which LongRoPE encodes every text as a long one."""
        ropes = tuple(rope and dataclasses.replace(rope, divisors=rope.long_divisors) for rope in self.ropes)
        return self.replace(ropes=ropes, max_model_len=self.long_context)

    def stored(self) -> dict[str, Any]:
        """Returns every setting under the name that manifests have for it, with each `Rope` as a dict."""
        flat: dict[str, Any] = {}
        for name, value in dataclasses.asdict(self).items():
            flat |= {f"{name}.{key}": x for key, x in value.items()} if isinstance(value, dict) else {name: value}
        return {STORED_SETTINGS.get(path, path): value for path, value in flat.items()}

    def with_stored(self, stored: Mapping[str, Any]) -> "ModelConfig":
        """Returns a copy with some settings as `stored` gave them, also after they have been through JSON."""
        paths, changes = {name: path for path, name in STORED_SETTINGS.items()}, dict[str, Any]()
        for name, value in stored.items():
            part, _, field = paths.get(name, name).partition(".")
            changes[part] = changes.get(part, {}) | {field: _frozen(value)} if field else _frozen(value)
        return self.replace(**changes)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return Rope(**{name: _frozen(x) for name, x in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
