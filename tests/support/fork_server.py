"""Python processes that start at once, because they are forked from a server that has done the slow imports.

Forks share what was settled by then: the seed of `hash`, and what libraries read from the environment as they load.
A test that is about those, or about what gets imported, needs a fresh interpreter.
"""

import atexit
import fcntl
import gc
import importlib
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from types import SimpleNamespace

import psutil

from dflash_pipeline.common.console import quiet_libraries
from dflash_pipeline.common.workers import processes

SLOW_IMPORTS = [
    "dflash_pipeline.api",
    "dflash_pipeline.cli.main",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.models.qwen3.modeling_qwen3",
]
FIRST_ENVIRONMENT = dict(os.environ)  # before any test changes it


@dataclass(frozen=True)
class Server:
    pid: int
    address: str


@dataclass(frozen=True)
class Request:
    arguments: list[str]  # those after `python`
    environment: dict[str, str]
    folder: str
    import_path: list[str]
    descriptors: list[int]  # the numbers that the files which follow are to have


_server = None  # a fork knows its own, so that it can start others


class Fork:
    """Stands in for `subprocess.Popen` of a Python command. `stdout` and `stderr` are files or PIPE, which is text."""

    def __init__(self, command, env=None, cwd=None, pass_fds=(), stdout=None, stderr=None):
        self.args = list(map(str, command))
        self.returncode = None
        self._captured = {}
        descriptors = {number: number for number in (0, 1, 2, *pass_fds)}
        for number, file in {1: stdout, 2: stderr}.items():
            if file == subprocess.PIPE:
                file = tempfile.TemporaryFile("a+")  # noqa: SIM115
                self._captured[number] = file
            if file is not None:
                descriptors[number] = file.fileno()
        request = Request(self.args[1:], dict(env or os.environ), cwd or os.getcwd(), sys.path, list(descriptors))
        self._connection = Client(_running_server().address)
        self._connection.send(request)
        for descriptor in descriptors.values():
            send_handle(self._connection, descriptor, None)
        self.pid = self._connection.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._connection.poll(timeout):
            self.returncode = self._connection.recv()
        return self.returncode

    def is_alive(self):
        return self.poll() is None

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self._printed(1), self._printed(2)

    def send_signal(self, number):
        if self.is_alive():
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:  # its status is on the way
                self.wait()

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def later_forks(self):
        """Those that still run, oldest first. They include this one's workers, which are not its children."""
        forks = [fork for waiter in psutil.Process(_server.pid).children() for fork in waiter.children()]
        forks.sort(key=lambda fork: (fork.create_time(), fork.pid))
        return forks[forks.index(psutil.Process(self.pid)) + 1 :]

    def _printed(self, number):
        if number not in self._captured:
            return None
        self._captured[number].seek(0)
        return self._captured[number].read()


def fork_workers(set_attribute):
    """Makes `run_workers` start forks."""
    set_attribute(processes, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": Fork}))


def _running_server():
    global _server
    if _server is None:
        folder = tempfile.mkdtemp()
        address = os.path.join(folder, "socket")
        environment = FIRST_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({listener.fileno()})"]
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        atexit.register(shutil.rmtree, folder)
        atexit.register(process.communicate)  # which closes its stdin
        _server = Server(process.pid, address)
    return _server


def _serve(descriptor):
    """Forks a waiter for each request, until its stdin closes. Only the waiters' own forks return from here."""
    global _server
    listener = socket.socket(fileno=descriptor)
    _server = Server(os.getpid(), listener.getsockname())
    quiet_libraries()
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    fork_workers(setattr)
    gc.freeze()  # or each fork's first collection would copy all their pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that waiters leave no zombies
    while sys.stdin not in wait([listener, sys.stdin]):
        connection = Connection(listener.accept()[0].detach())
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _run(_fork_and_wait(connection))
            return
        connection.close()
    os._exit(0)


def _fork_and_wait(connection):
    """Returns in the fork, with its files in place. The waiter sends back the fork's id, and later its status."""
    request = connection.recv()
    received = [recv_handle(connection) for _ in request.descriptors]
    pid = os.fork()
    if pid == 0:
        connection.close()
        _renumber(received, request.descriptors)
        return request
    try:
        for descriptor in received:
            os.close(descriptor)
        connection.send(pid)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _run(request):
    """As `python` would."""
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.folder)
    sys.path[:] = request.import_path
    match request.arguments:
        case ["-c", code, *rest] | ["-P", "-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.modules.pop(module, None)  # runpy warns of one that has been imported
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [program, *rest]:
            sys.argv = [program, *rest]
            runpy.run_path(program, run_name="__main__")
