"""What a shard's record notes, and its list of samples that were set aside. Both follow from its entries."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from dflash_pipeline.common.storage.store import read_whole

from .damage import FOREIGN, DamagedCache, damage_error
from .entry_fields import first_choices, tokens_of
from .keys import SET_ASIDE, set_aside_key
from .ledger import ShardNotes
from .reader import FeatureCache
from .shard import Shard


def notes_of(shard: Shard, entries_by_sample: Iterable[np.ndarray], calibration: str) -> ShardNotes:
    supervised = 0
    agreed = 0
    set_aside = []
    for sample, entries in zip(shard.samples, entries_by_sample, strict=True):
        tokens = tokens_of(entries)
        is_first_choice = first_choices(entries)[:-1] == tokens.ids[1:]
        supervised += int(tokens.mask.sum())
        agreed += int((is_first_choice & tokens.mask[1:]).sum())
        if not tokens.mask.any():  # every planned sample has a supervised token
            set_aside.append(sample)
    return ShardNotes(supervised, agreed, calibration, set_aside)


def stored_entries(cache: FeatureCache, shard: Shard) -> Iterator[np.ndarray]:
    """Of each sample in the shard's file, whether or not that has a record. They must have the planned tokens."""
    planned = np.split(cache.stored_tokens(shard.samples).ids, np.cumsum(cache.index.lengths_of(shard.samples)))
    for sample, ids in zip(shard.samples, planned):
        entries = np.empty((len(ids), shard.entry_bytes), np.uint8)
        shard.read(cache.store, int(cache.index.offsets[sample]), entries)
        if not np.array_equal(tokens_of(entries).ids, ids):
            raise damage_error(cache.url, {shard.key: FOREIGN})
        yield entries


def set_aside_list(cache: FeatureCache, samples: list[int]) -> bytes:
    lines = []
    for sample in samples:
        origin = cache.origin(sample)
        lines.append(json.dumps({"sample": sample, "file": origin.source, "line": origin.line}) + "\n")
    return "".join(lines).encode()


def write_set_aside_list(cache: FeatureCache, shard: Shard, notes: ShardNotes) -> None:
    """Before the shard's record. The lists spare a reader from looking into every record."""
    if notes.set_aside:
        cache.store.write(set_aside_key(shard.key), [set_aside_list(cache, notes.set_aside)])
    elif cache.store.exists(set_aside_key(shard.key)):  # from an earlier attempt
        cache.store.delete(set_aside_key(shard.key))


class SetAside:
    """The samples that are set aside in the shards that a cache has filled. It reads each record once."""

    def __init__(self, cache: FeatureCache) -> None:
        self.cache = cache
        self._by_shard: dict[str, list[int]] = {}

    def samples(self) -> list[int]:
        lists = self.cache.store.sizes(SET_ASIDE)
        for place, shard in enumerate(self.cache.shards if lists else []):
            if set_aside_key(shard.key) not in lists or shard.key in self._by_shard:
                continue
            rolling = self.cache.manifest.rolling
            if rolling and place >= rolling.staying:
                self._take_list(shard)
            elif self.cache.ledger.is_done(shard.key):
                with suppress(DamagedCache):  # which is for the check to report
                    self._by_shard[shard.key] = self.cache.ledger.shard_notes(shard.key).set_aside
        return sorted(sample for samples in self._by_shard.values() for sample in samples)

    def _take_list(self, shard: Shard) -> None:
        """It outlasts an eviction, which the record does not."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            lines = read_whole(self.cache.store, set_aside_key(shard.key)).splitlines()
            self._by_shard[shard.key] = [int(json.loads(line)["sample"]) for line in lines]
