"""A run's folder: claiming it, and noting what the run was started with, so that only the same command resumes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from dflash_pipeline.common.errors import UserError, refuse_changes
from dflash_pipeline.common.storage.files import locked, write_atomic
from dflash_pipeline.train.compute.schedule import Schedule
from dflash_pipeline.train.model.saved import RUNS_DRAFTER

from .checkpoints import CHECKPOINTS, Checkpoint, list_checkpoints
from .metrics import METRICS
from .spec import RunSpec
from .state import FORMAT_VERSION

RUN_FILE = "run.json"
CONFIG_FILE = "config.toml"
LOCK = ".lock"


@dataclass(frozen=True)
class _RunFile:
    version: int
    identity: dict[str, Any]
    warmup_steps: int
    steps: int


@contextmanager
def exclusive(out: Path) -> Iterator[None]:
    """Locks the folder, after checking that it is a run's or holds nothing that a run writes."""
    is_in_use = any((out / name).exists() for name in (RUNS_DRAFTER, CHECKPOINTS, CONFIG_FILE, METRICS))
    if out.is_file() or (is_in_use and not (out / RUN_FILE).exists()):
        raise UserError(f"{out} is not a run's folder, and training would overwrite what it holds. Choose a new --out.")
    with locked(out / LOCK, f"Another `dflash train` is running in {out}. Give each run its own --out."):
        yield


def describe_run(spec: RunSpec) -> None:
    run_file = _RunFile(FORMAT_VERSION, spec.description.identity, spec.schedule.warmup, spec.schedule.steps)
    write_atomic(spec.out / RUN_FILE, [json.dumps(asdict(run_file), indent=1).encode()])
    table = {name.replace("_", "-"): value for name, value in spec.description.options.items()}
    write_atomic(spec.out / CONFIG_FILE, [tomli_w.dumps({"train": table}).encode(errors="replace")])


def continuing(spec: RunSpec, length_is_given: bool, warmup_is_given: bool) -> RunSpec:
    """Takes the run's own length and warm-up where the command gives none. Any other change is refused."""
    checkpoints = list_checkpoints(spec.out)
    if not checkpoints:  # there is nothing to lose yet, so anything may change
        return spec
    started = _read_run_file(spec.out / RUN_FILE)
    schedule = spec.schedule
    if not length_is_given:
        schedule = replace(schedule, steps=started.steps)
    if not warmup_is_given:
        schedule = replace(schedule, warmup=started.warmup_steps)

    before = started.identity | {"warmup_steps": started.warmup_steps, "steps": started.steps}
    now = spec.description.identity | {"warmup_steps": schedule.warmup}
    if _discards_steps(schedule, started.steps, checkpoints):  # any other change of length is welcome
        now["steps"] = schedule.steps
    refuse_changes(f"The run {spec.out}", before, now, "Restore them to resume, or choose a new --out.")
    return replace(spec, schedule=schedule)


def _discards_steps(schedule: Schedule, old_length: int, checkpoints: list[Checkpoint]) -> bool:
    """Whether the run is to be shorter, and has already passed the step at which the shorter one begins to decay."""
    steps_taken = [checkpoint.state.step for checkpoint in checkpoints if checkpoint.state.leads_to(old_length)]
    return schedule.steps < old_length and max(steps_taken, default=0) > schedule.decay_from


def _read_run_file(path: Path) -> _RunFile:
    try:
        content = json.loads(path.read_bytes())
        return _RunFile(content["version"], dict(content["identity"]), content["warmup_steps"], content["steps"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. `dflash export` still works; continue from that with --init.") from None
