"""What a run was started with, so that the same command resumes it and no other does."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from dflash_pipeline.common.errors import UserError, refuse_changes
from dflash_pipeline.common.storage.files import write_atomic
from dflash_pipeline.train.resolve import Job

from .checkpoints import FORMAT_VERSION, list_checkpoints

RECORD = "run.json"


def write_record(job: Job) -> None:
    out, schedule = Path(job.settings.out), job.schedule
    record = {"version": FORMAT_VERSION, "identity": job.identity, "warmup_steps": schedule.warmup}
    write_atomic(out / RECORD, [json.dumps(record | {"steps": schedule.steps}, indent=1).encode()])
    options = {name: value for name, value in asdict(job.settings).items() if value is not None}
    lines = [f"{name.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in options.items()]
    write_atomic(out / "config.toml", ["".join(["[train]\n", *lines]).encode(errors="replace")])


def continuing(job: Job) -> Job:
    """The job with the run's own warm-up and length where the command names none. Any other change is refused."""
    out, settings = Path(job.settings.out), job.settings
    if not (checkpoints := list_checkpoints(out)):  # there is nothing to lose yet, so anything may change
        return job
    try:
        record = json.loads((out / RECORD).read_bytes())
        recorded = record["identity"] | {"warmup_steps": record["warmup_steps"], "steps": record["steps"]}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{out / RECORD} is damaged. `dflash export` still works; continue from that with --init."
        ) from None
    steps = recorded["steps"] if settings.steps is None and settings.epochs is None else job.schedule.steps
    schedule = replace(job.schedule, warmup=settings.warmup_steps or recorded["warmup_steps"], steps=steps)
    reached = max((c.state.step for c in checkpoints if c.state.decay_of in (None, recorded["steps"])), default=0)
    current = job.identity | {"warmup_steps": schedule.warmup}
    if steps < recorded["steps"] and reached > schedule.decay_from:  # shortening would discard steps
        current["steps"] = steps
    refuse_changes(f"The run {out}", recorded, current, "Restore them to resume, or choose a new --out.")
    return replace(job, schedule=schedule)
