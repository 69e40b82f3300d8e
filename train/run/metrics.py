"""A run's figures, step by step: metrics.jsonl, TensorBoard and, if asked, Weights & Biases."""

import json
import math
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.storage.files import write_atomic, writing
from dflash_pipeline.train.resolve import Job

METRICS = "metrics.jsonl"


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """The rows up to the first that a crash tore."""
    if not (run / METRICS).exists():
        return
    with (run / METRICS).open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                return


class MetricsLog:
    def __init__(self, job: Job, resumed_at: int | None, late: dict[str, Any]) -> None:
        """Drops the rows after the step that the run resumes at, since those are taken again. `late` joins its row."""
        from torch.utils.tensorboard import SummaryWriter

        run, last = Path(job.settings.out), -1 if resumed_at is None else resumed_at
        self.path, self.wandb = run / METRICS, None
        kept = takewhile(lambda row: row["step"] <= last, read_metrics(run))
        write_atomic(self.path, (_line(row | late if row["step"] == last else row) for row in kept))
        with writing(run):
            self.board = SummaryWriter(run / "tensorboard", purge_step=last + 1)
        if job.settings.wandb:
            import wandb

            name = json_checksum([str(run.resolve()), job.identity])
            try:
                options: dict[str, Any] = {
                    "id": name,
                    "name": run.resolve().name,
                    "config": job.settings.defining().to_json(),
                }
                self.wandb = wandb.init(project=job.settings.wandb, dir=run, resume="allow", **options)
            except wandb.Error as error:
                raise UserError(f"Cannot start Weights & Biases: {error} Log in, or set WANDB_MODE=offline.") from None
            self.wandb.define_metric("*", step_metric="step")

    def write(self, row: dict[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if not isinstance(value, list)}
        with writing(self.path):
            with self.path.open("ab") as file:
                file.write(_line(row))
            for name in numbers.keys() - {"step"}:
                self.board.add_scalar(name, numbers[name], row["step"])
        if self.wandb:
            self.wandb.log(numbers)

    def __enter__(self) -> "MetricsLog":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.board.close()
        except OSError as error:  # a full disk has been reported already, with its remedy
            say(f"The TensorBoard log is incomplete: {error.strerror}.")
        if self.wandb:
            self.wandb.finish()


def _line(row: dict[str, Any]) -> bytes:
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
    return json.dumps(finite).encode() + b"\n"
