"""What the tests of `Engine` share. With the same settings, they also share their programs."""

import contextlib
import threading

import pdecode
from pdecode import Sampling

METHOD, ROWS, PLAIN = pdecode.Recycling(4), 4, pdecode.Autoregressive()
FREE = {"stop_tokens": [], "sampling": Sampling(1.0)}
ENDLESS = {"max_new_tokens": 900, "seed": 0, **FREE}


def solo(lm, prompt, **options):
    return pdecode.generate(lm, prompt, method=PLAIN, **options)


@contextlib.contextmanager
def paused(engine):
    """What is sent meanwhile arrives all at once, however the threads are scheduled."""
    waits, goes = threading.Event(), threading.Event()
    engine._send(lambda _: (waits.set(), goes.wait()))
    waits.wait()
    try:
        yield
    finally:
        goes.set()
