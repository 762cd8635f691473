"""Reads users' files of rows, however they were saved. Nothing here needs JAX."""

from pdecode.files.rows import Reader, Row
from pdecode.files.text import expand
