"""Output heads: from hidden states to tokens."""

from pdecode.head.automatic import AutomaticHead
from pdecode.head.certified import CertifiedHead
from pdecode.head.dense import DenseHead, Tally

Head = DenseHead | CertifiedHead | AutomaticHead
