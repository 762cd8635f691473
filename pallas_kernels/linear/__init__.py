"""Products with weights in any format, which are widened on the chip. They serve linear layers and experts alike.

Every back end has `product(x, stacks, experts=None, gating=None, splits=1)`.

- `x` is [rows, in], and each of the `stacks` is `Weights` with one more axis in front: [experts, out, in].
- With `experts` [tiles], the rows are cut into equal tiles, each of which goes through its own expert. A tile's size is
  one of `TILES`. A tile whose expert is -1 costs nothing and gives anything, and an expert with no tile is not read.
  Without `experts`, all rows go through the first.
- The result has an array [splits, rows, out] in float32 for each stack. Its sum over the first axis is the product,
  with the scales and the bias applied. The splits give a GPU enough programs where there are few outputs.
- With a `gating`, there are two stacks and one split. The one result is their gated product, in the type of `x`.

A row's sums do not depend on the other rows, nor on how many there are.
"""

from pallas_kernels.linear.formats import Weights
from pallas_kernels.linear.gating import Gating

TILES = 16, 32, 64

__all__ = ["TILES", "Gating", "Weights"]
