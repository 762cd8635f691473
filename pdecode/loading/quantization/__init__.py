"""Reads quantised checkpoints: which scheme a configuration names, and how that scheme packs its tensors."""
