"""Output heads: from hidden states to tokens."""

from pdecode.head.certified import CertifiedHead
from pdecode.head.dense import DenseHead, Tally
from pdecode.head.greedy import GreedyHead

Head = DenseHead | CertifiedHead | GreedyHead
