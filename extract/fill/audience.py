"""What the extraction of a rolling cache knows of the runs that follow it."""

from dataclasses import dataclass

from dflash_pipeline.common.cache.followers import PERIOD_SECONDS, Follower, Need, read_needs
from dflash_pipeline.common.console import say
from dflash_pipeline.common.storage.store import Store

SHORTEST_PATIENCE_SECONDS = 3 * PERIOD_SECONDS


@dataclass
class _Heard:
    need: Need
    is_live: bool  # a file that was there before this command may be a dead run's, until it changes
    silent_seconds: float = 0


class Audience:
    """Its seconds are counted from looks and not from the clock, so a suspended job does not age."""

    def __init__(self, store: Store, patience: float) -> None:
        self.store = store
        self.patience = max(patience, SHORTEST_PATIENCE_SECONDS)
        self._heard: dict[Follower, _Heard] = {}
        self._has_finished: dict[str, bool] = {}  # by each run that has been heard from
        self._is_first_look = True

    @property
    def all_have_finished(self) -> bool:
        return bool(self._has_finished) and all(self._has_finished.values())

    def needs(self) -> list[Need]:
        """Of the followers that live."""
        return [heard.need for heard in self._heard.values() if heard.is_live]

    def look(self, seconds: float) -> None:
        """`seconds` after the look before."""
        found = read_needs(self.store)
        self._heard = {follower: self._hear(follower, need, seconds) for follower, need in found.items()}
        self._is_first_look = False
        for follower, heard in list(self._heard.items()):
            leader = found.get(Follower(follower.run, 0))
            is_superseded = leader is not None and follower.rank >= leader.ranks  # resumed on fewer devices
            is_dead = heard.silent_seconds > self.patience
            if is_dead and heard.is_live and follower.rank == 0:
                say(f"A run has been silent for {self.patience:,.0f} s. The window moves on without it.")
            if heard.need.finished or is_superseded or is_dead:
                self.store.delete(follower.key)
                del self._heard[follower]

    def _hear(self, follower: Follower, need: Need, seconds: float) -> _Heard:
        before = self._heard.get(follower)
        if before and before.need == need:
            return _Heard(need, before.is_live, before.silent_seconds + seconds)
        if self._is_first_look:
            return _Heard(need, is_live=False)
        if follower.rank == 0 and not need.is_trial:
            self._has_finished[follower.run] = need.finished
        return _Heard(need, is_live=True)
