"""Teaches a causal model set block decoding, or trains a drafter for it."""
