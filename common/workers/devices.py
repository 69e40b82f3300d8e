"""The --devices option, and what differs between a GPU and the CPU."""

import re
import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dflash_pipeline.common.errors import UserError

MAX_DEVICES = 256  # on one machine


def parse_devices(spec: str | None, must_exist: bool = True) -> list[str]:
    visible = torch.cuda.device_count()
    if spec is None:
        return [f"cuda:{number}" for number in range(visible)] or ["cpu"]
    parts = [part.strip() for part in spec.lower().split(",")]
    if len(parts) > MAX_DEVICES:
        raise UserError(f"--devices names more than {MAX_DEVICES} devices.")
    if set(parts) == {"cpu"}:
        return parts
    numbers = [number for part in parts for number in _gpu_numbers(part, spec)]
    if len(set(numbers)) < len(numbers):
        raise UserError(f"--devices {spec} names a GPU twice.")
    if must_exist and max(numbers) >= visible:
        raise UserError(
            f"--devices {spec} asks for GPU {max(numbers)}, but PyTorch sees {visible} GPUs. "
            "Choose others, or --devices cpu; `dflash doctor` lists them."
        )
    return [f"cuda:{number}" for number in numbers]


def _gpu_numbers(part: str, spec: str) -> range:
    """One number, or a range such as 0-4."""
    if match := re.fullmatch(r"(?:cuda:)?(?P<first>\d{1,4})(?:-(?P<last>\d{1,4}))?", part):
        first = int(match["first"])
        last = int(match["last"] or first)
        if first <= last:
            return range(first, last + 1)
    raise UserError(f"Cannot read --devices {spec!r}. Write it like 0-4, 5,6,7, cpu or cpu,cpu,cpu.")


def device_groups(spec: str | None, size: int = 1) -> list[list[str]]:
    """The devices of each worker."""
    devices = parse_devices(spec)
    if len(devices) % size:
        raise UserError(f"--gpus-per-target {size} does not divide the {len(devices)} devices. Change --devices.")
    return [devices[first : first + size] for first in range(0, len(devices), size)]


@contextmanager
def naming_full_gpus(devices: Sequence[str]) -> Iterator[None]:
    """CUDA itself needs room for its context and its kernels. Lacking that is no `torch.OutOfMemoryError`."""
    try:
        yield
    except torch.AcceleratorError as error:
        if "out of memory" not in str(error):
            raise
        raise UserError(
            f"CUDA has no room left on {', '.join(devices)}. If another job is using it, end that or choose --devices."
        ) from None


def compute_dtype(device: torch.device) -> torch.dtype:
    """float32 on the CPU, where bfloat16 products can be dozens of times slower."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def is_hopper(device: torch.device) -> bool:
    """An H100 or H200: the cards on which our replacements for PyTorch's kernels have been tuned and tested."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
