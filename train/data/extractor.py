"""Keeping an eye on the `dflash extract` that a run with --follow is waiting for."""

import time

from dflash_pipeline.common.cache.status import cache_status
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.status import Status
from dflash_pipeline.common.storage.store import Store

LOOK_SECONDS = 5
WAITING_FOR_EXTRACTION = "waiting for extraction"  # a rank's activity, at which `dflash run` starts an extractor


class ExtractorWatch:
    """For one wait. An extraction that has died has `patience` seconds in which to be started again."""

    def __init__(self, store: Store, patience: float) -> None:
        self.store = store
        self.patience = patience
        self._state = "running"
        self._done: int | None = None
        self._last_look = time.monotonic()
        self._last_sign_of_life = self._last_look

    def look(self) -> None:
        """Call it as often as you like."""
        now = time.monotonic()
        if now - self._last_look < LOOK_SECONDS:
            return
        self._last_look = now
        status = cache_status(self.store)
        has_begun = status.total is not None or status.error is not None
        state = status.state if has_begun else "running"
        if state == "done" and status.shards_evicted:
            state = "stopped"
        # Shards that keep coming count too, since a cache that is being copied here has no lock.
        if state != "stopped" or self._state != "stopped" or status.done != self._done:
            self._last_sign_of_life = now
        if state != self._state:
            self._announce(state, status)
        self._state = state
        self._done = status.done
        if now - self._last_sign_of_life > self.patience:
            raise UserError(f"{_has_died(status)}\nRun its `dflash extract` again, and then this command.")

    def _announce(self, state: str, status: Status) -> None:
        if state == "stopped":
            say(f"{_has_died(status)}\nTraining waits {self.patience:,.0f} s for it to be started again.")
        elif state == "stalled":
            say(f"The extraction of {status.path} has stalled. `dflash status` shows its workers.")
        else:
            say(f"The extraction of {status.path} is going on again.")


def _has_died(status: Status) -> str:
    if status.state == "done":
        return f"The cache {status.path} rolls, and no extractor is running to supply its evicted shards."
    cause = f" Its last error: {status.error}" if status.error else ""
    return f"The extraction of {status.path} has died: the cache is unfinished, and no extractor is running.{cause}"
