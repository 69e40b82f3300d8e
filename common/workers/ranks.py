"""Which of a command's processes this one is, and a place where they all can leave each other messages.

Whether torchrun or `run_workers` started them, they learn that from torchrun's environment variables.
"""

import os
import pickle
import socket
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from dflash_pipeline.common.errors import UserError

T = TypeVar("T")
FOREVER = timedelta(days=365)
CONNECTING_TIMEOUT = timedelta(minutes=5)
VALUE_BYTES = 4 << 20  # a meeting point takes at most 8 MiB under one key
LOOPBACK = "127.0.0.1"
MAIN = "main"  # the purpose of the first connection, on which rank 0 hosts the others
_meetings_so_far = Counter[str]()


@dataclass(frozen=True)
class Worker:
    rank: int
    world: int  # how many ranks there are
    devices: list[str]  # several when one target spans them

    @property
    def leads(self) -> bool:
        return self.rank == 0


def launched() -> bool:
    """Whether this process was started as one of several."""
    complete = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return complete and os.environ["WORLD_SIZE"] != "1"


def world_size(groups: list[list[str]]) -> int:
    """How many workers a command has on all machines, given this machine's groups of devices."""
    return int(os.environ["WORLD_SIZE"]) if launched() else len(groups)


def is_leader() -> bool:
    return not launched() or os.environ["RANK"] == "0"


def meeting_point(purpose: str) -> Any:
    """An empty key-value store, shared with the other ranks' matching call for the same purpose."""
    import torch.distributed as dist

    _meetings_so_far[purpose] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"dflash/{attempt}/{purpose}/{_meetings_so_far[purpose]}", _connection(purpose))


@cache
def _connection(purpose: str) -> Any:
    """Each purpose has its own, since a wait blocks one."""
    import torch.distributed as dist

    if purpose != MAIN:
        _connection(MAIN)
    launcher_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=purpose == MAIN and is_leader() and not launcher_hosts,
        timeout=CONNECTING_TIMEOUT,
        wait_for_workers=False,
    )
    store.set_timeout(FOREVER)
    return store


def loopback_server() -> Any:
    """A key-value store that only this machine can reach, at its `port`, for as long as the result is kept."""
    import torch.distributed as dist

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def loopback_client(port: int) -> Any:
    import torch.distributed as dist

    store = dist.TCPStore(LOOPBACK, port, timeout=CONNECTING_TIMEOUT, wait_for_workers=False)
    store.set_timeout(FOREVER)
    return store


def from_leader(produce: Callable[[], T]) -> T:
    """Runs `produce` on rank 0 alone, and gives every rank its result or its error."""
    if not launched():
        return produce()
    store = meeting_point(MAIN)
    if is_leader():
        data = pickle.dumps(result_or_error(produce))
        for offset in range(0, len(data), VALUE_BYTES):
            store.set(str(offset), data[offset : offset + VALUE_BYTES])
        store.set("size", str(len(data)))
    size = int(store.get("size"))
    outcome = pickle.loads(b"".join(store.get(str(offset)) for offset in range(0, size, VALUE_BYTES)))
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def result_or_error(produce: Callable[[], T]) -> T | Exception:
    """Either is fit to send to another process. An error that we did not foresee keeps its traceback, as text."""
    try:
        return produce()
    except UserError as error:
        return error
    except Exception:
        return RuntimeError(f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}")
