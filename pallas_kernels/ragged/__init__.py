"""Ragged products: rows in equal tiles, each of which goes through one of many matrices.

Every back end has `product(x [tiles * n, in], weight [matrices, out, in], groups [tiles])`, which gives float32
[tiles * n, out]. Tiles whose group is -1 stand last, cost nothing, and give anything. A matrix that owns no tile is not
read. Weights have the type of `x`, or are int8, and n is one of `TILES`.
"""

TILES = 16, 32, 64
