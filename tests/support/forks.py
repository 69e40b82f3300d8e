"""Commands as forked processes, with a mishap prepared in them."""

import pickle
import sys
from contextlib import contextmanager, nullcontext

from .fork_server import Fork

TIMEOUT_SECONDS = 300


@contextmanager
def forked(arguments, prepare, log=None):
    """`prepare` runs before the command, in its process, and must pickle. `log` is a file for its stderr."""
    script = f"import pickle; pickle.loads({pickle.dumps(prepare)})()"
    command = [sys.executable, "-c", f"{script}\nfrom dflash_pipeline.cli.main import main; main()", *arguments]
    with open(log, "a") if log else nullcontext() as stderr:
        process = Fork(command, stderr=stderr)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def exit_code(process):
    return process.poll(TIMEOUT_SECONDS)
