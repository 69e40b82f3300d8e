"""Taking shards out of a rolling cache. The caller holds the lock."""

from collections.abc import Iterable

from dflash_pipeline.common.cache import FeatureCache, keys
from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.errors import UserError


def evict(cache: FeatureCache, shard_keys: Iterable[str]) -> None:
    """The record goes first, so that a reader who misses the file can tell that from damage."""
    for key in shard_keys:
        cache.ledger.withdraw(key)
        cache.store.discard(key)


def discard_unrecorded(cache: FeatureCache) -> None:
    """Under a cap there is no room for a file to wait beside its successor."""
    present = cache.store.sizes(keys.VALIDATION) | cache.store.sizes(keys.TRAINING)
    filled = [*keys.COMMON_FILES, *(shard.key for shard in cache.shards if shard.key in present)]
    listed = set(cache.ledger.listed(filled))
    for key in filled:
        if key not in listed and not cache.ledger.is_done_now(key):  # the listing may be out of date
            cache.store.discard(key)


def require_within_cap(cache: FeatureCache) -> None:
    """Before the first shard. Planning could only reckon with the sizes of the other files, which exist by now."""
    cap = cache.manifest.cap
    if cap is None:
        return
    others = sum(cache.ledger.record(key).size for key in (*cache.manifest.files, *keys.COMMON_FILES))
    peak = others + sum(shard.size for shard in cache.staying_shards) + cache.windows_bytes
    if peak > cap:
        raise UserError(
            f"The cache would take {human_size(peak)}, which is more than --rolling allows, because the target's "
            "embedding and head are larger than its config says. Correct `tie_word_embeddings` or `vocab_size` there."
        )
