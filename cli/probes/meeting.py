"""Hearing from the other ranks within a time limit, even if some never start or the first machine freezes."""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from dflash_pipeline.common.workers.ranks import Worker, meeting_point

T = TypeVar("T")
POLL_SECONDS = 0.05


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError if the call has not returned by then, and leaves it behind in its thread."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)


def exchange(worker: Worker, purpose: str, value: T, seconds: float) -> dict[int, T]:
    """The values of the ranks that were heard from in time, this one's included."""
    values = {worker.rank: value}
    gave_up = threading.Event()

    def meet() -> None:
        store = meeting_point(purpose)
        store.set(f"value/{worker.rank}", pickle.dumps(value))
        while len(values) < worker.world and not gave_up.wait(POLL_SECONDS):
            for rank in range(worker.world):
                if rank not in values and store.check([f"value/{rank}"]):
                    values[rank] = pickle.loads(store.get(f"value/{rank}"))
        store.set(f"finished/{worker.rank}", "")
        if worker.leads:  # it may be the host of the meeting point, so it leaves last
            finished = [f"finished/{rank}" for rank in range(worker.world)]
            while not store.check(finished) and not gave_up.wait(POLL_SECONDS):
                pass

    with suppress(TimeoutError, RuntimeError):  # the ranks that are missing show it
        within(seconds, meet)
    gave_up.set()
    return dict(sorted(values.copy().items()))
