"""Training samples that would spoil validation, because another cache of the run holds out their prompt."""

from collections.abc import Sequence

import numpy as np

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.prompts import prompt_keys
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError


def leaking_samples(caches: Sequence[FeatureCache]) -> list[np.ndarray] | None:
    """For each cache, bool [samples]. None for a lone cache, whose planning has kept the two sides apart."""
    if len(caches) == 1:
        return None
    keys = [prompt_keys(cache, range(len(cache))) for cache in caches]
    all_held_out = np.concatenate(
        [_held_out_keys(own, len(cache.held_out_samples)) for cache, own in zip(caches, keys)]
    )
    leaking = []
    samples_left = 0
    for cache, own in zip(caches, keys):
        leaks = np.isin(own, all_held_out)
        leaks[: len(cache.held_out_samples)] = False
        count = int(leaks.sum())
        if count:
            say(f"Leaving out {count:,} of the training samples of {cache.url}: another cache holds out their prompts.")
        leaking.append(leaks)
        samples_left += len(cache.training_samples) - count
    if not samples_left:
        raise UserError("Every training sample has a prompt that another cache holds out. Train on fewer caches.")
    return leaking


def _held_out_keys(keys: np.ndarray, held_out: int) -> np.ndarray:
    """Without those that the cache itself trains on too. Such a prompt, as a lone start token is, marks no sample."""
    return np.setdiff1d(keys[:held_out], keys[held_out:])
