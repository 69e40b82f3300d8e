"""Commands as real processes that start at once, because they are forked from one that has done the imports."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

FORKS = multiprocessing.get_context("forkserver")
SLOW_IMPORTS = [
    "dflash_pipeline.extract.command",
    "dflash_pipeline.extract.regenerate.command",
    "transformers.models.qwen3.modeling_qwen3",
]
TIMEOUT_SECONDS = 300


@contextmanager
def forked(arguments, prepare, log=None):
    """`prepare` runs before the command, in its process, and must pickle. `log` is a file for its stderr."""
    FORKS.set_forkserver_preload(SLOW_IMPORTS)
    process = FORKS.Process(target=_run, args=(list(map(str, arguments)), prepare, log))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(TIMEOUT_SECONDS)
    return process.exitcode


def _run(arguments, prepare, log):
    from dflash_pipeline.cli.main import main

    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    prepare()
    main(arguments)
