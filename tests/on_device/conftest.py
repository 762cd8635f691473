"""Run by `make test-device`, without the conftest above, which would hold JAX to the CPU."""

import jax

import pdecode


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(jax.devices())} x {jax.devices()[0].device_kind}; kernels: {pdecode.kernels()}")
