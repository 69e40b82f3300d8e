"""`dflash train`: claim the run's folder, have one worker per device train, and export."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.files import locked
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.fp8 import require_fp8
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import from_leader, is_leader, world_size
from dflash_pipeline.train.compute.optimizer import is_matrix
from dflash_pipeline.train.model.drafter import empty_drafter
from dflash_pipeline.train.run.checkpoints import Checkpoint, resume_point
from dflash_pipeline.train.run.export import Exported, export
from dflash_pipeline.train.run.folder import RECORD, continuing, write_record
from dflash_pipeline.train.run.report import write_report

from .resolve import Job, resolve
from .run import loop
from .settings import TrainSettings

LOCK = ".lock"


@dataclass(frozen=True)
class Forecast:
    seconds_per_step: float
    hours: float
    peak_memory_bytes: int  # of one device
    checkpoint_bytes: int  # of one checkpoint
    checkpoints_kept: int  # at most, at once


@dataclass(frozen=True)
class Trained:
    steps: int
    exported: Exported | None = None  # None in a dry run, and on torchrun's other ranks
    forecast: Forecast | None = None  # from a dry run


def train(settings: TrainSettings) -> Trained:
    """Trains, or resumes, the run in `settings.out`, and exports its drafter."""
    groups, out = device_groups(settings.devices), Path(settings.out)
    if settings.precision == "fp8":
        require_fp8([device for (device,) in groups])
    if settings.wandb and not find_spec("wandb"):
        raise UserError("--wandb needs the wandb package: install dflash-pipeline[wandb].")
    if settings.dry_run:
        return _dry_run(from_leader(lambda: resolve(settings)), groups)
    with ExitStack() as held:

        def claim() -> tuple[Job, Checkpoint | None]:
            job = resolve(settings)
            held.enter_context(_exclusive(out))
            return _begin(continuing(job), world_size(groups))

        job, resumed = from_leader(claim)
        if not _is_finished(job, resumed):
            run_workers(loop.run, groups, job, resumed, graceful=True)
        if not is_leader():
            return Trained(job.schedule.steps)
        if not (out / "report.html").exists():
            write_report(job)
        return Trained(job.schedule.steps, export(out, out / "drafter", pick=settings.pick))


@contextmanager
def _exclusive(out: Path) -> Iterator[None]:
    taken = [name for name in ("drafter", "checkpoints", "config.toml", "metrics.jsonl") if (out / name).exists()]
    if out.is_file() or (taken and not (out / RECORD).exists()):
        raise UserError(f"{out} is not a run's folder, and training would overwrite what it holds. Choose a new --out.")
    with locked(out / LOCK, f"Another `dflash train` is running in {out}. Give each run its own --out."):
        yield


def _begin(job: Job, world: int) -> tuple[Job, Checkpoint | None]:
    """Finds the checkpoint to go on from."""
    steps = job.schedule.steps
    resumed = resume_point(Path(job.settings.out), steps)
    if _is_finished(job, resumed):
        say("The run is finished already.")
        return job, resumed
    write_record(job)
    start = f"Resuming at step {resumed.state.step:,} of" if resumed else "Training for"
    epochs, devices = steps * job.settings.batch_packs / len(job.packs), f"{world} device{'s' * (world > 1)}"
    say(f"{start} {steps:,} steps on {devices}: {epochs:.2f} epochs of {len(job.packs):,} packs.")
    return job, resumed


def _is_finished(job: Job, resumed: Checkpoint | None) -> bool:
    return bool(resumed and resumed.state.step == job.schedule.steps and not loop.owes_validation(job, resumed.state))


def _dry_run(job: Job, groups: list[list[str]]) -> Trained:
    steps, muon = job.schedule.steps, job.settings.optimizer == "muon"
    long_enough = replace(job.schedule, steps=max(steps, loop.DRY_RUN_STEPS))
    seconds, memory = run_workers(loop.rehearse, groups, replace(job, schedule=long_enough))[0]
    sizes = {name: weight.numel() for name, weight in empty_drafter(job.config).named_parameters()}
    size = (
        sum(count * (8 if muon and is_matrix(name) else 12) for name, count in sizes.items()) + 2 * sizes["fc.weight"]
    )
    # Besides the recent ones: the best, the one before the decay, and the one being written.
    return Trained(steps, forecast=Forecast(seconds, seconds * steps / 3600, memory, size, job.settings.keep + 3))
