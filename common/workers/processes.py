"""One process per device, started here or by torchrun. No worker outlives the command that started it.

Workers are fresh interpreters, so a script that calls the library needs no `__main__` guard.
They get torchrun's environment variables, which makes both ways of starting look the same from inside.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

from dflash_pipeline.common.console import quiet_libraries, say
from dflash_pipeline.common.errors import UserError

T = TypeVar("T")
FOREVER = timedelta(days=365)
GRACE_SECONDS = 2  # for the first cause of a failure to arrive, as the ranks that lose a peer fail too
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
VALUE_BYTES = 4 << 20  # the store takes at most 8 MiB under one key
_supervisor: Connection | None = None
_meetings = Counter[str]()


@dataclass(frozen=True)
class Worker:
    rank: int
    world: int
    devices: list[str]  # several when one target spans them


def launched() -> bool:
    """Whether torchrun, or the like, started this process as one of several."""
    complete = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return complete and os.environ["WORLD_SIZE"] != "1"


def world_size(groups: list[list[str]]) -> int:
    return int(os.environ["WORLD_SIZE"]) if launched() else len(groups)


def is_leader() -> bool:
    return not launched() or os.environ["RANK"] == "0"


def meeting_point(purpose: str) -> Any:
    """An empty key-value store, shared with the other ranks' matching call for the same purpose."""
    import torch.distributed as dist

    _meetings[purpose] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"dflash/{attempt}/{purpose}/{_meetings[purpose]}", _connection(purpose))


@cache
def _connection(purpose: str) -> Any:
    """Each purpose has its own, since a wait blocks one."""
    import torch.distributed as dist

    hosts = purpose == "main" and is_leader() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if purpose != "main":
        _connection("main")
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, is_master=hosts, timeout=timedelta(minutes=5), wait_for_workers=False)
    store.set_timeout(FOREVER)
    return store


def from_leader(produce: Callable[[], T]) -> T:
    """Runs `produce` on rank 0 alone, and gives every rank its result or its error."""
    if not launched():
        return produce()
    store = meeting_point("main")
    if is_leader():
        data = pickle.dumps(_outcome(produce))
        for at in range(0, len(data), VALUE_BYTES):
            store.set(str(at), data[at : at + VALUE_BYTES])
        store.set("size", str(len(data)))
    pieces = (store.get(str(at)) for at in range(0, int(store.get("size")), VALUE_BYTES))
    if isinstance(outcome := pickle.loads(b"".join(pieces)), Exception):
        raise outcome
    return outcome


@contextmanager
def on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    """Calls `handler` at SIGTERM or Ctrl-C, instead of dying."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, lambda *_: handler()) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def run_workers(work: Callable[..., T], groups: list[list[str]], *arguments: Any, graceful: bool = False) -> list[T]:
    """Calls `work(worker, *arguments)` for each group of devices, and returns the results of those that it started.

    A lone group runs in this process. With `graceful`, stop signals are passed on for the workers to handle.
    """
    if launched():
        local = int(os.environ.get("LOCAL_RANK", 0))
        if groups[0][0] != "cpu" and local >= len(groups):
            raise UserError(f"torchrun started more processes than the {len(groups)} devices. Lower --nproc-per-node.")
        if local == 0 and (started := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) < len(groups):
            say(f"The launcher started processes for only {started} of this machine's {len(groups)} devices.")
        worker = Worker(int(os.environ["RANK"]), world_size(groups), groups[local % len(groups)])
        return [_work_on_device(work, worker, arguments)]
    if len(groups) == 1:
        return [_work_on_device(work, Worker(0, 1, groups[0]), arguments)]
    children: dict[Connection, subprocess.Popen] = {}

    def pass_on() -> None:
        for child in children.values():
            child.terminate()

    try:
        with _hosting(len(groups)) as environment:
            for rank in range(len(groups)):
                ours, theirs = Pipe()
                with theirs:
                    children[ours] = subprocess.Popen(
                        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"],
                        env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        pass_fds=[theirs.fileno()],
                    )
            for rank, pipe in enumerate(children):
                with suppress(OSError):  # it has died already, which `_supervise` reports
                    pipe.send_bytes(pickle.dumps((work, Worker(rank, len(groups), groups[rank]), arguments)))
            if not graceful:
                return _supervise(children)
            with on_stop_signal(pass_on):
                return _supervise(children)
    finally:
        for pipe, child in children.items():
            child.kill()
            child.wait()
            pipe.close()


def abort(error: UserError) -> None:
    """Ends this worker from any of its threads, while its main thread is stuck."""
    if _supervisor:
        _supervisor.send(error)
    else:
        print(f"Error: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def exit_after(wait_for_parent: Callable[[], Any]) -> None:
    """Ends this process as soon as the call returns, which is how a child notices even a kill -9 of its parent."""

    def watch() -> None:
        wait_for_parent()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _hosting(world: int) -> Iterator[dict[str, str]]:
    """Serves the workers' meeting point on loopback, and yields their environment."""
    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    defaults = {"OMP_NUM_THREADS": str(max(1, cores() // world)), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    yield defaults | dict(os.environ) | meeting | {"WORLD_SIZE": str(world), "PYTHONPATH": os.pathsep.join(sys.path)}


def _supervise(children: dict[Connection, subprocess.Popen]) -> list[Any]:
    outcomes: dict[int, Any] = {}
    waiting, deadline = {pipe: rank for rank, pipe in enumerate(children)}, None
    while waiting and (ready := wait(list(waiting), deadline and max(0, deadline - time.monotonic()))):
        for pipe in ready:
            assert isinstance(pipe, Connection)
            rank = waiting.pop(pipe)
            try:
                outcomes[rank] = pipe.recv()
            except (EOFError, OSError):
                code = children[pipe].wait()
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                hint = " (out of host memory, perhaps)" if code == -signal.SIGKILL else ""
                raise UserError(f"The worker of rank {rank} {cause}{hint}. Run the same command to resume.") from None
            if isinstance(outcomes[rank], Exception):
                deadline = deadline or time.monotonic() + GRACE_SECONDS
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
    if failures:
        raise min(failures, key=lambda error: not isinstance(error, UserError))
    return [outcomes[rank] for rank in sorted(outcomes)]


def _work_on_device(work: Callable[..., T], worker: Worker, arguments: tuple) -> T:
    import torch

    if worker.devices[0] != "cpu":
        torch.cuda.set_device(worker.devices[0])
    return work(worker, *arguments)


def _outcome(produce: Callable[[], Any]) -> Any:
    try:
        return produce()
    except UserError as error:
        return error
    except Exception:
        return RuntimeError(f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}")


def _serve(descriptor: int) -> None:
    global _supervisor
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to the supervisor too, which decides
    quiet_libraries()
    os.set_inheritable(descriptor, False)
    _supervisor = pipe = Connection(descriptor)
    task = pipe.recv_bytes()
    exit_after(lambda: pipe.poll(None))
    pipe.send(_outcome(lambda: _work_on_device(*pickle.loads(task))))
    threading.Event().wait()  # leaving now would look like a failure to ranks that still need this one's sockets
