"""A job's forecast. All of it is public, as fields in Python and as keys of --json."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class StageForecast:
    stage: str  # its table's name
    devices: list[str]  # on which it starts
    hours: float  # from its start to its end, with any waits
    gpu_bytes: int  # the most that PyTorch holds on one GPU
    host_bytes: int  # of all its processes
    timed: list[str]  # those of the three figures that rest on a rehearsal here. The others are computed.


@dataclass(frozen=True, kw_only=True)
class DiskForecast:
    """Of one file system or bucket."""

    path: str
    bytes: int  # the sum of the parts
    parts: dict[str, int]  # the most that each takes: answers, cache, run, and a target that must be downloaded
    room_bytes: int | None  # what is free, and what the job has written already. A bucket has no limit.


@dataclass(frozen=True, kw_only=True)
class Remedy:
    problem: str  # the one that it solves
    table: str
    settings: dict[str, Any]  # as in a config file
    bytes: int  # what the job then takes of that disk or GPU
    gives_up: str


@dataclass(frozen=True, kw_only=True)
class JobForecast:
    fits: bool
    hours: float
    tokens: int
    steps: int
    waiting: str | None  # the stage that will wait for the other, extract or train
    stages: list[StageForecast]
    disks: list[DiskForecast]
    notes: list[str]  # the order of the stages, and what is assumed
    problems: list[str]  # why it does not fit
    remedies: list[Remedy]
