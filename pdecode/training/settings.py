"""The settings of a training run."""

from dataclasses import dataclass

from pdecode.checks import check_choice, check_integer, check_number, plain
from pdecode.errors import SettingError
from pdecode.models.adapter import Adaptation

DRAFTER_ONLY = "drafter", "draft_vocab", "draft_layers", "draft_window", "anchors"
_BLOCKS_ONLY = "rank", "gated", "block_sizes", "all_masked", "copies", "mask_token", "anchored", "hedged"


@dataclass(frozen=True, kw_only=True)
class Training:
    # The optimiser.
    steps: int = 1000
    batch_size: int = 1  # examples in each forward pass
    accumulate: int = 1  # passes in each step
    learning_rate: float | None = None  # the peak; None is 1e-3 with a LoRA, 2e-5 without, and 0.01 for a drafter
    warmup: float = 0.03  # of the steps; a cosine decay follows
    seed: int = 0
    remat: bool = False  # recompute each layer in the backward pass, to save memory
    save_every: int = 200  # steps between checkpoints and validations

    # The data.
    max_length: int = 1024  # tokens in an example
    answer_tokens: int = 128  # for the model's own answers, where the data has prompts alone
    validation: float = 0.02  # the share of examples held out; at most 64 are

    # Set blocks.
    rank: int = 8  # of the LoRA; 0 trains every weight
    gated: bool | None = None  # the LoRA acts on block slots only; None: when the data has prompts alone
    block_size: int = 8  # that SetBlock() will use
    block_sizes: tuple[int, int] = (2, 16)  # the range trained on
    all_masked: float = 0.0  # the share of noised copies with every slot masked, as verified blocks are
    copies: int = 1  # noised copies of each answer, which share its clean half
    mask_token: int | None = None  # whose embedding the mask starts from; None: the model's own, or the mean
    anchored: bool = False  # masks are told their distance from the known text, and the token just before them
    hedged: bool = False  # masks learn to be unsure where the paper's rule would make them guess

    # A drafter, in place of set blocks. It learns to guess the `block_size - 1` tokens after the newest.
    drafter: str | None = None  # "eagle3" or "dflash"
    draft_vocab: int = 32_000  # it guesses among so many of the answers' commonest tokens
    draft_layers: int | None = None  # of a DFlash; None: one for every seven of the target's, and at most five
    draft_window: int | None = None  # the tokens that it looks back; None: all
    anchors: int = 128  # the most places in an answer from which it drafts in one step

    def __post_init__(self) -> None:
        vars(self).update(plain(vars(self)))
        for name in ("steps", "batch_size", "accumulate", "block_size", "copies", "answer_tokens", "save_every"):
            check_integer(name, getattr(self, name), 1)
        for name, low in (("rank", 0), ("seed", 0), ("max_length", 2)):
            check_integer(name, getattr(self, name), low)
        for name, high in (("warmup", 1), ("all_masked", 1), ("validation", 0.5)):
            check_number(name, getattr(self, name), 0, high)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, 0, above=True)
        if not isinstance(self.block_sizes, tuple | list) or len(self.block_sizes) != 2:
            raise SettingError(f"block_sizes must be a pair such as (2, 16), not {self.block_sizes!r}.")
        check_integer("The smallest of block_sizes", self.block_sizes[0], 1)
        check_integer("The largest of block_sizes", self.block_sizes[1], self.block_sizes[0], 512)
        check_integer("block_size, which must lie within block_sizes,", self.block_size, *self.block_sizes)
        check_choice("gated", self.gated, (True, False, None))
        for name in ("anchored", "hedged"):
            check_choice(name, getattr(self, name), (True, False))
        if self.gated and not self.rank:
            raise SettingError("gated needs a LoRA: training every weight changes the causal model.")
        check_choice("drafter", self.drafter, (None, "eagle3", "dflash"))
        for name in DRAFTER_ONLY[1:]:
            if getattr(self, name) is not None or name in ("draft_vocab", "anchors"):
                check_integer(name, getattr(self, name), 1)
        unused = {None: DRAFTER_ONLY, "eagle3": (*_BLOCKS_ONLY, "draft_layers"), "dflash": _BLOCKS_ONLY}[self.drafter]
        if changed := [name for name in unused if getattr(self, name) != getattr(Training, name)]:
            raise SettingError(f"{changed[0]} has no meaning with drafter={self.drafter!r}.")

    def adaptation(self) -> Adaptation:
        return Adaptation(self.block_size, self.rank, bool(self.gated), anchored=self.anchored)
