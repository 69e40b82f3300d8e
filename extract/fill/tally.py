"""Which tasks are done, wherever their workers run, as the ledger shows it."""

from collections import deque
from itertools import islice

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.keys import COMMON_FILES

from .board import COMMON_TASK, shard_of
from .filler import BUFFERS


class Tally:
    def __init__(self, cache: FeatureCache, pending: list[int], workers: int) -> None:
        self.cache = cache
        self.awaited = deque([COMMON_TASK, *pending])
        self.total_tokens = sum(shard.tokens for shard in cache.staying_shards)
        self.done_tokens = self.total_tokens - sum(cache.shards[place].tokens for place in pending)
        self._most_in_work = workers * (BUFFERS + 1) + 1  # tasks that are claimed and not yet recorded
        self._added = 0

    def add(self, place: int) -> int:
        """A new task, to fill a rolling shard."""
        self._added += 1
        task = self._added * len(self.cache.shards) + place
        self.awaited.append(task)
        self.total_tokens += self.cache.shards[place].tokens
        return task

    def in_work(self) -> list[int]:
        """Tasks are claimed in order, so only the first few that are awaited can have been."""
        return list(islice(self.awaited, self._most_in_work))

    def update(self) -> None:
        place = 0
        while place < min(len(self.awaited), self._most_in_work + 1):
            task = self.awaited[place]
            if not self._is_done(task):
                place += 1
                continue
            del self.awaited[place]
            if task != COMMON_TASK:
                self.done_tokens += shard_of(task, self.cache.shards).tokens

    def _is_done(self, task: int) -> bool:
        if task == COMMON_TASK:
            return all(self.cache.ledger.is_done(key) for key in COMMON_FILES)
        return self.cache.ledger.is_done_now(shard_of(task, self.cache.shards).key)
