"""Large buffers in host memory, which a GPU copies to and from at full speed while it computes.

They are pinned at their exact size. torch's own pinned memory is rounded up to a power of two, which may double it, and
is never given back.
"""

import math
import mmap
import weakref
from collections import defaultdict
from functools import cache
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.errors import UserError

PORTABLE = 1  # cudaHostRegisterPortable: it counts as pinned for every GPU


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It is pinned if `device` is a GPU. Pinning is slow, so a buffer should be kept and used again."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or size == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(_pinned_bytes(size, device)).view(dtype).view(shape)


def _pinned_bytes(size: int, device: torch.device) -> np.ndarray:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # of its own, since no page may be pinned twice
    memory = np.frombuffer(pages, np.uint8)
    address = memory.ctypes.data
    try:
        with torch.cuda.device(device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, PORTABLE))
    except torch.cuda.CudaError as error:
        raise UserError(
            f"Cannot pin {human_size(size)} of host memory for {device}: {error}. "
            "Free some of the host's memory, and run the same command again."
        ) from error
    unpinning = weakref.finalize(memory, _unpin, pages, address, device)
    unpinning.atexit = False
    return memory


def _unpin(_pages: mmap.mmap, address: int, device: torch.device) -> None:
    """It takes the pages so that they stay mapped until it is done."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # a copy may still be under way
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))


def upload_beside_work(tensor: Tensor, device: torch.device) -> Tensor:
    """A pinned tensor travels while the GPU does the work that is queued already. Later work waits for it."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.stream(_upload_stream(device)):
        uploaded = tensor.to(device, non_blocking=True)
    working = torch.cuda.current_stream(device)
    working.wait_stream(_upload_stream(device))
    uploaded.record_stream(working)
    return uploaded


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Returned(NamedTuple):
    memory: np.ndarray
    copied: torch.cuda.Event


class UploadPool:
    """Pinned buffers of a few recurring sizes, for copies that a GPU's default stream waits for.

    Any thread may take one.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._returned: defaultdict[int, SimpleQueue[_Returned]] = defaultdict(SimpleQueue)

    def take(self, size: int) -> Tensor:
        """That many bytes. They come back by themselves once the tensor and all views of it are dropped."""
        try:
            memory, copied = self._returned[size].get_nowait()
            copied.synchronize()
        except Empty:
            memory = _pinned_bytes(size, self.device)
        loan = memory.view()  # the tensor's storage keeps it alive, and nothing else does
        returning = weakref.finalize(loan, self._take_back, memory)
        returning.atexit = False
        return torch.from_numpy(loan)

    def _take_back(self, memory: np.ndarray) -> None:
        """Every copy from it has been queued by now, though the GPU may not have got to them."""
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.default_stream(self.device))
        self._returned[len(memory)].put(_Returned(memory, copied))
