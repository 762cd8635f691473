"""Checkpoints in and out: Hugging Face folders, and pdecode's own Orbax folders."""
