"""A status in words, for the terminal and for a run's report."""

import time
from datetime import timedelta

from dflash_pipeline.common.console import human_size

from .state import Status


def describe(status: Status) -> list[tuple[str, str]]:
    """Lines of a title and a text. Ages are as of now."""
    lines = [(status.kind.capitalize(), status.path), ("State", status.state), ("Progress", _progress(status))]
    if status.rate is not None:
        lines.append(("Rate", _rate(status.rate, status.unit)))
    if status.seconds_left is not None:
        lines.append(("Time left", _duration(status.seconds_left)))
    if status.moved is not None and status.state != "done":
        lines.append(("Last progress", _age(status.moved)))
    for worker in status.workers:
        activity = f"was {worker.activity}" if status.state == "stopped" else worker.activity
        lines.append((f"Rank {worker.rank}", f"{activity}; {_heartbeat(worker.heard)}"))
    lines.append(("Disk", _disk(status)))
    if status.shards_evicted:
        lines.append(("Evicted", f"{status.shards_evicted:,} shards, which are extracted again when a run needs them"))
    if status.validation:
        lines.append(("Validation", ", ".join(_figure(name, value) for name, value in status.validation.items())))
    if status.error:
        when = "" if status.failed is None else f"{_age(status.failed)}: "
        lines.append(("Last error", when + status.error))
    return lines


def _progress(status: Status) -> str:
    if not status.total:
        return "not planned yet"
    return f"{status.done:,} of {status.total:,} {status.unit} ({status.done * 100 // status.total}%)"


def _rate(rate: float, unit: str) -> str:
    if rate >= 100:
        return f"{rate:,.0f} {unit} a second"
    return f"{rate:.3g} {unit} a second"


def _heartbeat(heard: float) -> str:
    if heard <= 0:
        return "no heartbeat yet"
    return f"last heartbeat {_age(heard)}"


def _disk(status: Status) -> str:
    used = f"{human_size(status.bytes)} used"
    if status.free_bytes is None:
        return used
    return f"{used}, {human_size(status.free_bytes)} free"


def _figure(name: str, value: float) -> str:
    number = f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
    return f"{name.replace('_', ' ')} {number}"


def _age(moment: float) -> str:
    return f"{_duration(time.time() - moment)} ago"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.0f} s"
    return str(timedelta(seconds=round(seconds)))
