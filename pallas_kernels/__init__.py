"""Pallas kernels for decoding, each beside its plain-JAX reference. This package imports JAX and nothing else.

Axes: B rows, T new tokens, H query heads, K key heads, D head size, L layers, S cache slots, V vocabulary, E width.
"""
