"""Exact parallel decoding of language models in JAX.

`__init__.pyi` lists the public names. Each is imported on first use, so that a script loads only what it calls.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
