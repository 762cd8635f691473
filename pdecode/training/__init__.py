"""Teaches a causal model set block decoding, or trains a drafter for it."""

from pdecode.training.loop import TrainingResult, train
from pdecode.training.settings import Training

__all__ = ["Training", "TrainingResult", "train"]
