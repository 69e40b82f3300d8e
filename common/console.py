"""What people read while a command runs. All of it goes to stderr."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import NamedTuple

import rich.filesize
import rich.progress
from rich.console import Console

from .printable import printable

PLAIN_LINE_SECONDS = 30
RELAY_VARIABLE = "DFLASH_RELAY_PROGRESS"  # `dflash run` sets it for its stages, whose progress it shows itself
REPORT_MARK = "\x1e"  # no message has it, since they are all printable
REPORT_SECONDS = 0.5


class Report(NamedTuple):
    """Progress on its way to another process, as a line of stderr."""

    title: str
    done: int
    total: int | None
    text: str


def split_report(line: str) -> tuple[str, Report | None]:
    """The message in a line, and the report that ends it. Several processes may be writing at once."""
    message, _, data = line.partition(REPORT_MARK)
    with suppress(ValueError, TypeError):
        return message, Report(*json.loads(data))
    return line, None


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def quiet_libraries() -> None:
    """transformers imports torchao when it is installed, which then warns about parts that nothing here uses."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)


def human_size(size: int) -> str:
    return rich.filesize.decimal(size)


class Progress:
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, title: str, total: int | None, unit: str, start: int, plain_lines: bool) -> None:
        self.title = title
        self.total = total
        self.unit = unit
        self.start = start
        self.plain_lines = plain_lines
        self.first_progress: tuple[float, int] | None = None  # its time and count
        self.last_line = -math.inf
        self.bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.fields[title]}", markup=False),
            rich.progress.BarColumn(None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            expand=True,
            redirect_stdout=False,
        )
        self.task = self.bar.add_task("", total=total, completed=start, title=printable(title))

    def update(self, done: int, note: str = "") -> None:
        parts = [self._count(done), note, self._time_left(done)]
        text = ", ".join(part for part in parts if part)
        self.bar.update(self.task, total=self.total, completed=done, description=printable(text))
        is_relayed = RELAY_VARIABLE in os.environ
        period = REPORT_SECONDS if is_relayed else PLAIN_LINE_SECONDS
        line_is_due = done == self.total or time.monotonic() - self.last_line > period
        if self.plain_lines and line_is_due:
            if is_relayed:
                sys.stderr.write(f"{REPORT_MARK}{json.dumps(Report(self.title, int(done), self.total, text))}\n")
            else:
                say(f"{self.title}: {text}")
            self.last_line = time.monotonic()

    def _count(self, done: int) -> str:
        if self.total:
            return f"{done:,}/{self.total:,} {self.unit}"
        return f"{done:,} {self.unit}"

    def _time_left(self, done: int) -> str:
        """Its clock starts at the first progress, so loading and warm-up do not count."""
        if not self.total or not self.start < done < self.total:
            return ""
        self.first_progress = self.first_progress or (time.monotonic(), done)
        began, done_then = self.first_progress
        if done <= done_then:
            return ""
        seconds_each = (time.monotonic() - began) / (done - done_then)
        return f"{timedelta(seconds=round(seconds_each * (self.total - done)))} left"


@contextmanager
def show_progress(title: str, total: int | None, unit: str, start: int = 0, visible: bool = True) -> Iterator[Progress]:
    """`start` is how much was done before this command began."""
    on_terminal = sys.stderr.isatty()
    progress = Progress(title, total, unit, start, plain_lines=visible and not on_terminal)
    with progress.bar if visible and on_terminal else nullcontext():
        yield progress
