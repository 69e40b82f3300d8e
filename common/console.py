"""What people read while a command runs. All of it goes to stderr."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

PLAIN_LINE_SECONDS = 30
SIZE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def quiet_libraries() -> None:
    """transformers imports torchao when it is installed, which then warns about parts that nothing here uses."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)


def human_size(size: float) -> str:
    power = min(len(f"{size:.0f}") - 1, 15) // 3
    return f"{size / 1000**power:.{1 if power else 0}f} {SIZE_UNITS[power]}"


@contextmanager
def progress(title: str, total: int | None, unit: str, start: int = 0, show: bool = True) -> Iterator[Callable]:
    """Yields `update(done, note="")`: a bar on a terminal, and a plain line now and then anywhere else."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    began, last_line = time.monotonic(), -float("inf")
    terminal = show and sys.stderr.isatty()
    columns = TextColumn(title), BarColumn(None), TextColumn("{task.description}", markup=False)

    def update(done: int, note: str = "") -> None:
        nonlocal last_line
        now = time.monotonic()
        parts = [f"{done:,}/{total:,} {unit}" if total else f"{done:,} {unit}", note]
        if total and start < done < total:
            parts.append(f"{timedelta(seconds=round((now - began) * (total - done) / (done - start)))} left")
        text = ", ".join(filter(None, parts))
        bar.update(task, completed=done, description=text)
        if show and not terminal and (done == total or now - last_line > PLAIN_LINE_SECONDS):
            say(f"{title}: {text}")
            last_line = now

    bar = Progress(*columns, console=Console(stderr=True), expand=True, redirect_stdout=False)
    task = bar.add_task("", total=total, completed=start)
    with bar if terminal else nullcontext():
        yield update
