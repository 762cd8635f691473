"""The small steps between a layer's products: residuals, norms and rotations.

XLA makes two or three launches of each, which matters only on a GPU. Their references are in `pdecode.ops`.
"""
