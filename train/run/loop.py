"""The training loop, as every rank runs it."""

import math
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from dflash_pipeline.common.console import say, show_progress
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.devices import synchronize
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.common.workers.signals import on_stop_signal
from dflash_pipeline.train.data.pack import Pack
from dflash_pipeline.train.distributed.team import Team
from dflash_pipeline.train.resolve import Job

from . import checkpoints
from .checkpoints import Checkpoint, State
from .folder import RECORD
from .metrics import MetricsLog
from .report import write_report
from .trainer import Trainer

MAX_SKIPPED_IN_A_ROW = 10
DRY_RUN_STEPS = 3
WAIT_NOTICE_SECONDS = 300
MEMORY_ADVICE = (
    "Out of GPU memory. Lower --anchors (raise --batch-packs to make up for it), --pack-tokens, --block-size or "
    "--draft-layers, or use more devices, with --fsdp if need be."
)


def run(worker: Worker, job: Job, resumed: Checkpoint | None) -> None:
    team = Team(worker, job.settings.stall_timeout)
    with on_stop_signal(team.stop.request), _ready(team, job) as trainer:
        if not all(team.gather((Path(job.settings.out) / RECORD).exists())):
            raise UserError(f"Some ranks cannot see {job.settings.out}. {checkpoints.SHARED_FOLDER}")
        if resumed:
            trainer.restore(resumed)
        Loop(trainer, resumed).run()


def owes_validation(job: Job, state: State) -> bool:
    """A run that was stopped in the midst of validating has saved such a state."""
    return bool(job.held_out) and state.validation is None and _is_due(job, state.step)


def _is_due(job: Job, step: int) -> bool:
    return step % job.settings.save_every == 0 or step in (job.schedule.decay_from, job.schedule.steps)


def rehearse(worker: Worker, job: Job) -> tuple[float, int]:
    """Seconds a step, and the peak memory in bytes of the fullest device."""
    with _ready(Team(worker, job.settings.stall_timeout), job) as trainer:
        loop = Loop(trainer, None)
        with loop.packs(DRY_RUN_STEPS) as next_pack:
            seconds = [loop.advance(next_pack)["seconds"] for _ in range(DRY_RUN_STEPS)]
        return sum(seconds[1:]) / len(seconds[1:]), max(trainer.team.gather(_peak_memory(trainer.device)))


@contextmanager
def _ready(team: Team, job: Job) -> Iterator[Trainer]:
    compiler, began = Compiler.for_device(team.device, job.settings.precision), time.monotonic()
    try:
        with team.joined(needs_group=job.settings.fsdp):
            trainer = Trainer(job, team, compiler)
            with compiler.warmed(trainer.warm_up):
                if team.worker.rank == 0 and compiler.backend:
                    say(f"Loaded and warmed up in {time.monotonic() - began:.0f} s.")
                yield trainer
    except torch.OutOfMemoryError:
        raise UserError(MEMORY_ADVICE) from None


