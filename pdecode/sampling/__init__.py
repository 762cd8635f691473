"""From logits to a token: the argmax of the warped logits plus noise that is known in advance."""

from pdecode.sampling.draw import Draw, Pick, Sampler
from pdecode.sampling.scores import Logprobs, Score
from pdecode.sampling.settings import Sampling
