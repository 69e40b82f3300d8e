"""The whole training loop with its defaults, from a cache on disk. It also times the warm-up.

Validation is left out. With --save-in it then saves a checkpoint twice: while training waits, and as runs do it.
SETTINGS, such as draft_layers=3, replace the defaults.
"""

import statistics
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from reading import evict
from shapes import clock, default_device, peak_gib, print_profile, ragged_lengths, report

from dflash_pipeline.api import TrainSettings
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.train.data.order import POOL_SAMPLES, best_fit
from dflash_pipeline.train.data.pack import Pack
from dflash_pipeline.train.distributed.team import Team
from dflash_pipeline.train.resolve import resolve
from dflash_pipeline.train.run import tensor_files
from dflash_pipeline.train.run.metrics import StepMetrics
from dflash_pipeline.train.run.saver import Saver
from dflash_pipeline.train.run.state import State
from dflash_pipeline.train.run.trainer import StepResult, Trainer

RUN_STEPS = 1000


def report_steps(trainer: Trainer, results: list[StepResult]) -> float:
    """Returns the seconds of a step."""
    spec = trainer.spec
    state = State(1, {}, spec.description.target, {})
    metrics = [StepMetrics.of(result, state, spec, trainer.device) for result in results]
    names = ("seconds", "tokens_per_second", "data_wait", "padding", "dead_slots", "gpu_memory")
    means = {name: statistics.mean(getattr(step, name) for step in metrics) for name in names}
    # A small cache has fewer samples to choose from than a whole pool, and so more padding.
    lengths = ragged_lengths(POOL_SAMPLES).clip(max=spec.data.pack_tokens)
    filled = np.bincount(best_fit(lengths, spec.data.pack_tokens), lengths)
    padding = 1 - filled.mean() / spec.data.pack_tokens
    report(ms_per_pack=1000 * means["seconds"] / spec.data.batch_packs, **means, whole_pool_padding=padding)
    return means["seconds"]


def time_saving(trainer: Trainer, packs: Iterator[Pack], usual_seconds: float, folder: Path) -> None:
    """`usual_seconds` are those of a step while nothing is being saved.

    A thread that waits for a GPU spins. So if the steps are slow and their thread is idle, the host held them up.
    """
    spec = trainer.spec
    steps_gib = peak_gib()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        began = clock()
        tensor_files.write(Path(scratch, "baseline.safetensors"), trainer.tensors())
        report(saving="while training waits", pause_seconds=clock() - began)

    began = clock()
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        Saver(Path(scratch), trainer.team, trainer.tensors) as saver,
    ):
        ready = clock()
        saver.begin(State(1, spec.drafter.to_json(), spec.description.target, {}))
        copied = clock()
        busy_before = time.thread_time()
        results: list[StepResult] = []
        while saver.is_saving:
            results.append(trainer.step(packs, spec.schedule.rate(len(results))))
        seconds = clock() - copied
        busy_seconds = time.thread_time() - busy_before
        saver.finish()
    report(
        saving="in the background",
        pause_seconds=copied - ready,
        seconds_of_each_step_while_writing=[round(result.seconds, 2) for result in results],
        their_share_of_the_usual_rate=len(results) * usual_seconds / seconds,
        their_data_wait_seconds=sum(result.totals.data_wait for result in results),
        their_threads_busy_share=busy_seconds / seconds,
        snapshot_gb=saver.snapshot.bytes / 1e9,
        snapshot_setup_seconds=ready - began,
        peak_gib_before_saving=steps_gib,
        peak_gib=peak_gib(),
    )


@click.command(help=__doc__)
@click.argument("cache", type=Path)
@click.argument("settings", nargs=-1)
@click.option("--precision", default="bf16")
@click.option("--steps", default=3, help="The first is not counted. With 0, only the warm-up is timed.")
@click.option("--save-in", type=Path, help="A folder with room for a checkpoint.")
@click.option("--profile", is_flag=True, help="The kernels of one whole step.")
def main(
    cache: Path, settings: tuple[str, ...], precision: str, steps: int, save_in: Path | None, profile: bool
) -> None:
    options = {"steps": RUN_STEPS, "precision": precision, "short_blocks": 0} | tomllib.loads("\n".join(settings))
    spec = resolve(TrainSettings(cache=[cache], out="unused", **options))
    device = default_device()
    compiler = Compiler.for_device(device, precision)
    started = clock()
    trainer = Trainer(spec, Team(Worker(0, 1, [str(device)]), stall_timeout=600), compiler)
    loaded = clock()
    with compiler.warmed(trainer.warm_up):
        report(precision=precision, load_seconds=loaded - started, warm_up_seconds=clock() - loaded)
        if not steps:
            return
        evict(cache.glob("features/c/*/0"))
        with trainer.training_packs(range(RUN_STEPS)) as packs:
            results = [trainer.step(packs, spec.schedule.rate(step)) for step in range(steps)]
            step_seconds = report_steps(trainer, results[1:])
            if profile:
                print_profile(lambda: trainer.step(packs, spec.schedule.rate(steps)), calls=1)
            if save_in:
                time_saving(trainer, packs, step_seconds, save_in)


if __name__ == "__main__":
    main()
