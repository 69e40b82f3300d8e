"""The training loop, as every rank runs it: next packs, step, validate, log, save."""

from dataclasses import replace
from functools import partial

from dflash_pipeline.common.console import say, show_progress
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.train.distributed.team import Team

from . import checkpoints
from .metrics import MetricsLog, StepMetrics
from .report import write_report
from .spec import RunSpec
from .state import State
from .trainer import Trainer

MAX_SKIPPED_IN_A_ROW = 10


def owes_validation(spec: RunSpec, state: State) -> bool:
    """A run that was stopped in the midst of validating has saved such a state."""
    return bool(spec.data.held_out) and state.validation is None and spec.saves_at(state.step)


class Loop:
    def __init__(self, spec: RunSpec, team: Team, trainer: Trainer, resumed: State | None) -> None:
        self.spec = spec
        self.team = team
        self.trainer = trainer
        self.leads = team.worker.leads
        recipe = spec.description.recipe | {"warmup_steps": spec.schedule.warmup}
        self.state = resumed or State(0, spec.drafter.to_json(), spec.description.target, recipe)
        self.saved_step = resumed.step if resumed else None
        self.log = MetricsLog(spec.out, spec.description, self.saved_step, writes=self.leads)

    def run(self) -> None:
        schedule = self.spec.schedule
        with (
            self.log,
            show_progress("Training", schedule.steps, "steps", self.state.step, visible=self.leads) as progress,
            self.trainer.training_packs(range(self.state.step, schedule.steps)) as packs,
        ):
            self._before_the_first_step()
            while self.state.step < schedule.steps:
                metrics = None
                try:
                    result = self.trainer.step(packs, schedule.rate(self.state.step))
                    self.state = self.state.after_step(schedule, result.skipped)
                    metrics = StepMetrics.of(result, self.state, self.spec.data, self.team.device)
                    if self.spec.saves_at(self.state.step):
                        self._validate()
                except UserError as error:  # all ranks raise alike, and the weights are those of the last whole step
                    if metrics:
                        self.log.add_step(metrics, None)
                    raise self._saved_after(error) from None
                self.log.add_step(metrics, self.state.validation)
                if result.skipped:
                    self._note_skipped_step()
                if self.spec.saves_at(self.state.step):
                    self._save()
                progress.update(self.state.step, metrics.summary())

    def _before_the_first_step(self) -> None:
        is_new = self.saved_step is None
        if is_new and (self.spec.init or self.spec.schedule.steps == 0):  # so that step 0 can be exported
            self._validate()
            if self.state.validation:
                self.log.add_start(self.state.validation)
                self.state = replace(self.state, initial_validation=self.state.validation)
            self._save()
        elif self.saved_step and owes_validation(self.spec, self.state):
            self._validate()
            if self.state.validation:
                self.log.complete_step(self.state.step, self.state.validation)
                self._save()

    def _validate(self) -> None:
        validation = self.trainer.validate()
        self.state = replace(self.state, validation=validation)
        if validation and self.leads:
            say(f"Step {self.state.step:,}: validation acceptance length {validation.acceptance_length:.3f}")

    def _note_skipped_step(self) -> None:
        if self.leads:
            say(f"Step {self.state.step} is skipped: its loss or gradient is not finite.")
        if self.state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"The last {MAX_SKIPPED_IN_A_ROW} steps had no finite loss or gradient. Check the GPUs with "
                "`dflash doctor`, or start a run with a lower --lr or --precision bf16."
            )

    def _save(self) -> None:
        checkpoints.save(self.spec.out, self.state, self.trainer.tensors(), self.team)
        self.saved_step = self.state.step
        self.team.on_leader(partial(_tidy, self.spec))

    def _saved_after(self, error: UserError) -> UserError:
        """Saves the run, and returns the error with word of that."""
        if self.state.step and self.state.step != self.saved_step:
            self._save()
        return type(error)(f"{error}\nThe run is saved at step {self.state.step:,}. The same command resumes it.")


def _tidy(spec: RunSpec) -> None:
    checkpoints.prune(spec.out, spec.keep, spec.schedule.steps)
    write_report(spec)
