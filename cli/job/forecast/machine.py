"""What this machine has."""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from dflash_pipeline.common.workers.processes import cores

from ..layout import CPU, Layout, are_here

H200_FLOPS = 666e12  # sustained on a large bf16 product, in docs/performance.md
CPU_PRODUCT_SIZE = 768
CPU_SECONDS = 0.3
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def device_flops(devices: list[str]) -> float:
    """Of one of them. Any GPU counts as an H200, the only one that has been measured."""
    if devices[0] != CPU:
        return H200_FLOPS
    return _cpu_flops() / len(devices)


@cache
def _cpu_flops() -> float:
    matrix = torch.randn(CPU_PRODUCT_SIZE, CPU_PRODUCT_SIZE)
    matrix @ matrix
    began = time.perf_counter()
    products = 0
    while time.perf_counter() - began < CPU_SECONDS:
        matrix @ matrix
        products += 1
    return 2 * CPU_PRODUCT_SIZE**3 * products / (time.perf_counter() - began)


def stages_take_turns(layout: Layout) -> bool:
    """Whether two stages at work together slow each other down so much that their times add up."""
    if CPU in layout.train:
        return layout.shares_devices and 2 * torch.get_num_threads() > cores()
    return layout.shares_devices


def gpu_bytes(devices: list[str]) -> int | None:
    """Of the smallest. None unless they are GPUs of this machine."""
    if not devices or CPU in devices or not are_here(devices):
        return None
    return min(torch.cuda.get_device_properties(device).total_memory for device in devices)


def host_bytes() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container may have less
        return min(installed, int(MEMORY_LIMIT.read_text()))
    return installed
