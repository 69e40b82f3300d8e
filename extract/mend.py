"""Putting a damaged cache right, with no more work than the damage calls for."""

from contextlib import suppress

from dflash_pipeline.common.cache import FeatureCache, keys
from dflash_pipeline.common.cache.check import filled_faults, plan_faults
from dflash_pipeline.common.cache.damage import DamagedCache
from dflash_pipeline.common.cache.ledger import Record
from dflash_pipeline.common.cache.manifest import Manifest, read_manifest
from dflash_pipeline.common.cache.writer import write_manifest, write_recorded
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.store import Store

from .plan.planner import planned_again
from .plan.request import Request


def recover_manifest(store: Store) -> Manifest | None:
    """The manifest from whichever of its two copies is intact, after mending the other. None for a new cache."""
    intact = []
    for key in (keys.ROOT, keys.ROOT_COPY):
        with suppress(DamagedCache):
            if manifest := read_manifest(store, key):
                intact.append(manifest)
    if not intact and store.sizes(keys.RECORDS):
        raise UserError(f"Both copies of the manifest of {store.url} are lost. Restore one, or choose a new --cache.")
    if not intact:
        return None
    if len(intact) == 1:
        write_manifest(store, intact[0])
    return intact[0]


def mend(cache: FeatureCache, request: Request, deep: bool) -> None:
    """Rebuilds the plan's damaged files, and leaves the other damaged ones for the workers to fill again."""
    if faults := plan_faults(cache, deep):
        _rebuild_planned_files(cache, request, list(faults))
    for key, fault in filled_faults(cache, deep).items():
        say(f"Rebuilding {key}: {fault}.")
        cache.ledger.withdraw(key)


def _rebuild_planned_files(cache: FeatureCache, request: Request, damaged: list[str]) -> None:
    say(f"Planning again, to rebuild {', '.join(damaged)}.")
    for file in planned_again(cache.store, request, cache.manifest.codec):
        if file.key in damaged and Record.of([file.data]) == cache.ledger.record(file.key):
            cache.store.write(file.key, [file.data])
            damaged.remove(file.key)
    if damaged:
        raise UserError(
            f"{', '.join(damaged)} in {cache.url} cannot be rebuilt exactly. Use the paths and library versions "
            "that made the cache, or restore it from a copy."
        )


def supply_calibration(cache: FeatureCache, lender: FeatureCache | None) -> None:
    """Writes a lacking calibration from its other copy, or from the cache that lends it."""
    copies = (keys.CALIBRATION_COPY, keys.CALIBRATION)
    present = [key for key in copies if cache.ledger.is_done(key)]
    lacking = [key for key in copies if key not in present]
    if not lacking:
        return
    if present:
        data = cache.read(present[0])
    elif lender is not None and cache.manifest.borrows_calibration:
        data = lender.read(keys.CALIBRATION)
    else:
        return  # the first worker calibrates
    for key in lacking:
        write_recorded(cache.ledger, key, [data])
