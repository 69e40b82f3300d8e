"""Finding damage: a cache's files against their records. Sizes are always checked, and `deep` reads every byte.

Damage leads to files being replaced, so it must be certain. An error of the store is raised, and is never a fault. A
fault counts only if a second look, which does without the listing, finds it too.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.storage.checksums import checksum
from dflash_pipeline.common.storage.store import Store, read_whole

from .codecs import EXACT
from .damage import FOREIGN, DamagedCache, Faults, wrong_size
from .keys import CALIBRATION, CALIBRATION_COPY, CALIBRATIONS, COMMON_FILES, ROOT, ROOT_COPY, TRAINING, set_aside_key
from .ledger import Unfilled
from .manifest import read_manifest
from .reader import FeatureCache
from .shard import Shard
from .shard_notes import notes_of, set_aside_list, stored_entries

READERS = 8
Inspection = Callable[[str], Faults]  # takes the key of a file that has the right size


def plan_faults(cache: FeatureCache, deep: bool) -> Faults:
    """Among the files that planning wrote."""
    inspection = partial(_checksum_faults, cache) if deep else None
    faults = _faults(cache, list(cache.manifest.files), {}, inspection)
    return faults | _manifest_copy_faults(cache) if deep else faults


def filled_faults(cache: FeatureCache, deep: bool) -> Faults:
    """Among the files that the workers have finished."""
    unfinished = {*cache.unfinished(), *cache.evicted()}
    common = [key for key in COMMON_FILES if key not in unfinished]
    shards = {shard.key: shard for shard in cache.shards if shard.key not in unfinished}
    faults = _faults(cache, common, {}, partial(_checksum_faults, cache) if deep else None)
    calibrations = {key: cache.ledger.record(key).xxh3 for key in common if key not in faults and key in CALIBRATIONS}

    def shard_faults(key: str) -> Faults:
        return _checksum_faults(cache, key) or _belonging_faults(cache, shards[key], set(calibrations.values()))

    sizes = {key: shard.size for key, shard in shards.items()}
    faults |= _faults(cache, list(shards), sizes, shard_faults if deep else None)
    if len(set(calibrations.values())) > 1:
        faults[_odd_calibration(cache, calibrations, [shards[key] for key in shards if key not in faults])] = FOREIGN
    return faults


def _faults(cache: FeatureCache, keys: Sequence[str], sizes: dict[str, int], inspection: Inspection | None) -> Faults:
    """Knowing the files' `sizes` spares reading their records, of which there may be tens of thousands."""
    rolling = {shard.key for shard in cache.rolling_shards} if sizes else set()  # these may go while they are checked
    listed: dict[str, int] = {}
    for folder in sorted({_folder_to_list(key) for key in keys}):
        listed |= cache.store.sizes(folder)

    def look(key: str, found_size: int | None) -> Faults:
        if found_size is None:
            return {key: "missing"}
        try:
            expected_size = sizes.get(key) or cache.ledger.record(key).size
            if found_size != expected_size:
                return {key: wrong_size(found_size, expected_size)}
            return inspection(key) if inspection else {}
        except FileNotFoundError:
            return {key: "missing"}
        except DamagedCache as damage:
            return damage.faults
        except Unfilled:
            if key not in rolling:
                raise
            return {}

    def look_twice(key: str) -> Faults:
        if not look(key, listed.get(key)) or is_evicted(key):
            return {}
        faults = look(key, _size_of(cache.store, key))
        return {} if is_evicted(key) else faults

    def is_evicted(key: str) -> bool:
        return key in rolling and not cache.ledger.is_done_now(key)

    faults: Faults = {}
    if inspection is None or not keys:
        for key in keys:
            faults |= look_twice(key)
        return faults
    with ThreadPoolExecutor(READERS) as pool, show_progress("Verifying", len(keys), "files") as progress:
        for done, found in enumerate(pool.map(look_twice, keys), 1):
            faults |= found
            progress.update(done)
    return faults


def _folder_to_list(key: str) -> str:
    """One listing covers a whole array. Below meta/ the folder is the nearest, to keep clear of the many records."""
    if key.startswith("meta/"):
        return key.rpartition("/")[0]
    return key.partition("/")[0]


def _size_of(store: Store, key: str) -> int | None:
    try:
        (version,) = store.read_into(key, 0, [[np.empty(1, np.uint8)]])
    except FileNotFoundError:
        return None
    return version.size


def _checksum_faults(cache: FeatureCache, key: str) -> Faults:
    record = cache.ledger.record(key)
    if checksum(cache.store.stream(key)) != record.xxh3:
        return {key: "wrong checksum"}
    return {}


def _manifest_copy_faults(cache: FeatureCache) -> Faults:
    try:
        copy = read_manifest(cache.store, ROOT_COPY)
    except DamagedCache as damage:
        return damage.faults
    if copy is None:
        return {ROOT_COPY: "missing"}
    if copy != cache.manifest:
        return {ROOT_COPY: f"differs from {ROOT}"}
    return {}


def _belonging_faults(cache: FeatureCache, shard: Shard, calibrations: set[str]) -> Faults:
    """Of a shard that matches its record: whether the two are this cache's. `calibrations` are the intact ones."""
    notes = cache.ledger.shard_notes(shard.key)
    needs_calibration = cache.manifest.codec_of(shard.array) is not EXACT
    if needs_calibration and calibrations and notes.calibration not in calibrations:
        return {shard.key: FOREIGN}
    if not cache.manifest.is_stamped:  # a sealed record vouches for all of this
        is_true = notes_of(shard, stored_entries(cache, shard), notes.calibration) == notes
        if not is_true or cache.ledger.record(shard.key).size != shard.size:
            return {shard.key: "does not match its record"}
    list_key = set_aside_key(shard.key)
    found_list = b""
    with suppress(FileNotFoundError):
        found_list = read_whole(cache.store, list_key)
    if found_list != set_aside_list(cache, notes.set_aside):
        return {list_key: "does not match its shard's record"}
    return {}


def _odd_calibration(cache: FeatureCache, calibrations: dict[str, str], shards: list[Shard]) -> str:
    """Of two intact copies that differ, the key of the one that did not encode the shards."""
    first = next((shard for shard in shards if shard.array == TRAINING), None)
    if first and cache.ledger.shard_notes(first.key).calibration == calibrations[CALIBRATION_COPY]:
        return CALIBRATION
    return CALIBRATION_COPY
