"""Skeleton-of-Thought (arXiv 2307.15337): write an outline, then expand its points at the same time."""

from pdecode.skeleton.answer import Answer
from pdecode.skeleton.settings import Skeleton
