"""Ctrl-C and SIGTERM, as requests to stop that a command can answer in its own time."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dflash_pipeline.common.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self.requested = False

    def request(self) -> None:
        self.requested = True

    def raise_if_requested(self) -> None:
        if self.requested:
            raise Interrupted("Stopped by a signal.")


@contextmanager
def on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    """Calls `handler` at SIGTERM or Ctrl-C, instead of dying. Only the main thread can ask for that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {number: signal.signal(number, lambda *_: handler()) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)
