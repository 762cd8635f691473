"""Picks a method for a model, a device and a batch size."""

from pdecode.decoding.method import Method
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.masked_diffusion import MaskedDiffusion
from pdecode.decoding.methods.recycling import Recycling
from pdecode.decoding.methods.set_block import SetBlock
from pdecode.models import Model, sharding

# Recycling's tokens per pass by width, from `pdecode bench` on SmolLM2-135M: greedy and before loops on Spec-Bench
# prompts (interpolated between widths 8 and 64), and at temperature 1 on the built-in ones.
_GAINS = {2: (1.34, 1.13), 3: (1.51, 1.18), 4: (1.61, 1.23), 8: (1.82, 1.31), 16: (2.0, 1.44), 32: (2.2, 1.59)}


def choose_method(model: Model, batch: int) -> Method:
    """The choice does not depend on the sampling settings, so that changing them never means a new program.

    It is the fastest width for greedy decoding among those that do not lose at temperature 1.
    """
    if not model.config.causal:
        return MaskedDiffusion()
    if model.config.block_size is not None:
        return SetBlock()
    rows = -(-batch // sharding.axis_size(model.mesh, "data"))
    slowdowns = {width: model.pass_cost(rows * width) / model.pass_cost(rows) for width in _GAINS}
    safe = {width: greedy / slowdowns[width] for width, (greedy, hot) in _GAINS.items() if hot >= slowdowns[width]}
    return Recycling(max(safe, key=safe.__getitem__)) if safe else Autoregressive()
