"""The whole training loop with its defaults, from a cache on disk. It also times the warm-up.

Checkpoints and validation, which come every --save-every steps, are left out.
"""

import statistics
from pathlib import Path

import click
import numpy as np
from reading import evict
from shapes import clock, default_device, ragged_lengths, report

from dflash_pipeline.api import TrainSettings
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.train.data.order import WINDOW, best_fit
from dflash_pipeline.train.distributed.team import Team
from dflash_pipeline.train.resolve import resolve
from dflash_pipeline.train.run.loop import Loop
from dflash_pipeline.train.run.trainer import Trainer


@click.command(help=__doc__)
@click.argument("cache", type=Path)
@click.option("--precision", default="bf16")
@click.option("--steps", default=3, help="The first is not counted. With 0, only the warm-up is timed.")
def main(cache: Path, precision: str, steps: int) -> None:
    job, device = resolve(TrainSettings(cache=[cache], out="unused", steps=1000, precision=precision)), default_device()
    compiler, started = Compiler.for_device(device, precision), clock()
    trainer = Trainer(job, Team(Worker(0, 1, [str(device)]), stall_timeout=600), compiler)
    began = clock()
    with compiler.warmed(trainer.warm_up):
        report(precision=precision, load_seconds=began - started, warm_up_seconds=clock() - began)
        if not steps:
            return
        evict(cache.glob("features/c/*/0"))
        loop = Loop(trainer, None)
        with loop.packs(steps) as next_pack:
            rows = [loop.advance(next_pack) for _ in range(steps)][1:]
    names = ("seconds", "tokens_per_second", "data_wait", "padding", "dead_slots", "gpu_memory")
    means = {name: statistics.mean(row[name] for row in rows) for name in names}
    filled = np.bincount(best_fit(lengths := ragged_lengths(WINDOW), job.settings.pack_tokens), lengths)
    whole_window = 1 - filled.mean() / job.settings.pack_tokens  # a small cache has fewer samples to choose from
    report(ms_per_pack=1000 * means["seconds"] / job.settings.batch_packs, **means, whole_window_padding=whole_window)


if __name__ == "__main__":
    main()
