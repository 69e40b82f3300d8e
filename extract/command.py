"""`dflash extract`: plan the cache or check the one that is there, then have one worker for each device fill it."""

from contextlib import ExitStack

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.summary import CacheSummary, inspect
from dflash_pipeline.common.console import say
from dflash_pipeline.common.storage.store import open_store
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import from_leader, is_leader, launched, world_size

from .fill.progress import showing_progress
from .fill.worker import FillOptions, fill
from .plan.forecast import forecast
from .prepare import exclusive, prepare
from .resolve import resolve
from .settings import ExtractSettings


def extract(settings: ExtractSettings) -> CacheSummary:
    """Fills the cache, or whatever it still lacks."""
    store = open_store(settings.cache)
    if settings.dry_run:
        return forecast(store, resolve(settings), settings.preview)
    groups = device_groups(settings.devices, settings.gpus_per_target)
    with ExitStack() as held:

        def claim_and_prepare() -> list[int] | None:
            request = resolve(settings)
            held.enter_context(exclusive(store))
            return prepare(store, request, settings.verify)

        pending = from_leader(claim_and_prepare)
        if pending is None:
            say("The cache is complete already.")
        else:
            options = FillOptions(str(settings.target), settings.compile, settings.batch_tokens, settings.seed)
            _fill(FeatureCache.open(settings.cache), pending, groups, options)
    return inspect(settings.cache)


def _fill(cache: FeatureCache, pending: list[int], groups: list[list[str]], options: FillOptions) -> None:
    if not launched():  # no worker is started that would have nothing to do
        groups = groups[: max(len(pending), 1)]
    with ExitStack() as stack:
        if is_leader():
            stack.enter_context(showing_progress(cache, pending, world_size(groups)))
        run_workers(fill, groups, cache, pending, options)
