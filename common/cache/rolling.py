"""A rolling cache: which shards stay for good, and in what order the others pass through in windows.

A turn is one window in one epoch. Turns are counted from 0 through all epochs, and every run takes them in that order.
"""

import math
from dataclasses import dataclass

from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import json_checksum

SLOTS = 3  # windows at once: one is trained on, one is filled, and one evens out their pace


class Evicted(UserError):
    """A shard of a rolling cache is not there just now. That is no damage."""


@dataclass(frozen=True)
class Rolling:
    cap: int  # in bytes
    shards: int  # of both arrays
    staying: int  # the first so many, which include the held-out ones
    window_shards: int
    seed: int

    @property
    def windows(self) -> int:
        return math.ceil((self.shards - self.staying) / self.window_shards)

    def places(self, window: int) -> range:
        """Of its shards, among the cache's."""
        first = self.staying + window * self.window_shards
        return range(first, min(first + self.window_shards, self.shards))

    def order(self, epoch: int) -> list[int]:
        """Of the windows. It comes from a checksum, so that machines with different versions of numpy agree."""
        if epoch == 0:
            return list(range(self.windows))
        return sorted(range(self.windows), key=lambda window: json_checksum([self.seed, epoch, window]))

    def evicted_error(self, url: str, key: str) -> Evicted:
        return Evicted(
            f"{key} of the cache {url} is evicted. The cache rolls within {human_size(self.cap)}, so that shard is "
            "there only while `dflash extract` supplies it to `dflash train --follow`."
        )
