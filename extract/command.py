"""`dflash extract`: plan the cache, then have one worker per device fill it."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dflash_pipeline.common.cache.reader import FeatureCache
from dflash_pipeline.common.cache.summary import CacheSummary, agreement, describe_agreement, inspect
from dflash_pipeline.common.console import say, show_progress
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import from_leader, is_leader, launched, world_size
from dflash_pipeline.extract.fill.worker import fill
from dflash_pipeline.extract.plan.planner import Job

from .settings import ExtractSettings

POLL_SECONDS = 1.0
PATIENCE_SECONDS = 1200  # for the other machines to record another shard


def extract(settings: ExtractSettings) -> CacheSummary:
    """Fills the cache, or whatever it still lacks."""
    if settings.dry_run:
        return Job(settings).forecast()
    groups = device_groups(settings.devices, settings.gpus_per_target)
    with ExitStack() as held:

        def prepare() -> list[int] | None:
            job = Job(settings)
            held.enter_context(job.exclusive())
            return job.prepare()

        if (pending := from_leader(prepare)) is None:
            say("The cache is complete already.")
        else:
            if is_leader():
                held.enter_context(_watching(FeatureCache.open(settings.cache), pending, world_size(groups)))
            run_workers(fill, groups[: None if launched() else max(len(pending), 1)], settings, pending)
    return inspect(settings.cache)


@contextmanager
def _watching(cache: FeatureCache, pending: list[int], world: int) -> Iterator[None]:
    """Shows the progress of all workers, wherever they run, from their records. Leaving waits for the last shard."""
    queues = [deque(cache.shards[number] for number in pending[rank::world]) for rank in range(world)]
    total = sum(shard.rows for shard in cache.shards)
    start = total - sum(shard.rows for queue in queues for shard in queue)
    failed, finished = threading.Event(), threading.Event()

    def watch() -> None:
        done, share = start, None
        began = recorded = time.monotonic()
        with show_progress("Extracting", total, "tokens", start) as progress:
            while any(queues) and not failed.is_set():
                if not finished.is_set():
                    recorded = time.monotonic()
                    finished.wait(POLL_SECONDS)
                elif failed.wait(POLL_SECONDS) or time.monotonic() - recorded > PATIENCE_SECONDS:
                    return
                before = done
                with suppress(UserError):  # the workers report a store that stays out of reach
                    for queue in queues:
                        while queue and cache.is_done(queue[0].key):
                            done, recorded = done + queue.popleft().rows, time.monotonic()
                    if share is None and any(queues) and (share := agreement(cache)) is not None:
                        say(describe_agreement(share))
                if done > before:
                    progress.update(done, f"{(done - start) / (time.monotonic() - began):,.0f} a second")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except BaseException:
        failed.set()
        raise
    finally:
        finished.set()
        watcher.join()
    if stalled := [rank for rank, queue in enumerate(queues) if queue]:
        raise UserError(f"The workers of ranks {stalled} have stopped. Run the same command again to finish.")
