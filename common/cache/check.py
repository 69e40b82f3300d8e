"""Finding damage: a cache's files against their records. Sizes are always checked, and `deep` reads every byte."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.storage.checksums import checksum

from .damage import DamagedCache, Faults, wrong_size
from .keys import COMMON_FILES
from .reader import FeatureCache

READERS = 8


def plan_faults(cache: FeatureCache, deep: bool) -> Faults:
    """Among the files that planning wrote."""
    return _faults(cache, list(cache.manifest.files), {}, deep)


def filled_faults(cache: FeatureCache, deep: bool) -> Faults:
    """Among the files that the workers have finished."""
    shard_sizes = {shard.key: shard.size for shard in cache.shards}
    unfinished = set(cache.unfinished())
    finished = [key for key in (*COMMON_FILES, *shard_sizes) if key not in unfinished]
    return _faults(cache, finished, shard_sizes, deep)


def _faults(cache: FeatureCache, keys: Sequence[str], known_sizes: dict[str, int], deep: bool) -> Faults:
    """`known_sizes` spares reading those files' records, of which there may be tens of thousands."""
    found_sizes: dict[str, int] = {}
    for folder in {_folder_to_list(key) for key in keys}:
        found_sizes |= cache.store.sizes(folder)

    def fault_of(key: str) -> str | None:
        if key not in found_sizes:
            return "missing"
        try:
            expected_size = known_sizes.get(key) or cache.ledger.record(key).size
            if found_sizes[key] != expected_size:
                return wrong_size(found_sizes[key], expected_size)
            if deep and checksum(cache.store.stream(key)) != cache.ledger.record(key).xxh3:
                return "wrong checksum"
        except (DamagedCache, OSError):
            return "it or its record is unreadable"
        return None

    if not deep:
        return {key: fault for key in keys if (fault := fault_of(key))}
    faults = {}
    with ThreadPoolExecutor(READERS) as pool, show_progress("Verifying", len(keys), "files") as progress:
        for done, (key, fault) in enumerate(zip(keys, pool.map(fault_of, keys)), 1):
            if fault:
                faults[key] = fault
            progress.update(done)
    return faults


def _folder_to_list(key: str) -> str:
    """One listing covers a whole array. Below meta/ the folder is the nearest, to keep clear of the many records."""
    if key.startswith("meta/"):
        return key.rpartition("/")[0]
    return key.partition("/")[0]
