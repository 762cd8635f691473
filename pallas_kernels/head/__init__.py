"""The two products of a certified output head: a low-precision sketch of every row, and a few rows exactly.

`reference`, `tpu`, `mosaic` and `triton` each define `sketch_product` and `chosen_rows`. `mosaic` also has the
reference's `sketch_bounds`.
"""
