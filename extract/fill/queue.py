"""The tasks that are still to be done. Each worker claims the next one, so a slow or lost card holds nobody up."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.shard import Shard
from dflash_pipeline.common.errors import UserError

from .board import COMMON_TASK, Board, Notice, shard_of


class ShardQueue:
    def __init__(self, cache: FeatureCache, pending: list[int], board: Board, rank: int) -> None:
        """Every rank makes one, with the same places of shards."""
        self.cache = cache
        self.board = board
        self.rank = rank
        self._untried = deque(pending)
        self._claimed: set[int] = set()
        self._board_is_gone = False

    def __iter__(self) -> Iterator[Shard]:
        """Ends when there is nothing to claim just now. A dismissed worker or a rolling cache may give more."""
        while (task := self._claim_shard()) is not None:
            shard = shard_of(task, self.cache.shards)
            if not self.cache.ledger.is_done_now(shard.key):  # the listing that it came from may have been out of date
                yield shard

    def claim_common_files(self) -> bool:
        holder = dict(self._notice().orphans).get(COMMON_TASK)
        return self._claim(COMMON_TASK, holder)

    def all_done(self) -> bool:
        return self._notice().all_done

    def _claim_shard(self) -> int | None:
        notice = self._notice()
        for task, holder in notice.orphans:  # first, since training may be waiting for them
            if task != COMMON_TASK and self._claim(task, holder):
                return task
        while self._untried:
            place = self._untried.popleft()
            if self._claim(place, None):
                return place
        return next((task for task in notice.added if self._claim(task, None)), None)

    def _claim(self, task: int, holder: int | None) -> bool:
        if task in self._claimed or self._board_is_gone:
            return False
        with self._reaching_the_board():
            if self.board.claim(task, self.rank, holder):
                self._claimed.add(task)
        return task in self._claimed

    def _notice(self) -> Notice:
        if not self._board_is_gone:
            with self._reaching_the_board():
                return self.board.notice()
        return Notice(all_done=True)

    @contextmanager
    def _reaching_the_board(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:  # the first machine is gone, which is fine if the others left nothing to do
            if self.cache.manifest.rolling or self.cache.unfinished():
                raise UserError("Lost the connection to the first machine. Run the same command to resume.") from None
            self._board_is_gone = True
