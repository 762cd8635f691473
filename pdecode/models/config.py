"""Everything by which one model family differs from another."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from pdecode.models.paging import PoolShape


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    trained_context: int = 0
    # Frequencies that turn fewer than `slow_turns` times in the trained context are divided by `factor`; those that
    # turn more than `fast_turns` times are kept; the ones between are blended.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    magnitude: float = 1.0  # multiplies the rotated queries and keys
    query_growth: float = 0.0  # queries grow by this times log(1 + position // trained_context)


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
    ropes: tuple[Rope | None, ...]  # per layer; None with learned positions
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
    experts: int = 0  # in each layer but the dense ones; they have SiLU gates
    chosen_experts: int = 0  # by each token
    expert_width: int = 0
    normalised_shares: bool = True  # whether the softmax is over the chosen experts, and not over all
    dense_layers: tuple[int, ...] = ()  # of a model with experts

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def pools(self) -> tuple[PoolShape, ...]:
        """One for each window. A canvas is cached anew from its start, so it is held whole."""
        layers = Counter(self.windows).items()
        return tuple(PoolShape(n, self.key_heads, self.head_size, w if self.causal else None) for w, n in layers)
