"""Compiled programs that outlast the process, so that the next one neither traces nor compiles them."""

from pdecode.program_cache.entries import ahead
from pdecode.program_cache.program import Program, stored_jit
