"""Run by `make test-device`, without the conftest above, which would hold JAX to the CPU."""

import jax

import pdecode
from pdecode.devices import Device
from pdecode.ops import Backend


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:.*failed its check")  # plain JAX must not stand in unnoticed


def pytest_terminal_summary(terminalreporter):
    kernels = pdecode.kernels() | Backend("auto", Device.default()).reasons()
    terminalreporter.write_line(f"{len(jax.devices())} x {jax.devices()[0].device_kind}; kernels: {kernels}")
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    for name, fact in (pair for report in reports for pair in report.user_properties):
        terminalreporter.write_line(f"{name}: {fact}")
