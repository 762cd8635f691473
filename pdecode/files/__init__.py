"""Reads users' files of rows, however they were saved. Nothing here needs JAX."""

from pdecode.files.rows import Row, expand, read_rows

__all__ = ["Row", "expand", "read_rows"]
