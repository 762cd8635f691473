"""Run by `make test-compile`, without the conftest above, whose flags would change what the compiler does."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # tuning needs a card
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
