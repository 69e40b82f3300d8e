"""The caches of a run: opening them, and checking that one drafter can train on them all."""

import time
from collections.abc import Sequence

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.check import filled_faults, plan_faults
from dflash_pipeline.common.cache.damage import damage_error
from dflash_pipeline.common.cache.keys import COMMON_FILES
from dflash_pipeline.common.cache.manifest import read_manifest
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.storage.store import open_store

from .extractor import ExtractorWatch

POLL_SECONDS = 1


def open_caches(urls: Sequence[Location], follow: bool, staying_only: bool) -> list[FeatureCache]:
    caches = [_open(url, follow, staying_only) for url in urls]
    for cache in caches[1:]:
        if difference := _difference(cache, caches[0]):
            raise UserError(
                f"{cache.url} and {caches[0].url} differ in their {difference}, so one drafter cannot train on both. "
                "Extract further caches from the same target with --like."
            )
    if len({cache.url for cache in caches}) < len(caches):
        raise UserError("--cache names the same cache twice.")
    rolling = [cache.url for cache in caches if cache.manifest.rolling]
    if len(rolling) > 1 and not staying_only:  # two such runs could wait for each other for ever
        raise UserError(
            f"{' and '.join(rolling)} roll, and a run can follow only one such cache. Extract their data into one, or "
            "add --staying-only."
        )
    return caches


def are_calibrated(urls: Sequence[Location]) -> bool:
    return all(map(_is_calibrated, urls))


def wait_until_calibrated(urls: Sequence[Location], patience: float) -> None:
    """`patience` is for an extraction that has died, in seconds."""
    for url in urls:
        if _is_calibrated(url):
            continue
        say(f"Waiting for `dflash extract` to plan and calibrate {url}.")
        watch = ExtractorWatch(open_store(url), patience)
        while not _is_calibrated(url):
            watch.look()
            time.sleep(POLL_SECONDS)


def fingerprint(cache: FeatureCache) -> str:
    """How run.json names a cache. Runs of format 1 know theirs by nothing else."""
    manifest = cache.manifest
    return json_checksum([manifest.fingerprints, manifest.settings, manifest.codec, manifest.layers])


def _open(url: Location, follow: bool, staying_only: bool) -> FeatureCache:
    cache = FeatureCache.open(url)
    if cache.manifest.rolling:
        _require_a_way_to_train(cache, follow, staying_only)
    if not follow and (unfinished := cache.unfinished()):
        shards_left = len(set(unfinished) - set(COMMON_FILES))
        raise UserError(
            f"The cache {url} is unfinished: {shards_left:,} of its {len(cache.staying_shards):,} shards are not "
            "filled. Run its `dflash extract` again, or add --follow to train while that runs."
        )
    if faults := plan_faults(cache, deep=False) | filled_faults(cache, deep=False):
        raise damage_error(cache.url, faults)
    return cache


def _require_a_way_to_train(cache: FeatureCache, follow: bool, staying_only: bool) -> None:
    staying = len(cache.staying_training_samples)
    if staying_only and not staying:
        raise UserError(f"No training sample stays in the rolling cache {cache.url}. Leave --staying-only out.")
    if not follow and not staying_only:
        raise UserError(
            f"The cache {cache.url} rolls: only {staying:,} of its {len(cache.training_samples):,} training samples "
            "stay, and the others are evicted in turn. Add --follow and run its `dflash extract` meanwhile, or add "
            "--staying-only."
        )


def _is_calibrated(url: Location) -> bool:
    store = open_store(url)
    manifest = read_manifest(store)
    if manifest is None:
        return False
    ledger = FeatureCache(store, manifest).ledger
    return all(ledger.is_done(key) for key in COMMON_FILES)


def _difference(one: FeatureCache, other: FeatureCache) -> str | None:
    if one.manifest.fingerprints["target"] != other.manifest.fingerprints["target"]:
        return "target"
    if one.manifest.layers != other.manifest.layers:
        return "taps"
    return None
