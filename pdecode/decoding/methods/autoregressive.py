"""Plain decoding: a tree that holds only the newest token."""

from dataclasses import dataclass

from pdecode.decoding.method import Drafter


@dataclass(frozen=True)
class Autoregressive(Drafter):
    """Plain decoding, with one token in each pass. Every lossless method returns the tokens that this one does."""
