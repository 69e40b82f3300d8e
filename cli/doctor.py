"""`dflash doctor`: whether this machine is ready."""

import platform
import shutil
import time
from collections.abc import Container
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location, local_path
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.processes import abort, run_workers
from dflash_pipeline.common.workers.ranks import Worker, is_leader, launched

from .probes.attention import probe_attention
from .probes.collective import probe_collective
from .probes.finding import Finding
from .probes.folder import probe_folder
from .probes.meeting import exchange

ARRIVAL_SECONDS = 300  # for all ranks to start and to compile the attention
COLLECTIVE_SECONDS = 60
PRINTING_SECONDS = 2
PACKAGES = ("dflash-pipeline", "torch", "transformers", "zarr", "datasets")
KERNELS = {
    "triton": "training on a GPU needs it, and it comes with PyTorch's CUDA builds",
    "flash-linear-attention": "pip install flash-linear-attention, for fast Qwen3.5 and 3.6 targets",
}


@dataclass(frozen=True)
class Diagnosis:
    ok: bool
    versions: dict[str, str]
    kernels: dict[str, str]
    devices: dict[str, str]
    collective: str = ""
    folder: dict[str, str] = field(default_factory=dict)  # its room, writing and locks


@dataclass(frozen=True)
class _Examined:
    worker: Worker
    attention: Finding
    collective: Finding


def doctor(*, devices: str | None = None, folder: Location | None = None) -> Diagnosis:
    """Lists the versions and fast kernels. Tries the attention on each device, a sum over them all, and `folder`."""
    place = None if folder is None else Path(local_path(folder, "--folder"))
    groups = device_groups(devices)
    if is_leader():
        say(f"Probing {', '.join(group[0] for group in groups)}.")
    on_disk = probe_folder(place) if place and is_leader() else {}
    results = run_workers(_examine, groups, ARRIVAL_SECONDS, COLLECTIVE_SECONDS)
    ranks = [rank for result in results for rank in result]
    by_device = {_device_name(rank.worker): rank.attention for rank in ranks}
    by_device |= {
        _device_name(rank.worker): rank.attention for rank in ranks if not rank.attention.ok
    }  # CPUs share one
    collective = next((rank.collective for rank in ranks if not rank.collective.ok), ranks[0].collective)
    return Diagnosis(
        ok=all(finding.ok for finding in (*by_device.values(), collective, *on_disk.values())),
        versions=_versions(),
        kernels=_kernels(),
        devices={name: finding.text for name, finding in by_device.items()},
        collective=collective.text,
        folder={name: finding.text for name, finding in on_disk.items()},
    )


def fail() -> None:
    """Ends the command after a bad diagnosis."""
    error = UserError("A probe failed, so a job would too.")
    if not launched():
        raise error
    if not is_leader():  # torchrun kills all ranks once one has failed, and the first has yet to print
        time.sleep(PRINTING_SECONDS)
    abort(error)  # an orderly exit would wait for a collective that hangs


def _examine(worker: Worker, arrival_seconds: float, collective_seconds: float) -> list[_Examined]:
    """What all ranks found, as far as this one hears of it."""
    attention = probe_attention(torch.device(worker.devices[0]))
    if worker.world == 1:
        return [_Examined(worker, attention, Finding(True, "not needed for one device"))]
    arrived = exchange(worker, "doctor's arrivals", None, arrival_seconds)
    if len(arrived) < worker.world:
        return [_Examined(worker, attention, _unheard(worker, arrived))]
    own = _Examined(worker, attention, probe_collective(worker, collective_seconds))
    # A rank whose sum fails at once waits here for those whose sum hangs.
    heard = exchange(worker, "doctor's findings", own, 2 * collective_seconds)
    if len(heard) < worker.world and own.collective.ok:
        heard[worker.rank] = _Examined(worker, attention, _unheard(worker, heard))
    return list(heard.values())


def _unheard(worker: Worker, heard: Container[int]) -> Finding:
    missing = ", ".join(str(rank) for rank in range(worker.world) if rank not in heard)
    advice = "Start every rank, and check MASTER_ADDR, MASTER_PORT and the firewall."
    return Finding(False, f"FAILED: rank {worker.rank} has not heard from rank {missing}. {advice}")


def _device_name(worker: Worker) -> str:
    """A launcher's ranks may be on several machines, each with its own cuda:0."""
    if launched():
        return f"rank {worker.rank}, {worker.devices[0]}"
    return worker.devices[0]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    versions |= {name: _version(name) or "missing" for name in PACKAGES}
    versions["torch"] = str(torch.__version__)  # which names the build, as its package may not
    versions["cuda"] = torch.version.cuda or "none: this is a CPU build of PyTorch"
    return versions


def _kernels() -> dict[str, str]:
    kernels = {name: _version(name) or f"missing: {advice}" for name, advice in KERNELS.items()}
    kernels["C compiler"] = shutil.which("gcc") or shutil.which("clang") or "missing: install gcc, which triton needs"
    return kernels


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
