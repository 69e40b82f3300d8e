"""Extraction makes sure of room for its cache. This looks whether the run's checkpoints fit beside it."""

from contextlib import suppress
from pathlib import Path

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.status import cache_status
from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files
from dflash_pipeline.extract.cost.outline import coefficients
from dflash_pipeline.train.cost.command import outline_run
from dflash_pipeline.train.run.status import run_status

from .checks import place
from .settings import JobSettings


def _lacking_bytes(job: JobSettings) -> int:
    """Once the cache is planned. The run's size is an upper bound, so a lack is no reason to refuse."""
    out = Path(place(job.train.out))
    caches = [FeatureCache.open(url) for url in job.train.cache]
    needed = outline_run(job.train, caches, coefficients(caches[0].manifest)).folder_bytes
    with suppress(UserError):  # there is no run yet
        needed -= run_status(out).bytes
    cache = FeatureCache.open(job.extract.cache)
    if disk_of(place(cache.url)) == disk_of(str(out)):
        rolling = cache.manifest.rolling
        size = rolling.cap if rolling else sum(shard.size for shard in cache.shards)
        needed += max(size - cache_status(cache.store).bytes, 0)
    return max(needed - files.free_bytes(out), 0)


def shortage(job: JobSettings) -> str | None:
    with suppress(UserError):  # which training reports itself
        if lacking := _lacking_bytes(job):
            return (
                f"The disk of {job.train.out} may fill up: the cache and the checkpoints can take "
                f"{human_size(lacking)} more than is free. Make room, or ask `dflash run --dry-run` what would fit."
            )
    return None


def disk_of(path: str) -> int | str:
    """The same for all places on one file system."""
    return path if "://" in path else files.nearest_existing(Path(path)).stat().st_dev
