"""`dflash train`: claim the run's folder, have one worker for each device train, and export."""

from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.fp8 import require_fp8
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import from_leader, is_leader, world_size

from .model.saved import RUNS_DRAFTER
from .resolve import resolve
from .run.checkpoints import Checkpoint, resume_point
from .run.export import Exported, export
from .run.folder import continuing, describe_run, exclusive
from .run.forecast import Forecast, forecast
from .run.loop import owes_validation
from .run.report import REPORT, write_report
from .run.spec import RunSpec
from .run.worker import work
from .settings import TrainSettings


@dataclass(frozen=True)
class Trained:
    steps: int
    exported: Exported | None = None  # None in a dry run, and on torchrun's other ranks
    forecast: Forecast | None = None  # from a dry run


class _Start(NamedTuple):
    spec: RunSpec
    resumed: Checkpoint | None

    @property
    def is_finished(self) -> bool:
        if self.resumed is None:
            return False
        state = self.resumed.state
        return state.step == self.spec.schedule.steps and not owes_validation(self.spec, state)


def train(settings: TrainSettings) -> Trained:
    """Trains, or resumes, the run in `settings.out`, and exports its drafter."""
    groups = device_groups(settings.devices)
    if settings.precision == "fp8":
        require_fp8([group[0] for group in groups])
    if settings.wandb and not find_spec("wandb"):
        raise UserError("--wandb needs the wandb package: install dflash-pipeline[wandb].")
    if settings.dry_run:
        spec = from_leader(lambda: resolve(settings))
        return Trained(spec.schedule.steps, forecast=run_workers(forecast, groups, spec)[0])

    with ExitStack() as held:

        def claim_and_prepare() -> _Start:
            spec = resolve(settings)
            held.enter_context(exclusive(spec.out))
            length_is_given = settings.steps is not None or settings.epochs is not None
            spec = continuing(spec, length_is_given, warmup_is_given=settings.warmup_steps is not None)
            return _prepare(spec, world_size(groups))

        start = from_leader(claim_and_prepare)
        spec = start.spec
        if not start.is_finished:
            run_workers(work, groups, spec, start.resumed, graceful=True)
        if not is_leader():
            return Trained(spec.schedule.steps)
        if not (spec.out / REPORT).exists():
            write_report(spec)
        return Trained(spec.schedule.steps, export(spec.out, spec.out / RUNS_DRAFTER, pick=settings.pick))


def _prepare(spec: RunSpec, world: int) -> _Start:
    """Finds the checkpoint to go on from, and says what is about to happen."""
    steps = spec.schedule.steps
    start = _Start(spec, resume_point(spec.out, steps))
    if start.is_finished:
        say("The run is finished already.")
        return start
    describe_run(spec)
    opening = f"Resuming at step {start.resumed.state.step:,} of" if start.resumed else "Training for"
    devices = "1 device" if world == 1 else f"{world} devices"
    packs = len(spec.data.training)
    epochs = steps * spec.data.batch_packs / packs
    say(f"{opening} {steps:,} steps on {devices}: {epochs:.2f} epochs of {packs:,} packs.")
    return start
