"""Skeleton-of-Thought (arXiv 2307.15337): write an outline, then expand its points at the same time."""

from pdecode.skeleton.answer import check_skeleton, run_skeletons
from pdecode.skeleton.settings import Skeleton

__all__ = ["Skeleton", "check_skeleton", "run_skeletons"]
