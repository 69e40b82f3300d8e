"""What each extraction process does, from loading the target to its last shard."""

import time
from dataclasses import dataclass

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.keys import CALIBRATION
from dflash_pipeline.common.workers.ranks import Worker

from .batches import Batcher
from .common_files import write_common_files
from .filler import Filler
from .joined import JoinedTarget
from .queue import ShardQueue
from .source import FeatureSource

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class FillOptions:
    target: str
    compile: bool
    batch_tokens: int
    seed: int  # for the codec's rotations


def fill(worker: Worker, cache: FeatureCache, pending: list[int], options: FillOptions) -> None:
    queue = ShardQueue(cache, pending)
    if worker.rank >= len(pending) and not worker.leads:
        return
    source = FeatureSource(JoinedTarget.load(options.target, worker.devices, cache.manifest.layers, options.compile))
    batcher = Batcher(cache.index, options.batch_tokens)
    if worker.leads:
        write_common_files(cache, source, batcher, options.seed)
    while not cache.ledger.is_done(CALIBRATION):
        time.sleep(POLL_SECONDS)
        queue.require_leader()
    largest_bytes = max((shard.stored_entries * shard.entry_bytes for shard in queue.shards), default=0)
    Filler(cache, source, batcher).fill(queue, largest_bytes)
