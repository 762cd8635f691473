"""Keeps `make test` and CI within their times."""

import pytest


def slow(*cases):
    """Parameters that only `make test-full` takes."""
    return [pytest.param(case, marks=pytest.mark.full) for case in cases]


def long(*cases):
    """Parameters that only `make test-long` takes. Each has a near relative in CI."""
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]
