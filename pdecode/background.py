"""Runs start-up work beside the caller's own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_NAME = "pdecode's start-up"


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Calls the function in a thread of its own. The process waits for it at its end, since XLA cannot be cut off."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_NAME, daemon=False).start()
    return future


def is_background() -> bool:
    return threading.current_thread().name == _NAME
