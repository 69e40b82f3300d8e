"""Where a run stands: all of a checkpoint but its tensors. It is stored as state.json."""

from dataclasses import dataclass, field, replace
from typing import Any

from dflash_pipeline.train.compute.schedule import Schedule

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TargetId:
    name: str
    fingerprint: str


@dataclass(frozen=True)
class Validation:
    loss: float
    acceptance_length: float
    by_slot: list[float]  # the share of blocks that are right up to each slot


@dataclass(frozen=True)
class State:
    step: int  # how many have been taken
    drafter: dict[str, Any]  # its config.json
    target: TargetId
    recipe: dict[str, Any]
    decay_of: int | None = None  # once the rate has begun to decay: the length of the run that it decays for
    skipped: int = 0
    skipped_in_a_row: int = 0
    validation: Validation | None = None
    initial_validation: Validation | None = None  # of step 0, when fine-tuning
    files: dict[str, str] = field(default_factory=dict)  # the checksums of a checkpoint's tensor files
    version: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "State":
        fields: dict[str, Any] = content | {"target": TargetId(**content["target"])}
        for name in ("validation", "initial_validation"):
            if content[name] is not None:
                fields[name] = Validation(**content[name])
        return cls(**fields)

    def after_step(self, schedule: Schedule, skipped: bool) -> "State":
        step = self.step + 1
        return replace(
            self,
            step=step,
            decay_of=schedule.steps if step > schedule.decay_from else None,
            skipped=self.skipped + skipped,
            skipped_in_a_row=self.skipped_in_a_row + 1 if skipped else 0,
            validation=None,
        )

    def leads_to(self, steps: int) -> bool:
        """Whether a run of that length can go on from here."""
        return self.decay_of in (None, steps)
