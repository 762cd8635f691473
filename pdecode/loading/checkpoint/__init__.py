"""Finds, judges and reads Hugging Face checkpoints."""
