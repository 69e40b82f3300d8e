"""`dflash train`: claim the run's folder, have one worker per device train, and export."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from ..common.console import say
from ..common.devices import device_groups
from ..common.errors import UserError, refuse_changes
from ..common.files import locked, write_atomic
from ..common.processes import from_leader, is_leader, run_workers
from . import loop
from .checkpoints import FORMAT_VERSION, Checkpoint, list_checkpoints, resume_point
from .drafter import empty_drafter
from .exporting import Exported, export
from .fp8 import require_fp8
from .job import Job, resolve
from .optimizer import is_matrix
from .report import write_report
from .settings import TrainSettings

RECORD, LOCK = "run.json", ".lock"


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
        return _dry_run(from_leader("job", lambda: resolve(settings)), groups)
    with ExitStack() as held:

        def claim() -> tuple[Job, Checkpoint | None]:
            job = resolve(settings)
            held.enter_context(_exclusive(out))
            return _begin(job)

        job, resumed = from_leader("job", claim)
        if not resumed or resumed.state.step < job.schedule.steps:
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


def _begin(job: Job) -> tuple[Job, Checkpoint | None]:
    """Checks the job against the run so far, and finds the checkpoint to go on from."""
    out, steps = Path(job.settings.out), job.schedule.steps
    if list_checkpoints(out):  # before the first one there is nothing to lose, so anything may change
        try:
            record = json.loads((out / RECORD).read_bytes())
            recorded = record["identity"] | {"warmup_steps": record["warmup_steps"], "steps": record["steps"]}
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{out / RECORD} is damaged. `dflash export` still works; continue from that with --init."
            ) from None
        warmup = job.settings.warmup_steps or recorded["warmup_steps"]
        current = job.identity | {"warmup_steps": warmup, "steps": min(steps, recorded["steps"])}
        refuse_changes(f"The run {out}", recorded, current, "Restore them to resume, or choose a new --out.")
        job = replace(job, schedule=replace(job.schedule, warmup=warmup))
    resumed = resume_point(out, steps)
    if resumed and resumed.state.step == steps:
        say("The run is finished already.")
        return job, resumed
    record = {"version": FORMAT_VERSION, "identity": job.identity, "warmup_steps": job.schedule.warmup, "steps": steps}
    write_atomic(out / RECORD, [json.dumps(record, indent=1).encode()])
    options = {name: value for name, value in asdict(job.settings).items() if value is not None}
    lines = [f"{name.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in options.items()]
    write_atomic(out / "config.toml", ["".join(["[train]\n", *lines]).encode(errors="replace")])
    start = f"Resuming at step {resumed.state.step:,} of" if resumed else "Training for"
    epochs = steps * job.settings.batch_packs / len(job.packs)
    say(f"{start} {steps:,} steps: {epochs:.2f} epochs of {len(job.packs):,} packs.")
    return job, resumed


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
