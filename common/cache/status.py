"""A cache's status. It reads the manifest, the index and one listing, and needs no torch."""

from dflash_pipeline.common.status import Status, status_of
from dflash_pipeline.common.storage.store import Store

from . import keys
from .damage import damage_error
from .manifest import open_ledger, read_index, read_manifest


def cache_status(store: Store) -> Status:
    """It believes the records. `inspect` is what looks at the files. Progress counts the shards that stay."""
    done = 0
    total = None
    size = 0
    evicted = 0
    complete = False
    if manifest := read_manifest(store):
        ledger = open_ledger(store, manifest)
        all_shards = manifest.shards(read_index(ledger, manifest))
        shards = {shard.key: shard for shard in manifest.staying(all_shards)}
        unfinished = set(ledger.unfinished([*keys.COMMON_FILES, *shards]))
        filled = [shard for key, shard in shards.items() if key not in unfinished]
        other_files = [*manifest.files, *(key for key in keys.COMMON_FILES if key not in unfinished)]
        done = sum(shard.tokens for shard in filled)
        total = sum(shard.tokens for shard in shards.values())
        size = sum(shard.size for shard in filled) + sum(ledger.record(key).size for key in other_files)
        complete = not unfinished
        if manifest.rolling:
            rolling = {shard.key: shard for shard in all_shards[manifest.rolling.staying :]}
            present = ledger.listed(rolling)
            size += sum(rolling[key].size for key in present)
            evicted = len(rolling) - len(present)
            complete = complete and not store.exists(keys.BULLETIN)  # which only a command that ends well deletes
    elif store.exists(keys.ROOT_COPY) and not store.exists(keys.ROOT):  # planning may have ended just now
        raise damage_error(store.url, {keys.ROOT: "missing"})
    return status_of(
        store,
        kind="cache",
        bulletin_key=keys.BULLETIN,
        lock_key=keys.LOCK,
        done=done,
        total=total,
        unit="tokens",
        complete=complete,
        bytes=size,
        shards_evicted=evicted,
    )
