"""Everything before the workers start: plan a new cache, or check an existing one and find what it still needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from dflash_pipeline.common.cache import FeatureCache, keys
from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.errors import UserError, refuse_changes
from dflash_pipeline.common.storage.files import PARTIAL
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.common.storage.store import Store

from .mend import mend, recover_manifest, supply_calibration
from .plan.planner import plan_new_cache
from .plan.request import Request


@contextmanager
def exclusive(store: Store) -> Iterator[None]:
    """Locks the place, after checking that it is empty or a cache."""
    is_a_cache = store.exists(keys.LOCK) or store.exists(keys.ROOT_COPY)
    if not is_a_cache and any(not key.startswith("lost+found") for key in store.sizes()):
        raise UserError(f"{store.url} holds other files and is not a cache. Choose a new or empty --cache.")
    with store.lock(keys.LOCK, f"Another `dflash extract` is running on {store.url}. Wait, or stop it."):
        yield


def prepare(store: Store, request: Request, verify: bool) -> list[int] | None:
    """Leaves the cache planned and free of damage.

    Returns the places of the shards to fill, or None if the cache is complete. If only a common file is lacking, the
    list is empty.
    """
    for key in store.sizes():
        if key.endswith(PARTIAL):
            store.delete(key)
    if manifest := recover_manifest(store):
        cache = FeatureCache(store, manifest)
        _refuse_changes(cache, request)
        mend(cache, request, deep=verify)
    else:
        cache = FeatureCache(store, plan_new_cache(store, request))
    supply_calibration(cache, request.like)

    unfinished = set(cache.unfinished())
    if not unfinished:
        return None
    pending = [place for place, shard in enumerate(cache.shards) if shard.key in unfinished]
    _require_room(cache, pending)
    return pending


def _refuse_changes(cache: FeatureCache, request: Request) -> None:
    manifest = cache.manifest
    codec = request.codec if isinstance(request.codec, str) else manifest.codec  # --max-size is among the settings

    before = request.definition.implied | manifest.settings | manifest.fingerprints
    before |= {"codec": manifest.codec, "layers": manifest.layers}
    before.setdefault("calibration", "its own")

    now = request.definition.values | request.fingerprints
    now |= {"codec": codec, "layers": request.layers}
    now |= request.borrowed_calibration(manifest.codec)
    refuse_changes(cache.url, before, now, "Restore them to resume, or choose a new --cache (see --like).")


def _require_room(cache: FeatureCache, pending: list[int]) -> None:
    shards = [cache.shards[place] for place in pending]
    if isinstance(cache.store, FolderStore):
        for shard in shards:  # a file without a record is of no use, and its room counts as free
            cache.store.delete(shard.key)
    needed = sum(shard.size for shard in shards)
    free = cache.store.free_bytes()
    if free is not None and needed > free:
        raise UserError(f"The rest of the cache needs {human_size(needed)}, but {human_size(free)} is free. Make room.")
