"""The architectures, and the only place that tells them apart.

A new one is a file like dspark.py, a line below, and a choice of `arch` in train/settings.py.
"""

from collections.abc import Callable
from typing import Any

import torch

from .config import DrafterConfig, flat_keys
from .dflash2 import DFlash2Config, DFlash2Drafter
from .drafter import Drafter
from .dspark import DSparkConfig, DSparkDrafter

# A config.json is of the first that recognises it, and plain DFlash recognises any.
DRAFTERS: dict[type[DrafterConfig], Callable[[Any], Drafter]] = {
    DSparkConfig: DSparkDrafter,
    DFlash2Config: DFlash2Drafter,
    DrafterConfig: Drafter,
}
CONFIGS = {config.arch: config for config in DRAFTERS}


def config_from_json(content: dict[str, Any]) -> DrafterConfig:
    keys = flat_keys(content)
    config_type = next(config for config in DRAFTERS if config.recognises(keys))
    return config_type.from_keys(keys)


def new_drafter(config: DrafterConfig) -> Drafter:
    return DRAFTERS[type(config)](config)


def empty_drafter(config: DrafterConfig) -> Drafter:
    """Shapes without storage."""
    with torch.device("meta"):
        return new_drafter(config)
