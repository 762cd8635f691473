"""The public names of `pdecode`."""

from pdecode.api import encode, generate, generate_batch, stream
from pdecode.batch import BatchSummary, read_records, run_batch
from pdecode.clock import enable_compilation_cache
from pdecode.decoding.method import Drafter
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.canvas_diffusion import CanvasDiffusion
from pdecode.decoding.methods.jacobi import Jacobi
from pdecode.decoding.methods.lookahead import Lookahead
from pdecode.decoding.methods.masked_diffusion import MaskedDiffusion
from pdecode.decoding.methods.recycling import Recycling
from pdecode.decoding.methods.set_block import SetBlock
from pdecode.decoding.methods.speculative import Speculative
from pdecode.decoding.pure import Decoded, decode, init, step
from pdecode.decoding.scoring import score
from pdecode.decoding.state import State, Status
from pdecode.decoding.tree import Tree, Verdict
from pdecode.decoding.tuning import tune
from pdecode.engine.engine import Engine
from pdecode.engine.primed import prime
from pdecode.engine.requests import Request
from pdecode.errors import (
    CheckpointError,
    ConstraintError,
    DataError,
    DecodingError,
    PdecodeError,
    PromptError,
    QueueFullError,
    SettingError,
)
from pdecode.grammar import Choice, Grammar, JsonSchema, Regex
from pdecode.likelihood import Likelihood, loglikelihood
from pdecode.loading.checkpoint.hub import shipped
from pdecode.loading.heads import certified_head
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.load import load
from pdecode.loading.save import save
from pdecode.models import CacheSpec, Model, Transformer, paged_attention
from pdecode.models.adapter import add_lora
from pdecode.ops.backend import kernels
from pdecode.options import Options
from pdecode.reuse import DraftMemory, PromptCache
from pdecode.sampling import Sampling
from pdecode.skeleton import Skeleton
from pdecode.text.results import Piece, Point, Result, Stats, ToolCall
from pdecode.training.loop import TrainingResult, train
from pdecode.training.settings import Training
