"""Which samples share a pack, and the order of the packs. Both depend only on the caches, the seed and the epoch."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dflash_pipeline.common.cache.reader import FeatureCache

WINDOW = 4096  # samples packed together: enough for about 1% padding, and few enough for --follow to start early


@dataclass(frozen=True)
class PackPlan:
    cache: int  # a pack comes from one cache, so that one codec decodes it
    samples: np.ndarray
    seed: tuple[int, ...]  # for its anchors


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The pack of each sample. The longest go first, each into the pack where it leaves the least room."""
    order, packs, count = np.argsort(-lengths, kind="stable"), [], 0
    rooms: list[tuple[int, int]] = []  # (room left, pack), sorted
    for length in lengths[order].tolist():
        if (at := bisect_left(rooms, (length, 0))) < len(rooms):
            room, pack = rooms.pop(at)
        else:
            room, pack, count = capacity, count, count + 1
        insort(rooms, (room - length, pack))
        packs.append(pack)
    return np.array(packs, np.int64)[np.argsort(order)]


class Packing:
    """The packs of the caches' training samples, or of their held-out ones."""

    def __init__(self, caches: Sequence[FeatureCache], capacity: int, seed: int, held_out: bool = False) -> None:
        self.seed = seed
        members, sizes, windows = [np.empty(0, np.int64)], [np.zeros(1, np.int64)], []
        for number, cache in enumerate(caches):
            split = cache.manifest.validation_samples
            samples = range(split) if held_out else range(split, len(cache))
            for window in (samples[first : first + WINDOW] for first in range(0, len(samples), WINDOW)):
                packs = best_fit(cache.index.lengths_of(window), capacity)
                members.append(window.start + np.argsort(packs, kind="stable"))
                sizes.append(np.bincount(packs))
                windows += [(number, window.start)] * len(sizes[-1])
        self.members, self.bounds = np.concatenate(members), np.cumsum(np.concatenate(sizes))
        self.caches, self.windows = np.array(windows, np.int64).reshape(-1, 2).T
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self.caches)

    def plan(self, position: int) -> PackPlan:
        """The pack at a position in the endless series of epochs."""
        epoch, place = divmod(position, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._shuffle(epoch)
        pack = int(self._order[place])
        samples = self.members[self.bounds[pack] : self.bounds[pack + 1]]
        return PackPlan(int(self.caches[pack]), samples, (self.seed, epoch, pack))

    def _shuffle(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self))
        if epoch:
            return order
        # The first epoch takes each cache's windows as they are filled, and interleaves the caches evenly.
        order = order[np.lexsort((self.windows[order], self.caches[order]))]
        shares = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in np.bincount(self.caches)])
        return order[np.argsort(shares, kind="stable")]
