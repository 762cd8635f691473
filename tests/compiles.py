"""Counts the programs that JAX lowers, whether or not a cache then has them."""

import contextlib

import jax


@contextlib.contextmanager
def lowered():
    names = []

    def listen(event, _seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
