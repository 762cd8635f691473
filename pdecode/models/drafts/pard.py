"""PARD (arXiv 2504.18583): a small causal model that was taught to go on over masks, so one pass guesses every depth.

The masks follow the newest token in the pass that catches up with the text. They are never cached.
"""

from flax import struct

from pdecode.models.drafts.small_model import SmallModel


class Pard(SmallModel):
    """Its mask is the `mask_token` of its model's config."""

    depth: int = struct.field(pytree_node=False, default=8)  # what the published ones were trained for

    @property
    def blanks(self) -> int:
        return self.depth - 1

    @property
    def guess_cost(self) -> float:
        return 0.0
