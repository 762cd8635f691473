"""`pdecode serve`."""

import contextlib
import gc
import logging
import signal
import time
from typing import Annotated, Any

from typer import Option

import pdecode
from pdecode.cli import flags
from pdecode.cli.shared import conversation_options, method_options, model_options, sampling_options, takes


@takes(model_options, method_options, conversation_options, sampling_options)
def serve(
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port, or 0 for a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(envvar="PDECODE_API_KEY", help="A key that clients must send. May be repeated.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="What clients call the model.  [default: --model]")] = None,
    lora: flags.Loras = None,
    allowed_host: Annotated[list[str] | None, Option(help="A further name of this server. May be repeated.")] = None,
    allowed_origin: Annotated[
        list[str] | None, Option(help="The origin of web pages that may use it. May be repeated.")
    ] = None,
    batch_size: Annotated[int, Option(help="Outputs decoded at once.")] = 16,
    cache_tokens: Annotated[int | None, Option(help="The size of the KV cache that they share.")] = None,
    max_loras: Annotated[int | None, Option(help="Adapters in use at a time.  [default: up to 8]")] = None,
    max_waiting: Annotated[int, Option(help="Requests that may wait. A further one gets the status 429.")] = 512,
    max_body_bytes: Annotated[int, Option(help="A larger body gets the status 413.")] = 4 * 2**20,
    **given: Any,
) -> None:
    """Serve a model over OpenAI's protocol. The options for sampling and chats apply where a request leaves them out.

    SIGTERM or Ctrl-C finishes the requests that it has, and a second one ends them.
    """
    from pdecode.cli.display import note
    from pdecode.openai.server.access import Access
    from pdecode.openai.server.server import check_installed

    check_installed()
    access = Access(host, port, api_key or (), allowed_host or (), allowed_origin or ())  # before the model is loaded
    adapters = flags.named_adapters(lora)
    lm, options = flags.prepare(given)
    logging.basicConfig(format="pdecode: %(message)s")
    note("pdecode: Warming up.")
    server = pdecode.Server(
        lm,
        host,
        port,
        api_key=access.api_keys,
        model_name=served_model_name or given["model"],
        adapters=adapters,
        allowed_hosts=access.allowed_hosts,
        allowed_origins=access.allowed_origins,
        batch_size=batch_size,
        cache_tokens=cache_tokens,
        max_loras=max_loras,
        max_waiting=max_waiting,
        max_body_bytes=max_body_bytes,
        **options,
    )
    gc.freeze()  # A full collection would walk all that JAX has made, and hold every stream for a tenth of a second.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Both now raise KeyboardInterrupt.
    with contextlib.suppress(KeyboardInterrupt), server:
        try:
            note(f"pdecode: Serving {served_model_name or given['model']} at {server.url}/v1")
            wait_for_a_signal()
        finally:
            note("pdecode: Finishing the open requests.")


def wait_for_a_signal() -> None:
    """Another thread may be the one that the system hands a signal to, so this one wakes now and then to see it."""
    while True:
        time.sleep(0.2)
