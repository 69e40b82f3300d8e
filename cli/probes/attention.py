"""Training's attention on one device, against its plain twin."""

import torch

from dflash_pipeline.common.console import human_size
from dflash_pipeline.train.compute.probe import TOLERANCE, attention_error
from dflash_pipeline.train.compute.walks import HEAD_SIZE, has_kernels

from .finding import Finding, failed


def probe_attention(device: torch.device) -> Finding:
    usual = _probe_the_usual(device)
    if not usual.ok or not has_kernels(device, HEAD_SIZE):
        return usual
    own = _probe(device, "our own attention", own_kernels=True)
    return Finding(own.ok, f"{usual.text}; {own.text}")


def _probe_the_usual(device: torch.device) -> Finding:
    if device.type != "cuda":
        return _probe(device, "SDPA")
    try:
        card = torch.cuda.get_device_properties(device)
    except Exception as failure:
        return failed("CUDA", failure)
    memory = human_size(card.total_memory)
    return _probe(device, f"{card.name}, sm_{card.major}{card.minor}, {memory}: compiled flex_attention")


def _probe(device: torch.device, subject: str, own_kernels: bool = False) -> Finding:
    try:
        error = attention_error(device, own_kernels)
    except Exception as failure:
        return failed(subject, failure)
    if error < TOLERANCE:
        return Finding(True, f"{subject} works (relative error {error:.1e})")
    return Finding(False, f"{subject} is WRONG (relative error {error:.1e})")
