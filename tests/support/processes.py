"""Commands as real processes."""

import os
import socket
import subprocess
import sys
import time

import psutil

from .fork_server import Fork


def start(*arguments, launcher=(), script=None, program=None, **options):
    """`script` runs before the command, in its process. `program` is a Python file to run in the command's place."""
    command = _command(arguments, launcher, script, program)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def start_forked(*arguments, launcher=(), script=None, program=None, **options):
    """Like `start`, without the seconds that the imports take. The command's workers are forks too."""
    command = _command(arguments, launcher, script, program)
    return Fork(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def _command(arguments, launcher, script, program):
    if script:
        entry = ["-c", f"{script}\nfrom dflash_pipeline.cli.main import main; main()"]
    elif program:
        entry = [program]
    else:
        entry = ["-m", "dflash_pipeline"]
    return [sys.executable, *launcher, *entry, *map(str, arguments)]


def finish(process, code=0, timeout=300):
    """Returns all that the process printed."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out + err


def two_nodes(*arguments, **options):
    """Runs the command under two torchrun agents that meet on loopback. They start fresh interpreters."""
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launchers = [["-m", "torch.distributed.run", *meeting, f"--node-rank={node}"] for node in range(2)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    nodes = [start_forked(*arguments, launcher=launcher, env=environment, **options) for launcher in launchers]
    return [finish(node) for node in nodes]


def rank_environments(world):
    """What each of several ranks needs, when they are started by hand as if each were on a machine of its own.

    NCCL refuses two ranks on one GPU unless their host ids differ. It then connects them by sockets, on loopback.
    """
    loopback = socket.if_indextoname(1)
    shared = {"WORLD_SIZE": str(world), "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "NCCL_NVLS_ENABLE": "0"}
    shared |= dict.fromkeys(["NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"], "1")
    return [shared | {"RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"} for rank in range(world)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, process=None, timeout=240):
    """Fails early if `process` ends."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def workers_of(process):
    if isinstance(process, Fork):
        return process.later_forks()
    return psutil.Process(process.pid).children(recursive=True)


def wait_until_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)), timeout=30)
