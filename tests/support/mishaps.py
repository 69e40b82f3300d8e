"""Mishaps at exact points of a command. They run in its process or its workers', which import them from here."""

import itertools
import os
import signal
import threading
from contextlib import suppress
from functools import partial

from dflash_pipeline.common.storage.files import write_atomic
from dflash_pipeline.extract import command
from dflash_pipeline.extract.fill import common_files
from dflash_pipeline.extract.fill.filler import Filler
from dflash_pipeline.extract.fill.queue import ShardQueue
from dflash_pipeline.extract.fill.worker import fill
from dflash_pipeline.extract.regenerate import journal

from .processes import wait_until

TAKE_SHARDS = ShardQueue.__iter__


def kill_at_sync(number):
    """The process dies in place of its `number`th fsync."""
    calls = itertools.count(1)
    fsync = os.fsync

    def fsync_or_die(descriptor):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = fsync_or_die


def kill_after_regenerated_row(last):
    append = journal.append

    def append_and_die(path, number, row):
        append(path, number, row)
        if number == last:
            os.kill(os.getpid(), signal.SIGKILL)

    journal.append = append_and_die


def stall_every_worker(signs):
    """Each worker takes a shard, writes its process id to `signs`/RANK, and gets no further."""
    command.fill = partial(_stalled_fill, signs)


def _stalled_fill(signs, worker, *arguments):
    def take_one_and_stall(queue):
        next(TAKE_SHARDS(queue))
        write_atomic(signs / str(worker.rank), [str(os.getpid()).encode()])
        wait_until(lambda: False)

    ShardQueue.__iter__ = take_one_and_stall
    fill(worker, *arguments)


def fill_with_a_slow_worker(sign, worker, cache, *arguments):
    """Rank 1 takes the first shard, writes its key to `sign`, and starts on it only once all others are filled."""

    def take_slowly(queue):
        for shard in TAKE_SHARDS(queue):
            sign.write_text(shard.key)
            wait_until(lambda key=shard.key: cache.unfinished() == [key])
            yield shard

    def take_second(queue):
        wait_until(sign.exists)
        yield from TAKE_SHARDS(queue)

    ShardQueue.__iter__ = take_slowly if worker.rank == 1 else take_second
    fill(worker, cache, *arguments)


def freeze(how):
    """A frozen process sends no heartbeats. One that hangs, as in a call to its GPU, still does."""
    if how == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        threading.Event().wait()


def fill_with_a_stalling_worker(signs, how, when, worker, *arguments):
    """The first worker to get to `when` writes its process id into the folder `signs`, and stalls there."""
    owner, name = {"calibrating": (common_files, "calibrate"), "filling": (Filler, "compute")}[when]
    work = getattr(owner, name)

    def stall_if_first(*arguments, **options):
        with suppress(FileExistsError):
            (signs / "stalled").mkdir()
            (signs / "pid").write_text(str(os.getpid()))
            freeze(how)
        return work(*arguments, **options)

    setattr(owner, name, stall_if_first)
    fill(worker, *arguments)


def stall_one_worker(signs, how, when):
    command.fill = partial(fill_with_a_stalling_worker, signs, how, when)


def freeze_rank_one(environment, signs):
    """For ranks that are started by hand. The others wait for it, so that it has a shard to freeze on."""
    os.environ |= environment
    if environment["RANK"] == "1":
        stall_one_worker(signs, "frozen", "filling")
        return
    compute = Filler.compute

    def compute_second(*arguments, **options):
        wait_until((signs / "pid").exists)
        return compute(*arguments, **options)

    Filler.compute = compute_second
