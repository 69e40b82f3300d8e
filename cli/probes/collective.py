"""A sum over all ranks, through the backend that training uses."""

import time

import torch
import torch.distributed as dist

from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.workers.devices import synchronize
from dflash_pipeline.common.workers.ranks import FOREVER, Worker, meeting_point
from dflash_pipeline.train.distributed.team import NETWORK_ADVICE

from .finding import Finding, failed
from .meeting import within

VALUES = 4 << 20  # enough for NCCL to take the paths that gradients take
VALUE_BYTES = 4
DISTINCT_VALUES = 251  # small integers, whose sums are exact in any order


def probe_collective(worker: Worker, seconds: float) -> Finding:
    """Every rank calls this at about the same time."""
    device = torch.device(worker.devices[0])
    backend = "nccl" if device.type == "cuda" else "gloo"
    subject = f"{backend} between {worker.world} ranks"
    try:
        duration = within(seconds, lambda: _timed_sum(worker, device, backend))
    except TimeoutError:
        return Finding(False, f"{subject} HANGS: no result in {seconds:.0f} s. {NETWORK_ADVICE}")
    except Exception as failure:
        return Finding(False, f"{failed(subject, failure).text}\n{NETWORK_ADVICE}")
    if duration is None:
        return Finding(False, f"{subject} is WRONG: a sum came out differently. {NETWORK_ADVICE}")
    return Finding(True, f"{subject} works (a sum of {human_size(VALUES * VALUE_BYTES)} took {duration * 1000:.0f} ms)")


def _timed_sum(worker: Worker, device: torch.device, backend: str) -> float | None:
    """The seconds that a sum takes once the ranks are connected, or None if one came out wrong."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)  # each thread has its own
    dist.init_process_group(
        backend,
        store=meeting_point("doctor's group"),
        rank=worker.rank,
        world_size=worker.world,
        timeout=FOREVER,  # at its own time limit NCCL would end the process
        device_id=device if on_gpu else None,
    )
    pattern = (torch.arange(VALUES, device=device) % DISTINCT_VALUES).float()
    first = pattern * (worker.rank + 1)
    second = first.clone()
    dist.all_reduce(first)
    synchronize(device)
    began = time.perf_counter()
    dist.all_reduce(second)
    synchronize(device)
    duration = time.perf_counter() - began

    expected = pattern * sum(range(1, worker.world + 1))
    is_right = first.equal(expected) and second.equal(expected)
    dist.barrier()  # nobody hangs up on a rank that still has something to receive
    dist.destroy_process_group()
    return duration if is_right else None
