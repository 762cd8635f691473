"""Set block decoding (arXiv 2509.04185): masks after the text see each other, and the surest are revealed first."""

from dataclasses import dataclass
from typing import Any

from pdecode.checks import check_choice, check_integer, check_number
from pdecode.decoding.method import MAX_WIDTH, Method, runnable_methods
from pdecode.decoding.methods.unverified_blocks import SlidingBlocks, UnverifiedBlocks
from pdecode.decoding.methods.verified_blocks import VerifiedBlocks
from pdecode.errors import SettingError
from pdecode.models import PagedModel


@dataclass(frozen=True)
class SetBlock(Method):
    """Set block decoding (arXiv 2509.04185), for a model that was trained to fill a block of masks in any order.

    Attributes:
        block_size: The slots in a block. The default is the one given in training. Unverified and under `gamma`, that
            is only the most: a block then ends before its first unsure slot, and is committed as it is revealed.
        gamma: Unverified only. A pass reveals the most slots, by rising entropy, with `sum(H) - max(H) <= gamma` nats.
            Higher is faster and less accurate.
        verify: Whether a block is only a draft, so that the output is the model's autoregressive one.
        branches: Verified only. With 0, the default on CPUs, a pass is `block_size + 1` wide, and either drafts or
            checks. Otherwise it is `block_size * (branches + 1)` wide, and drafts up to that many blocks while it
            checks, as in TiDAR (arXiv 2511.08923).
        threshold: Unverified only, in place of `gamma`. A pass reveals each slot whose top probability reaches this,
            and always the best one (arXiv 2505.22618).
        in_order: Unverified only. A pass reveals an unbroken run from the first mask, and always that mask. With
            `gamma` it is the longest run with `sum(H) - H(first) <= gamma`, and with `threshold` it ends before the
            first slot that falls short. This is not in the paper. It makes blocks of a fixed size far more accurate.

    Raises:
        SettingError: A value is out of range, or the model has no mask or has recurrent layers.
    """

    block_size: int | None = None
    gamma: Any = 0.1
    verify: bool = True
    branches: int | None = None
    threshold: Any = None
    in_order: bool = False

    traced = ("gamma", "threshold")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size is not None:
            check_integer("block_size", self.block_size, 1, MAX_WIDTH // 2)
        check_number("gamma", self.gamma, 0)
        for name in ("verify", "in_order"):
            check_choice(name, getattr(self, name), (True, False))
        if self.branches is not None:
            check_integer("branches", self.branches, 0)
            if not self.verify:
                raise SettingError("branches applies to verified blocks only; leave it out or set verify=True.")
        if self.threshold is not None:
            check_number("threshold", self.threshold, 0, 1)
        if self.verify and (self.in_order or self.threshold is not None):
            name = "in_order" if self.in_order else "threshold"
            raise SettingError(f"{name} applies to unverified blocks only; leave it out or set verify=False.")

    def prepare(self, model: PagedModel) -> Method:
        super().prepare(model)
        if model.config.recurrence.layers:
            raise SettingError(
                "SetBlock needs tokens that see each other both ways, which this model's recurrent layers cannot. "
                f"It can run: {', '.join(runnable_methods(model))}."
            )
        if model.config.block_size is None:
            raise SettingError(
                "This model was not trained for SetBlock. Train it with `pdecode train DATA --out FOLDER` and load it "
                f"with adapter=FOLDER. As it is, it can run: {', '.join(runnable_methods(model))}."
            )
        size = self.block_size or model.config.block_size
        if not self.verify:
            kind = SlidingBlocks if self.block_size is None and self.threshold is None else UnverifiedBlocks
            return kind(size, self.gamma if self.threshold is None else None, self.threshold, self.in_order)
        suited = max(model.device.free_width // size - 1, 0)
        branches = min(suited if self.branches is None else self.branches, size)
        check_integer("block_size * (branches + 1)", size * (branches + 1), 1, MAX_WIDTH)
        return VerifiedBlocks(size + (size * branches or 1), size)
