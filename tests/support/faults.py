"""A disk that fails at a chosen point. It stands beneath the store, in place of the calls to the system.

`points_of` lists the operations that a job makes below a folder, `cases_at` pairs each with every fault that can befall
it, and `striking` runs a job under one of those cases.
"""

import builtins
import errno
import io
import os
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.storage import retries

EVERY_CASE = "DFLASH_TEST_EVERY_FAULT"  # set it to 1, or to 2/5 for the second of five parts
LISTINGS = ("listdir", "scandir")
CHANGES = ("replace", "rename", "unlink", "rmdir", "mkdir")
BY_DESCRIPTOR = ("preadv", "fsync")
OPERATIONS = ("stat", "open", *LISTINGS, *CHANGES, *BY_DESCRIPTOR)
FAULTS = {  # and the operations that each can befall
    "passing error": OPERATIONS,  # once
    "lasting error": OPERATIONS,  # whenever that operation is tried on that file
    "timeout": OPERATIONS,  # of every operation from then on
    "kill": ("open", *CHANGES, "fsync"),  # nothing reaches the disk from then on, not even a cleanup
    "lost reply": CHANGES,  # it is carried out, and reports an error
    "short read": ("preadv",),
    "stale listing": ("listdir",),  # it shows nothing from then on
}


class Killed(Exception):
    pass


class Point(NamedTuple):
    """The `number`th such operation on that file. Unlike a running count, it does not depend on the threads' timing."""

    operation: str
    path: str
    number: int


@dataclass(frozen=True)
class Case:
    fault: str
    point: Point


class Disk:
    def __init__(self, root, case=None):
        self.root = str(root)
        self.case = case
        self.points = []
        self.struck = False
        self._counts = Counter()
        self._lock = threading.Lock()

    def call(self, operation, function, subject, *arguments, **options):
        path = self._path(operation, subject, options)
        if path is None:
            return function(subject, *arguments, **options)
        fault = self._fault_at(operation, path)
        if fault == "kill":
            raise Killed
        if fault == "short read":
            buffers, offset = arguments
            return function(subject, [memoryview(buffers[0])[: len(buffers[0]) // 2 + 1]] if buffers else [], offset)
        if fault == "stale listing":
            return []
        if fault in (None, "lost reply"):
            result = function(subject, *arguments, **options)
            if fault is None:
                return result
        number = errno.ETIMEDOUT if fault == "timeout" else errno.EIO
        raise OSError(number, os.strerror(number), path)

    def _path(self, operation, subject, options):
        """From the root, or None if it is not below that."""
        if isinstance(subject, int):
            path = os.readlink(f"/proc/self/fd/{subject}") if operation in BY_DESCRIPTOR + LISTINGS else ""
        elif options.get("dir_fd") is not None:
            path = os.path.join(os.readlink(f"/proc/self/fd/{options['dir_fd']}"), os.fsdecode(subject))
        else:
            path = os.path.abspath(os.fsdecode(subject))
        if path != self.root and not path.startswith(self.root + "/"):
            return None
        return re.sub(r"[0-9a-f]{32}", "*", path.removeprefix(self.root))

    def _fault_at(self, operation, path):
        with self._lock:
            self._counts[operation, path] += 1
            point = Point(operation, path, self._counts[operation, path])
            self.points.append(point)
            if self.case is None:
                return None
            fault = self.case.fault
            if point == self.case.point:
                self.struck = True
                return fault
            is_the_same = (operation, path) == (self.case.point.operation, self.case.point.path)
            goes_on = fault in ("timeout", "kill") or (fault in ("lasting error", "stale listing") and is_the_same)
            return fault if self.struck and goes_on else None


@contextmanager
def striking(root, case):
    """Gives the disk, whose `struck` says whether the job has reached the point. A kill ends the context quietly."""
    disk = Disk(root, case)
    report = threading.excepthook

    def through_the_disk(operation, function):
        return lambda subject=".", *arguments, **options: disk.call(operation, function, subject, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retries, "DISK_WAITS", (0,))
        patch.setattr(threading, "excepthook", lambda failure: failure.exc_type is Killed or report(failure))
        for operation in OPERATIONS:
            patch.setattr(os, operation, through_the_disk(operation, getattr(os, operation)))
        patch.setattr(io, "open", through_the_disk("open", io.open))
        patch.setattr(builtins, "open", io.open)
        try:
            yield disk
        except (Killed, UserError):
            if not (disk.struck and case.fault == "kill"):
                raise


def points_of(root, job):
    with striking(root, None) as disk:
        job()
    return disk.points


def cases_at(points):
    return [Case(fault, point) for point in sorted(points) for fault in FAULTS if point.operation in FAULTS[fault]]


def chosen(cases, per_fault, seed=0):
    """A seeded few of each fault, or those that the environment asks for."""
    if asked := os.environ.get(EVERY_CASE):
        part, _, parts = asked.partition("/")
        return cases[int(part) - 1 :: int(parts or 1)]
    rng = random.Random(seed)
    few = []
    for fault in FAULTS:
        of_this_fault = [case for case in cases if case.fault == fault]
        few += rng.sample(of_this_fault, min(per_fault, len(of_this_fault)))
    return few
