"""The TensorBoard log. It only repeats metrics.jsonl, so a failure to write it does not end the run.

torch's SummaryWriter is not used, because its thread dies with a traceback at the disk's first error.
"""

import time
import uuid
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dflash_pipeline.common.console import say
from dflash_pipeline.common.storage.retries import retried


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard hides what earlier commands logged from `first_step` on."""
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex}"
        self._has_failed = False
        self._write(Event(file_version="brain.Event:2"))
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, numbers: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=number) for name, number in numbers.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def _write(self, event: Event) -> None:
        if self._has_failed:  # nothing after a torn record could be read
            return
        event.wall_time = time.time()
        try:
            with retried(self._open) as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            self._has_failed = True
            say(f"The TensorBoard log is incomplete: {error.strerror}.")

    def _open(self) -> BinaryIO:
        self.path.parent.mkdir(exist_ok=True)
        return self.path.open("ab")
