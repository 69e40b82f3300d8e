"""The one progress display of a job, and the stages' messages above it."""

import threading
import time
from dataclasses import dataclass
from typing import Self

import rich.progress
from rich.console import Console

from dflash_pipeline.common.console import PLAIN_LINE_SECONDS, Report, split_report
from dflash_pipeline.common.printable import printable
from dflash_pipeline.common.status import News

FRESH_SECONDS = 10  # after this long without progress, a row says what the workers are doing


@dataclass
class _Row:
    task: rich.progress.TaskID
    last_line: float
    report: Report | None = None
    reported: float = 0
    activity: str = ""
    said: str = ""  # its last plain line

    def text(self) -> str:
        is_moving = time.monotonic() - self.reported < FRESH_SECONDS
        if self.report is None:
            return self.activity or "at work"
        text = f"{self.report.title}: {self.report.text}"
        return text if is_moving or not self.activity else f"{text}; {self.activity}"


class Display:
    """On a terminal it has a bar for each stage at work. Anywhere else it gives each a plain line now and then."""

    def __init__(self, quiet: bool = False) -> None:
        """A `quiet` one shows nothing of what the stages say."""
        self._quiet = quiet
        self._console = Console(stderr=True)
        self._on_terminal = self._console.file.isatty()
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.fields[stage]}", markup=False),
            rich.progress.BarColumn(None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            expand=True,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._rows: dict[str, _Row] = {}
        self._changing = threading.RLock()

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bars.stop()

    def say(self, message: str) -> None:
        self._console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def begin(self, stage: str) -> None:
        with self._changing:
            task = self._bars.add_task("", total=None, stage=stage)
            self._rows[stage] = _Row(task, last_line=time.monotonic())

    def end(self, stage: str) -> None:
        """Its last progress stays, as a plain line."""
        with self._changing:
            row = self._rows.pop(stage)
            self._bars.remove_task(row.task)
        if row.report and not row.said.startswith(text := f"{row.report.title}: {row.report.text}"):
            self.say(f"{stage}: {text}")

    def hear(self, stage: str, line: str) -> None:
        """A line of a stage's stderr."""
        if self._quiet:
            return
        message, report = split_report(line)
        if message:
            self.say(f"{stage}: {message}")
        with self._changing:
            if report and (row := self._rows.get(stage)):
                row.report = report
                row.reported = time.monotonic()

    def show(self, stage: str, news: News | None) -> None:
        """`news` is from the stage's bulletin, if it posts one."""
        with self._changing:
            row = self._rows[stage]
            row.activity = _activity(news)
            text = printable(row.text())
            if row.report:
                self._bars.update(row.task, total=row.report.total, completed=row.report.done)
            self._bars.update(row.task, description=text)
        if not self._on_terminal and time.monotonic() - row.last_line > PLAIN_LINE_SECONDS:
            self.say(f"{stage}: {text}")
            row.said = text
            row.last_line = time.monotonic()


def _activity(news: News | None) -> str:
    if news is None or not news.workers:
        return ""
    return news.workers[0].activity
