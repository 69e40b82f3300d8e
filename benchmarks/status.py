"""How long `dflash status` takes, from the start of its process, on a cache of 50,000 shards.

It also times the other work that goes through the whole ledger, in CPU seconds.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import click
import numpy as np
import transformers
from shapes import report, save_weightless_target, target_config, write_random_samples

from dflash_pipeline.api import ExtractSettings, FeatureCache, inspect
from dflash_pipeline.common.cache.ledger import Record, ShardNotes
from dflash_pipeline.common.storage.store import open_store
from dflash_pipeline.extract.fill.roller import Roller
from dflash_pipeline.extract.fill.tally import Tally
from dflash_pipeline.extract.plan.planner import plan_new_cache
from dflash_pipeline.extract.prepare import exclusive
from dflash_pipeline.extract.resolve import resolve
from dflash_pipeline.train.data.order import Packing

SAMPLE_TOKENS = 16
SAMPLES_IN_A_SHARD = 22
ROUNDS = 9


def make_cache(folder: Path, shards: int, rolling: str | None) -> None:
    """A real plan. Every shard that stays has its record and a sparse file of the right size."""
    config = target_config("tiny", layers=3)
    target = folder / "target"
    data = folder / "samples.jsonl"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(target)
    save_weightless_target(config, target)
    write_random_samples(data, np.full(shards * SAMPLES_IN_A_SHARD, SAMPLE_TOKENS), config.vocab_size)
    settings = ExtractSettings(
        target=target,
        data=[data],
        cache=folder / "cache",
        layers="0,1",
        max_length=SAMPLE_TOKENS,
        shard_tokens=SAMPLES_IN_A_SHARD * SAMPLE_TOKENS,
        rolling=rolling,
    )
    store = open_store(settings.cache)
    with exclusive(store):
        plan_new_cache(store, resolve(settings))
    cache = FeatureCache.open(settings.cache)
    with mock.patch("os.fsync", lambda _: None):
        for shard in cache.staying_shards:
            path = folder / "cache" / shard.key
            path.parent.mkdir(parents=True)
            with path.open("wb") as file:
                file.truncate(shard.size)
            cache.ledger.add(shard.key, Record(shard.size, "0" * 16), ShardNotes(shard.tokens, 0, "0" * 16))


def cpu_seconds_of(action: Callable[[], object]) -> float:
    began = time.process_time()
    action()
    return time.process_time() - began


def time_the_ledger(url: Path) -> None:
    report(inspect_seconds=cpu_seconds_of(lambda: inspect(url)))
    cache = FeatureCache.open(url)
    report(packing_seconds=cpu_seconds_of(lambda: Packing([cache], 4096, seed=0).plan(10**6)))
    if rolling := cache.manifest.rolling:
        tally = Tally(cache, [], workers=5)
        report(rolling_start_seconds=cpu_seconds_of(lambda: Roller(cache, rolling, tally, patience=600).look(1)))


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--shards", default=50_000)
@click.option("--rolling", help="A cap, such as 260MB for a tenth.")
def main(folder: Path, shards: int, rolling: str | None) -> None:
    if not (folder / "cache").exists():
        make_cache(folder, shards, rolling)
    command = [sys.executable, "-m", "dflash_pipeline", "status", str(folder / "cache"), "--json"]
    seconds = []
    before = os.times()
    for _ in range(ROUNDS):
        began = time.perf_counter()
        answer = subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    (status,) = json.loads(answer.stdout)["statuses"]
    cache = FeatureCache.open(folder / "cache")
    figures = {"shards": len(cache.shards), "samples": len(cache), "filled": status["done"] / status["total"]}
    report(
        **figures,
        median_seconds=statistics.median(seconds),
        longest_seconds=max(seconds),
        cpu_seconds=cpu_seconds / ROUNDS,
    )
    time_the_ledger(folder / "cache")


if __name__ == "__main__":
    main()
