"""Teaches a causal model set block decoding."""

from pdecode.training.loop import TrainingResult, train
from pdecode.training.settings import Training

__all__ = ["Training", "TrainingResult", "train"]