class Loop:
    def __init__(self, trainer: Trainer, resumed: Checkpoint | None) -> None:
        self.trainer, self.job, self.team = trainer, trainer.job, trainer.team
        self.out, self.leads = Path(self.job.settings.out), self.team.worker.rank == 0
        recipe = self.job.settings.defining().to_json() | {"warmup_steps": self.job.schedule.warmup}
        self.state = resumed.state if resumed else State(0, self.job.config.to_json(), self.job.target, recipe)
        self.saved_step = self.state.step if resumed else None
        self.noticed = -math.inf

    def run(self) -> None:
        job, schedule = self.job, self.job.schedule
        late = self._validate() if self.saved_step and owes_validation(job, self.state) else {}
        with ExitStack() as stack:
            log = stack.enter_context(MetricsLog(job, self.saved_step, late)).write if self.leads else lambda _: None
            if late:
                self._save()
            progress = stack.enter_context(
                show_progress("Training", schedule.steps, "steps", self.state.step, self.leads)
            )
            if self.saved_step is None and (self.job.init or not schedule.steps):
                if row := self._validate():
                    self.state = replace(self.state, initial_validation=self.state.validation)
                    log({"step": 0, "loss": row["val_loss"]} | row)
                self._save()
            next_pack = stack.enter_context(self.packs(schedule.steps))
            while self.state.step < schedule.steps:
                row = {}
                try:
                    row = self.advance(next_pack)
                    if due := _is_due(job, self.state.step):
                        row |= self._validate()
                except UserError as error:  # all ranks raise alike, and the weights are those of the last whole step
                    log(row) if row else None
                    raise self._stopped(error) from None
                log(row)
                if self.state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
                    raise UserError(
                        f"The last {MAX_SKIPPED_IN_A_ROW} steps had no finite loss or gradient. Check the GPUs with "
                        "`dflash doctor`, or start a run with a lower --lr or --precision bf16."
                    )
                if due:
                    self._save()
                rates = f"{row['tokens_per_second']:,.0f} tokens/s, acceptance length {row['acceptance_length']:.2f}"
                progress.update(self.state.step, f"loss {row['loss']:.3f}, {rates}")

    def packs(self, steps: int) -> Any:
        """A context that yields this rank's packs from the current step on."""
        size, packing = self.job.settings.batch_packs, self.job.packs
        plans = chain.from_iterable(self.trainer.share(packing, s * size, size) for s in range(self.state.step, steps))
        return self.trainer.reader.ahead(plans, self.job.settings.follow, self._wait_for_extraction)

    def advance(self, next_pack: Callable[[], Pack]) -> dict[str, Any]:
        """Takes one step and returns its metrics."""
        trainer, settings, state, began = self.trainer, self.job.settings, self.state, time.perf_counter()
        lr = self.job.schedule.rate(state.step)
        totals = trainer.accumulate(next_pack, -(-settings.batch_packs // self.team.worker.world), backward=True)
        gradients, norm = trainer.ranks.collect(), math.nan
        if math.isfinite(totals.loss):
            norm = trainer.update(gradients, totals.weight or 1, lr)
        skipped, step = not math.isfinite(norm), state.step + 1
        if skipped and self.leads:
            say(f"Step {step} is skipped: its loss or gradient is not finite.")
        self.state = replace(
            state,
            step=step,
            decay_of=self.job.schedule.steps if step > self.job.schedule.decay_from else None,
            skipped=state.skipped + skipped,
            skipped_in_a_row=state.skipped_in_a_row + 1 if skipped else 0,
            validation=None,
        )
        synchronize(trainer.device)
        seconds, on_gpu = time.perf_counter() - began, trainer.device.type == "cuda"
        return {
            "step": step,
            "loss": totals.mean_loss,
            "acceptance_length": totals.acceptance_length,
            "lr": lr,
            "grad_norm": norm,
            "skipped": self.state.skipped,
            "seconds": seconds,
            "tokens_per_second": totals.tokens / seconds,
            "data_wait": totals.data_wait / seconds,
            "padding": 1 - totals.tokens / (settings.batch_packs * settings.pack_tokens),
            "dead_slots": 1 - totals.live_slots / (settings.batch_packs * settings.anchors * len(totals.by_slot)),
            "gpu_memory": _peak_memory(trainer.device) if on_gpu else 0,
        }

    def _validate(self) -> dict[str, Any]:
        result = self.trainer.validate(self._wait_for_extraction)
        if result is None or not math.isfinite(result["loss"]):
            return {}
        self.state = replace(self.state, validation=result)
        if self.leads:
            say(f"Step {self.state.step:,}: validation acceptance length {result['acceptance_length']:.3f}")
        return {f"val_{name}": value for name, value in result.items()}

    def _save(self) -> None:
        checkpoints.save(self.out, self.state, self.trainer.tensors(), self.team)
        self.saved_step = self.state.step
        self.team.on_leader(self._tidy)

    def _tidy(self) -> None:
        checkpoints.prune(self.out, self.job.settings.keep, self.job.schedule.steps)
        write_report(self.job)

    def _stopped(self, error: UserError) -> UserError:
        if self.state.step and self.state.step != self.saved_step:
            self._save()
        return type(error)(f"{error}\nThe run is saved at step {self.state.step:,}. The same command resumes it.")

    def _wait_for_extraction(self) -> None:
        self.team.stop.raise_if_requested()
        self.team.watchdog.doing("waiting for extraction")
        if time.monotonic() - self.noticed > WAIT_NOTICE_SECONDS:
            say("Waiting for `dflash extract` to fill more shards.")
            self.noticed = time.monotonic()


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
