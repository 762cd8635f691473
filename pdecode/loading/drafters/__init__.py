"""Loads learned drafters: their formats, their weights, and those that a checkpoint holds within itself."""
