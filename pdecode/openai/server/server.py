"""`pdecode.Server`: starts the engine and uvicorn, and stops them in order."""

import contextlib
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pdecode.checks import check_integer, check_type
from pdecode.engine.engine import Engine
from pdecode.errors import PromptError, SettingError, failures_named
from pdecode.grammar.vocabulary import vocabulary_of
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.openai.server.access import Access
from pdecode.openai.server.service import Service
from pdecode.options import Options, with_trait
from pdecode.text.prompts import encode_prompt

STALL_SECONDS = 60.0  # for which a client may read nothing of what waits for it
_BACKLOG = 2048
_IDLE_SECONDS = 75  # Longer than clients keep a connection, so that none sends on one that is being closed.
_NOT_DEFAULTS = "skeleton", "infill", "constraint", "raw", "cache", "adapter"


class Server:
    """Serves a model over OpenAI's protocol, from a thread of its own. It needs the `serve` extra.

    It listens at once, and returns when it has warmed up, so it works in a script and in a notebook alike. Close it
    when you are done, or use it in a `with` block.

    Args:
        lm: What `load` returns. It must have a tokenizer.
        host: The address to listen on. Any but a loopback address needs an `api_key`.
        port: The port, or 0 for a free one.
        api_key: A key that clients must send, or a list of them. Callers with different keys share no cached prefixes.
        model_name: What clients call the model. The default is `lm.name`.
        adapters: LoRAs by name, each as `Engine.add_adapter` takes it. Clients give such a name as the model.
        allowed_hosts: Further names under which clients reach it, as through a proxy.
        allowed_origins: The origins of web pages that may use it, such as "http://localhost:3000".
        batch_size: As for `Engine`.
        cache_tokens: Likewise.
        max_loras: Likewise.
        max_lora_rank: Likewise.
        max_waiting: The most requests that may wait beyond the `batch_size`. A further one gets the status 429.
        max_body_bytes: A larger body gets the status 413.
        **options: The engine's `method`, `head` and `memory`; and fields of `Options`, such as `max_new_tokens`,
            `sampling` or `thinking`, for the requests that leave them out.

    Attributes:
        url: Its address, such as "http://127.0.0.1:8000". OpenAI's clients take this with "/v1" after it.
        engine: The `Engine` that answers, through which you may update the weights, and add and remove adapters.

    Raises:
        SettingError: An argument is out of range, the address is taken, or it needs a key and has none.
    """

    def __init__(
        self,
        lm: LanguageModel,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        api_key: str | Sequence[str] | None = None,
        model_name: str | None = None,
        adapters: Mapping[str, Any] | None = None,
        allowed_hosts: Sequence[str] = (),
        allowed_origins: Sequence[str] = (),
        batch_size: int = 16,
        cache_tokens: int | None = None,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
        max_waiting: int = 512,
        max_body_bytes: int = 4 * 2**20,
        **options: Any,
    ) -> None:
        check_installed()
        access = Access(host, port, api_key, allowed_hosts, allowed_origins)  # type: ignore[arg-type]
        shared = {name: options.pop(name, None) for name in with_trait("shared")}
        defaults = _defaults(lm, options)
        check_type("model_name", model_name, str, "'my-model'")
        check_type("adapters", adapters, Mapping, "{'french': 'adapters/french'}")
        if (model_name or lm.name) in (adapters or ()):
            raise SettingError(f"An adapter cannot have the model's own name, {model_name or lm.name!r}.")
        shared |= {"max_loras": max_loras, "max_lora_rank": max_lora_rank}
        max_waiting = check_integer("max_waiting", max_waiting, 0)
        max_body_bytes = check_integer("max_body_bytes", max_body_bytes, 1)
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(_listening(access))
            self.url = _url_of(listener)
            engine = Engine(lm, batch_size, cache_tokens=cache_tokens, max_waiting=max_waiting, **shared)
            self.engine = undo.enter_context(engine)
            for name, adapter in (adapters or {}).items():
                engine.add_adapter(name, adapter)
            self._service = Service(
                lm,
                engine,
                model_name or lm.name,
                defaults,
                has_a_limit="max_new_tokens" in options,
                capacity=batch_size + max_waiting,
                max_body_bytes=max_body_bytes,
                has_tenants=len(access.api_keys) > 1,
            )
            self._start(access, listener)
            undo.callback(self.close)
            self._warm_up(lm)
            undo.pop_all()

    def close(self, timeout: float | None = None) -> None:
        """Takes no more requests, finishes those that it has, and frees the engine.

        Args:
            timeout: The most seconds to wait for them. Those that are left then get an error, as they do on Ctrl-C.
        """
        self._service.ready, self._http.should_exit = False, True
        try:
            self._stopped.wait(timeout)
        finally:
            self.engine.close()
            self._http.force_exit = not self._stopped.wait(1)  # which gives the errors time to be sent
            self._stopped.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({self._service.name!r}, at {self.url})"

    def _start(self, access: Access, listener: socket.socket) -> None:
        """uvicorn leaves the process's logging and event loops as they are, and logs no requests."""
        import uvicorn

        from pdecode.openai.server.app import make_app

        def serve() -> None:
            try:
                self._http.run([listener])
            finally:
                self._stopped.set()

        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        plain: dict[str, Any] = {"loop": "asyncio", "ws": "none", "lifespan": "off", "proxy_headers": False}
        app = make_app(self._service, access)
        config = uvicorn.Config(app, backlog=_BACKLOG, timeout_keep_alive=_IDLE_SECONDS, **quiet, **plain)
        self._http, self._stopped = uvicorn.Server(config), threading.Event()
        threading.Thread(target=serve, name="pdecode-server", daemon=True).start()

    def _warm_up(self, lm: LanguageModel) -> None:
        self.engine.warm_up(context=2)  # With so short a context, the cache keeps its size.
        vocabulary_of(lm.tokenizer, lm.model.config.vocab_size)
        with contextlib.suppress(PromptError):  # The template is probed on first use. Some refuse a lone question.
            encode_prompt(lm, "Hello.", Options())
        self._service.ready = True


def check_installed() -> None:
    with failures_named(SettingError, "The server needs the 'serve' extra", 'Run pip install ".[serve]" in a clone.'):
        import uvicorn  # noqa: F401

        import pdecode.openai.server.app  # noqa: F401


def _defaults(lm: LanguageModel, options: dict[str, Any]) -> Options:
    check_loaded(lm)
    if lm.tokenizer is None:
        raise SettingError("A server needs a tokenizer, and this checkpoint has none.")
    if refused := [name for name in _NOT_DEFAULTS if name in options]:
        raise SettingError(f"{refused[0]} cannot be a default for all of a server's requests.")
    return Options.of(**options)


def _listening(access: Access) -> socket.socket:
    """Connections inherit the socket's options. Only Linux can drop one whose client has stopped reading."""
    family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
    with failures_named(SettingError, f"The server cannot listen on {access.host}, port {access.port}"):
        listener = socket.create_server((access.host, access.port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * STALL_SECONDS))
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
