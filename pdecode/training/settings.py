"""The settings of a training run. The command line's help reads this module, so importing it must not load JAX."""

from dataclasses import dataclass

from pdecode.checks import check_choice, check_integer, check_number, plain
from pdecode.errors import SettingError

DRAFTER_ONLY = "drafter", "draft_vocab", "draft_layers", "draft_window", "anchors"
_BLOCKS_ONLY = "rank", "gated", "block_sizes", "all_masked", "copies", "mask_token", "anchored", "hedged"


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings of `train`, which takes them as keywords.

    Attributes:
        steps: The optimiser's steps.
        batch_size: The examples in each forward pass.
        accumulate: The passes in each step.
        learning_rate: Its peak. The default is 1e-3 with a LoRA, 2e-5 without, and 0.01 for a drafter.
        warmup: The share of the steps in which it rises. A cosine decay follows.
        seed: Decides the order of the examples, their noise and the first weights.
        remat: Computes each layer again in the backward pass, to save memory.
        save_every: The steps between checkpoints and validations.
        max_length: The most tokens in an example.
        answer_tokens: The limit for the model's own answers, where the data has prompts alone.
        validation: The share of examples that is held out. At most 64 are.
        rank: The rank of the LoRA, on every projection but the experts'. 0 trains every weight.
        gated: Makes the LoRA act on block slots only, so that verified decoding gives the original model's output. By
            default it is so when the data has prompts alone.
        block_size: The block that `SetBlock()` will use. For a drafter, it is the newest token and its drafts.
        block_sizes: The range from which each step draws a block size.
        all_masked: The share of noised copies with every slot masked. 1 trains on just what verified decoding meets.
        copies: The noised copies of each answer, which share its clean half.
        mask_token: The mask is an embedding outside the vocabulary, and starts from this token's. The default is the
            model's own mask, or else the mean.
        anchored: Departs from the paper's single mask, for short runs. Each mask gets a learned vector for its distance
            from the known text, and is encoded one position early. One that follows a known token also takes that
            token's embedding, so it starts as a copy of a token whose successor the model already knows.
        hedged: Departs from the paper's loss, to prepare a short run on answers of a fixed format for the paper's
            unverified rule. That rule reveals the slots that fit `gamma`, and then one more, however unsure. A token is
            hard unless a quarter of the answers hold it, or it is a digit or a one-token word copied from the prompt.
            Masks before a block's first hard token learn with a margin, so they fit the budget. That token's labels are
            smoothed by 0.08, so it is the one more. Those behind it are smoothed by 0.7, so they wait for a later pass.
        drafter: "eagle3" or "dflash" trains a drafter, and leaves the model as it is.
        draft_vocab: The drafter guesses among so many of the answers' commonest tokens.
        draft_layers: The layers of a DFlash. The default is one for every seven of the model's, and at most five.
        draft_window: How far back the drafter looks. Set it if your texts will be longer than the examples.
        anchors: The most places in an answer from which one step drafts.

    Raises:
        SettingError: A value is out of range, or has no meaning for what is trained.
    """

    # The optimiser.
    steps: int = 1000
    batch_size: int = 1
    accumulate: int = 1
    learning_rate: float | None = None
    warmup: float = 0.03
    seed: int = 0
    remat: bool = False
    save_every: int = 200

    # The data.
    max_length: int = 1024
    answer_tokens: int = 128
    validation: float = 0.02

    # Set blocks.
    rank: int = 8
    gated: bool | None = None
    block_size: int = 8
    block_sizes: tuple[int, int] = (2, 16)
    all_masked: float = 0.0
    copies: int = 1
    mask_token: int | None = None
    anchored: bool = False
    hedged: bool = False

    # A drafter, in place of set blocks. It learns to guess the `block_size - 1` tokens after the newest.
    drafter: str | None = None
    draft_vocab: int = 32_000
    draft_layers: int | None = None
    draft_window: int | None = None
    anchors: int = 128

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
