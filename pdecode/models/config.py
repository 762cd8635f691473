"""Everything by which one model family differs from another."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from pdecode.models.paging import STATE, PoolShape, StateShape


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0
    trained_context: int = 0
    # Frequencies that turn fewer than `slow_turns` times in the trained context are divided by `factor`; those that
    # turn more than `fast_turns` times are kept; the ones between are blended.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    magnitude: float = 1.0  # multiplies the rotated queries and keys
    query_growth: float = 0.0  # queries grow by this times log(1 + position // trained_context)
    share: float = 1.0  # of a head's dimensions that turn; "proportional" spaces their frequencies as if all did
    whole_pairs: bool = True  # whether YaRN's blend begins and ends at whole pairs of dimensions
    divisors: tuple[float, ...] = ()  # LongRoPE's, one for each frequency
    long_divisors: tuple[float, ...] = ()  # those that it has for texts past the trained context


@dataclass(frozen=True)
class Config:
    vocab: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    context: int
    windows: tuple[int | None, ...]  # per layer
    ropes: tuple[Rope | None, ...]  # per layer; None where nothing is rotated
    query_scale: float
    norm_eps: float
    tied: bool = False
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gated_mlp: bool = True
    layer_norm: bool = False  # subtract the mean and add a bias; otherwise RMS norm
    norm_offset: float = 0.0  # added to every stored norm weight
    head_norms: bool = False  # an RMS norm on each query and key head
    output_norms: bool = False  # normalise what attention and the MLP add to the residual stream
    learned_positions: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    end_tokens: tuple[int, ...] = ()
    causal: bool = True  # False for masked diffusion models, whose tokens all see each other
    shifted: bool = False  # a masked slot is predicted by the position before it
    mask_token: int | None = None  # never emitted
    block_size: int | None = None  # the default block of a model that was trained for set block decoding
    residual_scale: float = 1.0  # of what attention and the MLP add to the residual stream
    logit_scale: float = 1.0  # it is applied to the final states, so that heads need not know of it
    experts: int = 0  # in each layer but the dense ones
    chosen_experts: int = 0  # by each token
    expert_width: int = 0
    normalised_shares: bool = True  # whether the softmax is over the chosen experts, and not over all
    dense_layers: tuple[int, ...] = ()  # of a model with experts
    expert_bias: bool = False  # of the experts and their router
    expert_clamp: tuple[float, float] | None = None  # gpt-oss's gate: its slope, and the limit of its inputs
    # A dense part that every token takes as well: under a gate of its own, or with a norm after it and the experts.
    beside_experts: Literal["gated", "normed"] | None = None
    input_norms: bool = True  # normalise what attention and the MLP read
    joint_head_norms: bool = False  # `head_norms` span all the heads at once
    value_norms: bool = False  # an RMS norm without weights on each value head
    sinks: bool = False  # each head has one more score, whose value is zero
    gated_attention: bool = False
    full_heads: tuple[int, int] | None = None  # the key heads and head size of layers with no window, if their own
    full_values: bool = True  # False: such layers make their values with the keys' matrix
    borrowing_layers: int = 0  # so many last ones see the keys and values of the last other one with their window
    borrowing_mlp_width: int = 0
    layer_input_width: int = 0  # of an embedding that each layer has to itself
    layer_multipliers: bool = False  # each layer ends by scaling the residual stream
    recurrent_layers: tuple[int, ...] = ()  # they have a state in place of keys and values
    taps: int = 0  # of their convolution
    convolution_bias: bool = False
    delta: tuple[int, int, int, int] | None = None  # a DeltaNet's key and value heads, and their sizes; else they gate
    long_context: int = 0  # what `lengthened` allows
    canvas: int = 0  # the tokens that it denoises at once, where it only reads text from left to right
    denoising: tuple[tuple[str, float], ...] = ()  # what its checkpoint asks of that
    attention_cap: float | None = None  # a score s counts as cap * tanh(s / cap)

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def delta_key_heads(self) -> int:
        return self.delta[0] if self.delta else 1

    @property
    def autoregressive(self) -> bool:
        return self.causal and not self.canvas

    def lengthened(self) -> "Config":
        ropes = tuple(rope and dataclasses.replace(rope, divisors=rope.long_divisors) for rope in self.ropes)
        return dataclasses.replace(self, ropes=ropes, context=self.long_context)

    def borrows(self, layer: int) -> bool:
        return layer >= self.layers - self.borrowing_layers

    def for_window(self, window: int | None) -> "Config":
        """With the heads of the layers that have this window."""
        if window is not None or self.full_heads is None:
            return self
        return dataclasses.replace(self, key_heads=self.full_heads[0], head_size=self.full_heads[1])

    @property
    def pools(self) -> tuple[PoolShape | StateShape, ...]:
        """One for each window, and one for states. A masked canvas is cached anew from its start, so it is whole."""

        def pool(window: int | None, layers: int) -> PoolShape | StateShape:
            own = self.for_window(window)
            if window != STATE:
                return PoolShape(layers, own.key_heads, own.head_size, window if self.causal else None)
            if self.delta is None:
                heads = math.gcd(self.width, self.heads)
                return StateShape(layers, heads, (self.taps - 1, self.width // heads), None)
            heads, group, keys, values = self.delta[0], self.delta[1] // self.delta[0], *self.delta[2:]
            return StateShape(layers, heads, (self.taps - 1, 2 * keys + group * values), (group, keys, values))

        kinds = [STATE if at in self.recurrent_layers else window for at, window in enumerate(self.windows)]
        return tuple(pool(*kind) for kind in Counter(kinds[: self.layers - self.borrowing_layers]).items())
