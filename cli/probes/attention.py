"""Training's attention on one device, against its plain twin."""

import torch

from dflash_pipeline.common.console import human_size
from dflash_pipeline.train.compute.probe import TOLERANCE, attention_error

from .finding import Finding, failed


def probe_attention(device: torch.device) -> Finding:
    subject = "SDPA"
    try:
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            memory = human_size(card.total_memory)
            subject = f"{card.name}, sm_{card.major}{card.minor}, {memory}: compiled flex_attention"
        error = attention_error(device)
    except Exception as failure:
        return failed(subject, failure)
    if error < TOLERANCE:
        return Finding(True, f"{subject} works (relative error {error:.1e})")
    return Finding(False, f"{subject} is WRONG (relative error {error:.1e})")
