"""The shards that are still to be filled. Each worker takes the next one, so a slow card holds nobody up."""

from collections.abc import Iterator

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.shard import Shard
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.workers.ranks import launched, meeting_point


class ShardQueue:
    def __init__(self, cache: FeatureCache, pending: list[int]) -> None:
        """Every rank makes one, with the same places of shards."""
        self.cache = cache
        self.shards = [cache.shards[place] for place in pending]
        self.meeting = meeting_point("shards") if launched() else None
        self.taken = 0  # by all workers, as far as this one knows

    def __iter__(self) -> Iterator[Shard]:
        while self._count(1) <= len(self.shards):
            yield self.shards[self.taken - 1]

    def require_leader(self) -> None:
        self._count(0)

    def _count(self, newly_taken: int) -> int:
        if self.meeting is None:
            self.taken += newly_taken
            return self.taken
        try:
            self.taken = self.meeting.add("taken", newly_taken)
        except RuntimeError:  # the first machine is gone, which is fine if the others left nothing to do
            if self.cache.unfinished():
                raise UserError("Lost the connection to the first machine. Run the same command to resume.") from None
            self.taken = len(self.shards) + 1
        return self.taken
