"""Output heads: from hidden states to tokens."""

from pdecode.head.certified import CertifiedHead
from pdecode.head.dense import DenseHead, Tally

Head = DenseHead | CertifiedHead

__all__ = ["CertifiedHead", "DenseHead", "Head", "Tally"]
