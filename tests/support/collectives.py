"""What can go wrong with the doctor's collective. This runs in its ranks' processes."""

import os
import socket
import threading

import torch.distributed as dist

from dflash_pipeline.cli import doctor


def as_rank(rank, port, out, mishap):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    os.dup2(os.open(out, os.O_WRONLY | os.O_CREAT), 1)
    doctor.PRINTING_SECONDS = 0
    mishap(rank)


def nothing(rank):
    pass


def second_rank_hangs(rank):
    doctor.COLLECTIVE_SECONDS = 2
    if rank == 1:
        dist.all_reduce = lambda values: threading.Event().wait()


def second_rank_gets_a_wrong_sum(rank):
    all_reduce = dist.all_reduce

    def all_reduce_badly(values):
        all_reduce(values)
        values[-1] += 1

    if rank == 1:
        dist.all_reduce = all_reduce_badly


def nobody_waits_long(rank):
    doctor.ARRIVAL_SECONDS = 1
