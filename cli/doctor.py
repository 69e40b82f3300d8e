"""`dflash doctor`: whether this machine is ready."""

import platform
import shutil
from dataclasses import dataclass
from importlib import metadata
from typing import NamedTuple

import torch

from dflash_pipeline.common.console import human_size, say
from dflash_pipeline.common.workers.devices import parse_devices
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.train.compute.probe import TOLERANCE, attention_error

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


class _Finding(NamedTuple):
    ok: bool
    text: str


def doctor(*, devices: str | None = None) -> Diagnosis:
    """Lists the versions and fast kernels, and runs training's attention on each device in a process of its own."""
    versions = {"python": platform.python_version()}
    versions |= {name: _version(name) or "missing" for name in PACKAGES}
    versions["torch"] = str(torch.__version__)  # which names the build, as its package may not
    versions["cuda"] = torch.version.cuda or "none: this is a CPU build of PyTorch"
    kernels = {name: _version(name) or f"missing: {advice}" for name, advice in KERNELS.items()}
    kernels["C compiler"] = shutil.which("gcc") or shutil.which("clang") or "missing: install gcc, which triton needs"
    names = list(dict.fromkeys(parse_devices(devices)))
    say(f"Probing attention on {', '.join(names)}.")
    findings = run_workers(_examine, [[name] for name in names])
    ok = all(finding.ok for finding in findings)
    return Diagnosis(ok, versions, kernels, {name: finding.text for name, finding in zip(names, findings)})


def _examine(worker: Worker) -> _Finding:
    device = torch.device(worker.devices[0])
    subject = "SDPA"
    try:
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            memory = human_size(card.total_memory)
            subject = f"{card.name}, sm_{card.major}{card.minor}, {memory}: compiled flex_attention"
        error = attention_error(device)
    except Exception as failure:  # whatever went wrong is the diagnosis
        return _Finding(False, f"{subject} FAILED: {type(failure).__name__}: {str(failure).strip()[:500]}")
    if error < TOLERANCE:
        return _Finding(True, f"{subject} works (relative error {error:.1e})")
    return _Finding(False, f"{subject} is WRONG (relative error {error:.1e})")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
